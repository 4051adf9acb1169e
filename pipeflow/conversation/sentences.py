"""Gathers streamed text into sentences."""

from trio.abc import SendChannel

from pipeflow.channels import Map, Regroup, Route, Sink
from pipeflow.frames import Frame, LLMFullResponseEndFrame, TextFrame, UserTextFrame
from pipeflow.runtime.adapter import ChannelProcessor
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.timer import Timer
from pipeflow.text.sentences import SentenceSplitter

# Seconds without more text after which a stop that might have been a decimal point is a stop.
PAUSE = 0.3


class Sentences(Regroup[str, str]):
    """A channel from pieces of text to sentences, with `processor` keeping time for it."""

    def __init__(
        self, processor: FrameProcessor, into: SendChannel[str], *, pause: float = PAUSE
    ) -> None:
        self._sentences = SentenceSplitter()
        super().__init__(self._sentences, into)
        self._pause = pause
        self._timer = Timer(processor, self._on_pause)

    async def accept(self, item: str) -> None:
        self._timer.cancel()
        await super().accept(item)
        if self._sentences.at_possible_end:
            self._timer.set(self._pause)

    async def release(self) -> None:
        self._timer.cancel()
        await super().release()

    async def _on_pause(self) -> None:
        if self._sentences.at_possible_end:  # an interruption may have emptied it
            await self.release()


class SentenceAggregator(ChannelProcessor):
    """Emits a `TextFrame` for each sentence. Joined, they are the text that came in."""

    def __init__(self, *, pause: float = PAUSE, name: str | None = None) -> None:
        def compose(out: SendChannel[Frame]) -> SendChannel[Frame]:
            self._sentences = Sentences(self, Map(self._as_frame, out), pause=pause)
            text: Map[TextFrame, str] = Map(self._as_text, self._sentences)
            return Route(_is_streamed_text, text, Sink(self._pass_after_flush))

        self._holds_reply: bool | None = None
        super().__init__(compose, handles=(TextFrame, LLMFullResponseEndFrame), name=name)

    async def _as_text(self, frame: TextFrame) -> str:
        # One sentence never mixes text that an interruption drops with text that it spares.
        if frame.interruptible != self._holds_reply:
            await self._sentences.flush()
            self._holds_reply = frame.interruptible
        return frame.text

    def _as_frame(self, sentence: str) -> Frame:
        frame = TextFrame(sentence)
        frame.interruptible = self._holds_reply
        return frame

    async def _pass_after_flush(self, frame: Frame) -> None:
        if isinstance(frame, LLMFullResponseEndFrame):
            await self._sentences.flush()
        await self.push_frame(frame)

    def _survives(self, item: object) -> bool:
        return not self._holds_reply


def _is_streamed_text(frame: Frame) -> bool:
    return isinstance(frame, TextFrame) and not isinstance(frame, UserTextFrame)
