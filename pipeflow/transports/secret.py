"""Keys that reach only the code that asked. They are taken at the input, before they are frames."""

import math
import unicodedata
from collections import deque

import trio
from attrs import evolve

from pipeflow.frames import (
    Frame,
    InputAudioRawFrame,
    InputDTMFFrame,
    InputTextRawFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)

KEYS = frozenset("0123456789*#")
MOST_KEYS = 256
# Seconds in which a key's tone dies away.
TONE_TAIL = 0.5
# Seconds after the block in which keys are still taken to be the secret's, since a caller may:
KEY_TAIL = 2.0  # add a "#", or a digit too many
REPEAT_TAIL = 6.0  # give it again, having given it before the prompt was over
LATE_TAIL = 15.0  # have been too slow to give it at all


class SecretKeys:
    """The input passes every frame through `screen`, and the application calls `read`."""

    def __init__(self) -> None:
        self._keys = ""
        self._early: deque[Frame] = deque(maxlen=MOST_KEYS)
        self._muted_until = self._hidden_until = math.inf
        self._tail = LATE_TAIL
        self.is_over = self._hid_a_start = False
        self._news = trio.Event()

    async def read(self, length: int | None = None, *, timeout: float = 10.0) -> str | None:
        """The keys up to `#`, or `length` of them. None after a hang-up or `timeout` of no key."""
        self._tail, tail = LATE_TAIL, REPEAT_TAIL
        while True:
            keys, mark, rest = self._keys.lstrip("#").partition("#")
            if mark or (length and len(keys) >= length):
                self._keys, self._tail = rest, tail
                return keys[:length]
            self._news, tail = trio.Event(), KEY_TAIL
            with trio.move_on_after(0 if self.is_over else timeout) as limit:
                await self._news.wait()
            if limit.cancelled_caught:
                self._keys = ""
                return None

    def take_early(self, frame: Frame) -> None:
        """Take, once, a key or typed text that had got past the input."""
        if not any(each is frame for each in self._early):
            self._early.append(frame)
            self.screen(frame)

    def end(self) -> None:
        if not self.is_over:
            self.is_over, self._keys = True, ""
            self._early.clear()
            now = trio.current_time()
            self._muted_until, self._hidden_until = now + TONE_TAIL, now + self._tail
            self._news.set()

    @property
    def is_muted(self) -> bool:
        """A key's tone is in the audio."""
        return trio.current_time() < self._muted_until

    def screen(self, frame: Frame) -> Frame | None:
        """What the pipeline may have of `frame`."""
        now, is_muted = trio.current_time(), self.is_muted
        if isinstance(frame, InputAudioRawFrame) and is_muted:
            return InputAudioRawFrame(
                bytes(len(frame.audio)), frame.sample_rate, frame.num_channels
            )
        if isinstance(frame, UserStartedSpeakingFrame) and is_muted:
            self._hid_a_start = True
            return None
        if isinstance(frame, UserStoppedSpeakingFrame) and self._hid_a_start:
            self._hid_a_start = False
            return None
        if now >= self._hidden_until or not isinstance(frame, InputDTMFFrame | InputTextRawFrame):
            return frame
        if not self.is_over:
            keys = frame.digit if isinstance(frame, InputDTMFFrame) else _typed_keys(frame.text)
            self._keys = (self._keys + keys)[:MOST_KEYS]
            self._news.set()
        elif isinstance(frame, InputDTMFFrame):
            self._muted_until = now + TONE_TAIL
            self._hidden_until = max(self._hidden_until, now + KEY_TAIL)
        elif not _typed_keys(frame.text) or any(map(str.isalpha, frame.text)):
            # It may be about something else, so only its digits are lost.
            return evolve(frame, text="".join("•" if c.isdigit() else c for c in frame.text))
        return None


def _typed_keys(text: str) -> str:
    """A browser has no keypad. A message is one entry: its keys, or the digits among its words."""
    keys = "".join(text.split())
    if not KEYS.issuperset(keys):
        keys = "".join(str(unicodedata.digit(each, "")) for each in keys)
    return keys and f"{keys}#"
