"""The base classes of speech to text: streaming, and one utterance at a time."""

from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

import trio

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.utterances import UtteranceCutter
from pipeflow.frames import (
    CancelFrame,
    EndFrame,
    Frame,
    FrameDirection,
    InputAudioRawFrame,
    InterimTranscriptionFrame,
    StartFrame,
    STTStartedFrame,
    STTStoppedFrame,
    TranscriptionFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.services.base import Service, ServiceError

RECONNECT_DELAYS = (0.25, 1.0, 4.0)
# A stream that lasted this long was healthy, so its failure starts the count afresh.
HEALTHY_SECONDS = 10.0
MAX_WAITING_CHUNKS = 10_000
MAX_WAITING_UTTERANCES = 100


class BaseSTTService(Service):
    """Providers get 16-bit mono PCM at `sample_rate`, whatever the transport gives."""

    operation = "transcribe"

    def __init__(self, *, sample_rate: int = 16_000, **options: Any) -> None:
        super().__init__(**options)
        self.sample_rate = sample_rate

    async def push_transcript(self, text: str, *, final: bool = True) -> None:
        if text := text.strip():
            frame = TranscriptionFrame(text) if final else InterimTranscriptionFrame(text)
            await self.push_frame(frame)


class STTService(BaseSTTService):
    """For providers that listen all the time. A provider writes `recognize`."""

    handles = (InputAudioRawFrame, UserStartedSpeakingFrame, UserStoppedSpeakingFrame)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._converter = AudioConverter(self.sample_rate)
        self._audio_in, self._audio = trio.open_memory_channel[bytes](MAX_WAITING_CHUNKS)
        self._audio_ended = False
        self._finished = trio.Event()
        self._uncounted_bytes = 0
        self._paused_at: float | None = None

    async def recognize(self, audio: trio.MemoryReceiveChannel[bytes]) -> None:
        """Read `audio` to its end, calling `push_transcript`. After trouble it is called again."""
        raise NotImplementedError(f"{self.name} must define recognize()")

    async def push_transcript(self, text: str, *, final: bool = True) -> None:
        if final and text.strip():
            self._count_request(answered=True)
        await super().push_transcript(text, final=final)

    def _count_request(self, *, answered: bool) -> None:
        """A stream has no requests, so count one from each pause to its final transcript."""
        usage = {"audio_seconds": self._uncounted_bytes / 2 / self.sample_rate}
        call = self._new_call(trio.current_time(), usage)
        if answered and self._paused_at is not None:
            call.began = self._paused_at
            self._note_first_result(call)
        self._uncounted_bytes, self._paused_at = 0, None
        self._finish_call(call)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, InputAudioRawFrame) and not self._audio_ended:
            await self._offer(
                self._converter.convert(frame.audio, frame.sample_rate, frame.num_channels)
            )
        elif isinstance(frame, UserStartedSpeakingFrame):
            self._paused_at = None
        elif isinstance(frame, UserStoppedSpeakingFrame):
            self._paused_at = trio.current_time()
        elif isinstance(frame, StartFrame):
            self.start_task(self._keep_listening, daemon=True)
        elif isinstance(frame, EndFrame):
            await self._offer(self._converter.flush())
            self._audio_ended = True
            self._audio_in.close()
            with trio.move_on_after(self.timeout) as limit:
                await self._finished.wait()
            if limit.cancelled_caught:
                await self.push_error(f"no last transcript for {self.timeout:g} s")
        if isinstance(frame, EndFrame | CancelFrame) and self._uncounted_bytes:
            self._count_request(answered=False)
        await self.push_frame(frame, direction)

    async def _offer(self, audio: bytes) -> None:
        try:
            if audio:
                self._audio_in.send_nowait(audio)
                self._uncounted_bytes += len(audio)
        except trio.WouldBlock:
            await self.push_error("the provider has stopped taking audio", fatal=True)

    async def _keep_listening(self) -> None:
        delays = iter(RECONNECT_DELAYS)
        while True:
            began = trio.current_time()
            try:
                with self._audio.clone() as audio:
                    await self.recognize(audio)
                if not self._all_audio_taken:
                    raise ServiceError("the provider ended the stream")
            except Exception as error:
                if trio.current_time() - began >= HEALTHY_SECONDS:
                    delays = iter(RECONNECT_DELAYS)
                delay = next(delays, None)
                await self._report(error, fatal=delay is None and not self._all_audio_taken)
            if self._all_audio_taken:
                return self._finished.set()
            await trio.sleep(delay or 0)

    @property
    def _all_audio_taken(self) -> bool:
        return self._audio_ended and not self._audio.statistics().current_buffer_used


class SegmentedSTTService(BaseSTTService):
    """For providers that take one whole utterance. A provider writes `transcribe`."""

    handles = (InputAudioRawFrame, UserStartedSpeakingFrame, UserStoppedSpeakingFrame)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._cutter = UtteranceCutter(self.sample_rate)
        self._utterances: deque[bytes] = deque()

    async def transcribe(self, audio: bytes) -> str:
        """Return the words in `audio`, which is under 30 s long, or "" if there are none."""
        raise NotImplementedError(f"{self.name} must define transcribe()")

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, InputAudioRawFrame):
            for part in self._cutter.feed(frame.audio, frame.sample_rate, frame.num_channels):
                await self._submit(part)
        elif isinstance(frame, UserStartedSpeakingFrame):
            self._cutter.start()
        elif isinstance(frame, UserStoppedSpeakingFrame | EndFrame):
            for part in self._cutter.stop():
                await self._submit(part)
        await self.push_frame(frame, direction)

    async def _submit(self, utterance: bytes) -> None:
        if len(self._utterances) >= MAX_WAITING_UTTERANCES:
            return await self.push_error("the provider can't keep up with the caller", fatal=True)
        self._utterances.append(utterance)
        # In the background, since audio and speaking signals must keep flowing meanwhile.
        if len(self._utterances) == 1:
            self.start_task(self._transcribe_waiting)
        await self.push_frame(STTStartedFrame())

    async def _transcribe_waiting(self) -> None:
        while self._utterances:
            audio = self._utterances[0]
            seconds = len(audio) / 2 / self.sample_rate
            transcript, self._had_words = self._transcript_of(audio), False
            await self._consume(transcript, self.push_transcript, audio_seconds=seconds)
            await self.push_frame(STTStoppedFrame(self._had_words))
            self._utterances.popleft()

    async def _transcript_of(self, utterance: bytes) -> AsyncGenerator[str, None]:
        text = await self.transcribe(utterance)
        self._had_words = bool(text.strip())
        yield text
