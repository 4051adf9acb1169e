"""When a caller has finished. No I/O and no clock: events in, a due time out.

A turn opens when the caller starts to speak, or when their words arrive without warning. It is
never due while they speak. Once they pause, it is due after:

    an utterance is being transcribed    TRANSCRIPTION_LIMIT, in case the service is lost
    its transcript is on its way         DELIVERY_LIMIT, in case a stage has dropped it
    speech has had no final text yet     transcript_timeout
    otherwise                            silence
"""

import math

from attrs import define

from pipeflow.frames import (
    Frame,
    InterimTranscriptionFrame,
    STTStartedFrame,
    STTStoppedFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)

# The frames that `TurnClock.note_signal` follows.
SIGNALS = (
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    STTStartedFrame,
    STTStoppedFrame,
    InterimTranscriptionFrame,
)

TRANSCRIPTION_LIMIT = 60.0
DELIVERY_LIMIT = 5.0
# Words that come unannounced this soon after a spoken turn are the rest of that turn.
LATE_WORDS = 3.0


@define
class TurnClock:
    silence: float
    transcript_timeout: float

    is_open: bool = False
    speaking: bool = False
    continues_last: bool = False
    _spoken: bool = False
    _awaits_words: bool = False
    _transcribing: int = 0
    _transcripts_due: int = 0  # below zero when they came ahead of their signal
    paused_at: float = 0.0
    _spoken_turn_closed_at: float = -math.inf

    @property
    def due(self) -> float:
        if self.speaking or not self.is_open:
            return math.inf
        if self._transcribing:
            return self.paused_at + TRANSCRIPTION_LIMIT
        if self._transcripts_due > 0:
            return self.paused_at + DELIVERY_LIMIT
        wait = self.transcript_timeout if self._awaits_words else 0
        return self.paused_at + max(wait, self.silence)

    @property
    def awaits_transcript(self) -> bool:
        return self.is_open and (self._awaits_words or self._transcribing > 0)

    @property
    def transcripts_on_their_way(self) -> int:
        return max(self._transcripts_due, 0)

    @property
    def is_transcribing(self) -> bool:
        """Whether STT has said that it owes an answer. A streaming one never does."""
        return self._transcribing > 0 or self._transcripts_due > 0

    def note_signal(self, frame: Frame, now: float) -> bool:
        """Follow a signal from voice detection or STT. Returns whether `frame` was one."""
        if isinstance(frame, UserStartedSpeakingFrame):
            self.is_open = self.speaking = self._spoken = self._awaits_words = True
        elif isinstance(frame, UserStoppedSpeakingFrame):
            self.speaking, self.paused_at = False, now
        elif isinstance(frame, STTStartedFrame):
            self._transcribing += 1
        elif isinstance(frame, STTStoppedFrame):
            self._finished_transcribing(now, had_words=frame.had_words)
        elif isinstance(frame, InterimTranscriptionFrame):
            self._awaits_words = True
        else:
            return False
        return True

    def _finished_transcribing(self, now: float, *, had_words: bool) -> None:
        self._transcribing = max(self._transcribing - 1, 0)
        self._transcripts_due += had_words
        self._awaits_words = self._transcripts_due > 0
        if self._awaits_words:  # this signal overtook them
            self.paused_at = now

    def got_words(self, now: float) -> None:
        self._transcripts_due = max(self._transcripts_due - 1, -self._transcribing)
        self._awaits_words = self._transcripts_due > 0
        if not self.is_open:
            self.is_open, self.paused_at = True, now
            self._spoken = self.continues_last = now <= self._spoken_turn_closed_at + LATE_WORDS

    def got_typed_text(self) -> None:
        if not self.is_open:
            self.is_open, self.paused_at = True, -math.inf
            self._awaits_words, self._transcribing = False, 0

    def close(self, now: float, *, had_words: bool) -> None:
        self._spoken_turn_closed_at = now if self._spoken and had_words else -math.inf
        self.is_open = self.continues_last = self._spoken = self._awaits_words = False
        self._transcribing = self._transcripts_due = 0
