"""Tells when a response is so far ahead of speech that reading it in batches can't be heard.

Waking for a token costs several times as much as handling it.
"""

from pipeflow.text.sentences import SentenceSplitter

BATCH_SECONDS = 0.1
# A token that takes less than this to read was already in the buffer.
BUFFERED = 0.001
# Brisk speech, so that the lead is never overrated.
CHARACTERS_PER_SECOND = 25
SAFE_LEAD = 1.0


class Pace:
    def __init__(self) -> None:
        self._sentences = SentenceSplitter()
        self._speakable = 0
        self._speech_began = 0.0

    def pause_after(self, text: str, now: float, waited: float) -> float:
        """Seconds to let pass before reading on. `waited` is how long `text` took to read."""
        if self._speakable > SAFE_LEAD * CHARACTERS_PER_SECOND:
            self._speakable += len(text)
        elif sentences := self._sentences.feed(text):  # speech may wait for a whole one
            self._speech_began = self._speech_began if self._speakable else now
            self._speakable += sum(map(len, sentences))
        lead = self._speakable / CHARACTERS_PER_SECOND - (now - self._speech_began)
        is_ahead = self._speakable and lead > SAFE_LEAD
        return BATCH_SECONDS if is_ahead and waited > BUFFERED else 0.0
