"""Keys that reach only the code that asked. They are taken at the input, before they are frames."""

import math

import trio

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
# Afterwards, the last key's tone dies away, and a caller may add a "#" or a digit too many.
TONE_TAIL, KEY_TAIL = 0.5, 2.0


class SecretKeys:
    """The input passes every frame through `screen`, and the application calls `read`."""

    def __init__(self) -> None:
        self._keys = ""
        self._ended_at = self._last_key_at = math.inf
        self.is_over = self._hid_a_start = False
        self._news = trio.Event()

    async def read(self, length: int | None = None, *, timeout: float = 10.0) -> str | None:
        """The keys up to `#`, or `length` of them. None after a hang-up or `timeout` of no key."""
        while True:
            keys, mark, rest = self._keys.lstrip("#").partition("#")
            if mark or (length and len(keys) >= length):
                self._keys = rest
                return keys[:length]
            self._news = trio.Event()
            with trio.move_on_after(0 if self.is_over else timeout) as limit:
                await self._news.wait()
            if limit.cancelled_caught:
                self._keys = ""
                return None

    def end(self) -> None:
        if not self.is_over:
            self.is_over, self._keys = True, ""
            self._ended_at = self._last_key_at = trio.current_time()
            self._news.set()

    @property
    def is_muted(self) -> bool:
        """A key's tone is in the audio."""
        return trio.current_time() < self._ended_at + TONE_TAIL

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
        if (keys := _keys_in(frame)) and now < self._last_key_at + KEY_TAIL:
            if self.is_over:
                self._last_key_at = now
            else:
                self._keys = (self._keys + keys)[:MOST_KEYS]
                self._news.set()
            return None
        return frame


def _keys_in(frame: Frame) -> str:
    if isinstance(frame, InputTextRawFrame):  # a browser has no keypad
        typed = "".join(frame.text.split())
        return typed + "#" if typed and KEYS.issuperset(typed) else ""
    return frame.digit if isinstance(frame, InputDTMFFrame) else ""
