"""Tells when a response is so far ahead of speech that reading it in batches can't be heard.

Waking for a token costs several times as much as handling it.
"""

from pipeflow.text.sentences import SentenceSplitter

BATCH_SECONDS = 0.1
# A token that comes sooner than this after the last was already in the buffer.
BUFFERED = 0.001
# Brisk speech, so that the lead is never overrated.
CHARACTERS_PER_SECOND = 25
SAFE_LEAD = 1.0


class Pace:
    def __init__(self) -> None:
        self._sentences = SentenceSplitter()
        self._speakable = 0
        self._speech_began = self._expected_at = 0.0

    def pause_after(self, text: str, now: float) -> float:
        """Seconds to let pass before reading on."""
        if self._speakable > SAFE_LEAD * CHARACTERS_PER_SECOND:
            self._speakable += len(text)
        elif sentences := self._sentences.feed(text):  # speech may wait for a whole one
            self._speech_began = self._speech_began if self._speakable else now
            self._speakable += sum(map(len, sentences))
        had_to_wait, self._expected_at = now > self._expected_at + BUFFERED, now
        lead = self._speakable / CHARACTERS_PER_SECOND - (now - self._speech_began)
        if not (had_to_wait and self._speakable and lead > SAFE_LEAD):
            return 0.0
        self._expected_at += BATCH_SECONDS + 4 * BUFFERED  # timers fire a little late
        return BATCH_SECONDS
