"""The base class of text to speech."""

from collections.abc import AsyncGenerator
from typing import Any

import trio
from attrs import frozen

from pipeflow.channels import Sink
from pipeflow.conversation.sentences import PAUSE, Sentences
from pipeflow.frames import (
    EndFrame,
    Frame,
    FrameDirection,
    InterruptionFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    TextFrame,
    TTSAudioRawFrame,
    TTSSentenceEndFrame,
    TTSSpeakFrame,
    TTSStartedFrame,
    TTSStoppedFrame,
    TTSTextFrame,
    TTSWordTimingFrame,
    UserTextFrame,
)
from pipeflow.runtime.timer import Timer
from pipeflow.services.base import Service
from pipeflow.text.speakable import speakable
from pipeflow.text.words import join_phrases


@frozen
class WordTiming:
    """`word` ends `end` seconds into its sentence's audio."""

    word: str
    end: float


class TTSService(Service):
    """A provider writes `synthesize`. Text is gathered into sentences and cleaned up here."""

    operation = "synthesize"
    handles = (TextFrame, TTSSpeakFrame, LLMFullResponseStartFrame, LLMFullResponseEndFrame)
    speaks = True
    ignores = (UserTextFrame, TTSTextFrame)

    def __init__(self, *, sample_rate: int = 24_000, **options: Any) -> None:
        super().__init__(**options)
        self.sample_rate = sample_rate
        self._sentences = Sentences(self, Sink(self._speak))
        self._sentences.in_response = self._in_speech = False
        # Where a TTSSpeakFrame's text meets a response's, neither brings the space between them.
        self._at_seam, self._last_sentence = False, ""
        # Text outside an LLM response has no frame to end it, so a pause does.
        self._loose_text = Timer(self, self._end_speech, interruptible=True)
        # Speaking is the reply even when the text that asked for it survives interruptions.
        self._synthesis = trio.CancelScope()

    def synthesize(self, text: str) -> AsyncGenerator[bytes | WordTiming, None]:
        """Yield one sentence as 16-bit mono PCM at `sample_rate`, with any word timings."""
        raise NotImplementedError(f"{self.name} must define synthesize()")

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, InterruptionFrame):
            self._synthesis.cancel()
            self._sentences.reset()
            self._loose_text.cancel()
            self._sentences.in_response = self._in_speech = False
        elif isinstance(frame, TTSSpeakFrame):
            return await self._say(frame.text)
        elif direction is FrameDirection.UPSTREAM or isinstance(
            frame, UserTextFrame | TTSTextFrame
        ):
            pass
        elif isinstance(frame, TextFrame):
            if not self._sentences.in_response:
                self._loose_text.cancel()
            await self._sentences.send(frame.text)
            if frame.is_whole:
                await self._sentences.flush()
            if not self._sentences.in_response:
                self._loose_text.set(PAUSE)
            return
        elif isinstance(frame, LLMFullResponseStartFrame | LLMFullResponseEndFrame | EndFrame):
            await self._end_speech()
            self._sentences.in_response = isinstance(frame, LLMFullResponseStartFrame)
        await self.push_frame(frame, direction)

    async def _say(self, text: str) -> None:
        if not self._sentences.in_response:
            await self._end_speech()
        # Its own splitter, so that it can't land in the middle of a response's sentence.
        sentences = Sentences(self, Sink(self._speak))
        self._at_seam = True
        await sentences.send(text)
        await sentences.flush()
        self._at_seam = True
        if not self._sentences.in_response:
            await self._end_speech()

    async def _end_speech(self) -> None:
        self._loose_text.cancel()
        await self._sentences.flush()
        if self._in_speech:
            self._in_speech = False
            await self.push_frame(TTSStoppedFrame())

    async def _speak(self, sentence: str) -> None:
        if self.interruption_pending or not (spoken := speakable(sentence)):
            return
        with trio.CancelScope() as self._synthesis:
            if self._in_speech and self._at_seam and not sentence[0].isspace():
                sentence = join_phrases([self._last_sentence, sentence]).removeprefix(
                    self._last_sentence
                )
            self._last_sentence, self._at_seam = sentence.strip(), False
            if not self._in_speech:
                self._in_speech = True
                await self.push_frame(TTSStartedFrame())
            unheard = TTSTextFrame(sentence)
            unheard.interruptible = True
            await self.push_frame(unheard)
            complete = await self._push_audio(spoken)
            await self.push_frame(TTSSentenceEndFrame(complete))

    async def _push_audio(self, text: str) -> bool:
        half_sample, has_audio = b"", False

        async def take(result: bytes | WordTiming) -> None:
            nonlocal half_sample, has_audio
            if isinstance(result, WordTiming):
                return await self.push_frame(TTSWordTimingFrame(result.word, result.end))
            audio = half_sample + result
            whole = len(audio) & ~1
            half_sample = audio[whole:]
            if whole:
                has_audio = True
                await self.push_frame(TTSAudioRawFrame(audio[:whole], self.sample_rate))

        complete = await self._consume(self.synthesize(text), take, characters=len(text))
        if complete and not has_audio:
            await self.push_error("a sentence came back with no audio")
        return complete
