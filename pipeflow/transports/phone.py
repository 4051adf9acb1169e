"""What all phone calls share, whichever carrier's dialect they come in."""

import re
from binascii import a2b_base64, b2a_base64

from pipeflow.audio import mulaw
from pipeflow.audio.vad import VAD
from pipeflow.frames import (
    EndFrame,
    Frame,
    FrameDirection,
    InputDTMFFrame,
    InputTextRawFrame,
    InterruptionFrame,
)
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.timer import Timer
from pipeflow.transports.base import CallInfo
from pipeflow.transports.line import Line
from pipeflow.transports.remote import RemoteTransport

SAMPLE_RATE = 8000
MOST_KEYS = 64

_OWN_MARK = re.compile(r"pipeflow-([0-9]{1,12})")


class PhoneTransport(RemoteTransport):
    """8 kHz mu-law in base64, with marks.

    A carrier's dialect writes `read`, `send_payload`, `send_named_mark` and `send_clear`. To offer
    transfers, it sets `switchboard`.
    """

    def __init__(self, line: Line, call: CallInfo, vad: VAD | None) -> None:
        super().__init__(line, call, vad, sample_rate=SAMPLE_RATE, chunk=0.2, lead=0.2)
        self.output().uses_marks = True

    def send_payload(self, payload: str) -> None:
        raise NotImplementedError

    def send_named_mark(self, name: str) -> None:
        """Ask for `name` back once the audio so far has played. Pass the echo to `hear_mark`."""
        raise NotImplementedError

    def hear_payload(self, payload: str) -> None:
        self.hear(mulaw.decode(a2b_base64(payload)), SAMPLE_RATE)

    def hear_mark(self, name: str) -> None:
        if own := _OWN_MARK.fullmatch(name):
            self.output().confirm_mark(int(own[1]))

    def hear_key(self, key: str) -> None:
        self.deliver(InputDTMFFrame(key.upper()))

    def send_audio(self, pcm: bytes) -> None:
        self.send_payload(b2a_base64(mulaw.encode(pcm), newline=False).decode())

    def send_mark(self, number: int) -> None:
        self.send_named_mark(f"pipeflow-{number}")


class DTMFAggregator(FrameProcessor):
    """Makes a user turn, such as `Keypad: 1234#`, of the keys up to `#` or a pause of `timeout`.

    It goes before the user aggregator. The first key interrupts the bot.
    """

    handles = (InputDTMFFrame,)

    def __init__(
        self, timeout: float = 3.0, prefix: str = "Keypad: ", *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._timeout, self._prefix, self._keys = timeout, prefix, ""
        self._pause = Timer(self, self._flush, daemon=True)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, InputDTMFFrame):
            if not self._keys:
                await self.push_frame(InterruptionFrame())
            self._keys += frame.digit
            self._pause.set(self._timeout)
        await self.push_frame(frame, direction)
        if isinstance(frame, EndFrame) or self._keys.endswith("#") or len(self._keys) >= MOST_KEYS:
            await self._flush()

    async def _flush(self) -> None:
        keys, self._keys = self._keys, ""
        self._pause.cancel()
        if keys:
            await self.push_frame(InputTextRawFrame(self._prefix + keys))
