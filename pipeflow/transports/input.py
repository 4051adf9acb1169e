"""The base class of inputs: the caller's audio, and when they speak."""

from collections.abc import Awaitable, Callable

import trio

from pipeflow.audio.vad import VAD
from pipeflow.frames import (
    EndFrame,
    Frame,
    FrameDirection,
    HangUpFrame,
    InputAudioRawFrame,
    StartFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.runtime.processor import FrameProcessor, FrameTypes
from pipeflow.transports.secret import SecretKeys

# Longer chunks are cut up, so that a speaking signal stays close to the audio it is about.
LONGEST_CHUNK = 0.1


def default_vad(**settings: float) -> VAD:
    from pipeflow.audio.silero import SileroVAD  # an extra, which a custom VAD doesn't need

    return SileroVAD(**settings)  # type: ignore[arg-type]


class BaseInputTransport(FrameProcessor):
    """A subclass writes `capture`. With no `vad`, it pushes any speaking signals itself."""

    handles: FrameTypes = ()

    def __init__(self, vad: VAD | None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.vad = vad
        self.announce: Callable[[str], Awaitable[None]] | None = None
        self._capturing = trio.CancelScope()
        self._is_connected = False
        self.secret: SecretKeys | None = None

    async def capture(self) -> None:
        """Call `push_audio` until the call ends, and `hang_up` if the caller ends it."""
        raise NotImplementedError(f"{self.name} must define capture()")

    async def setup(self) -> None:
        if self.vad:
            await trio.to_thread.run_sync(self.vad.load)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, StartFrame):
            self._capturing = self.start_task(self.capture, daemon=True)
        elif isinstance(frame, EndFrame):
            self._capturing.cancel()
        if self.secret and isinstance(frame, HangUpFrame):
            self.secret.end()
        if isinstance(frame, StartFrame | HangUpFrame):
            self.start_task(self._announce, isinstance(frame, StartFrame))
        await self.push_frame(frame, direction)

    async def push_frame(
        self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        if screened := self.secret.screen(frame) if self.secret else frame:
            await super().push_frame(screened, direction)

    async def cleanup(self) -> None:
        await self._announce(False)

    async def _announce(self, is_connected: bool) -> None:
        if self.announce and is_connected != self._is_connected:
            self._is_connected = is_connected
            await self.announce(f"on_client_{'' if is_connected else 'dis'}connected")

    async def push_audio(self, audio: bytes, sample_rate: int, num_channels: int = 1) -> None:
        """Take 16-bit PCM from the caller, at any rate."""
        size = 2 * num_channels * round(LONGEST_CHUNK * sample_rate)
        for start in range(0, len(audio), size):
            chunk = audio[start : start + size]
            await self.push_frame(InputAudioRawFrame(chunk, sample_rate, num_channels))
            for started in self.vad.feed(chunk, sample_rate, num_channels) if self.vad else ():
                signal = UserStartedSpeakingFrame if started else UserStoppedSpeakingFrame
                await self.push_frame(signal())

    async def hang_up(self) -> None:
        await self.push_frame(HangUpFrame())
