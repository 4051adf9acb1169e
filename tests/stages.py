"""Small processors and one agent that many tests share."""

from dataclasses import dataclass

import trio

from pipeflow import (
    Frame,
    FrameProcessor,
    InputAudioRawFrame,
    LLMContext,
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
    TextFrame,
    TTSSpeakFrame,
    open_pipeline,
)
from pipeflow.testing import ScriptedSTT, ScriptedTTS, speech
from pipeflow.transports.base import BaseOutputTransport


@dataclass
class Note(Frame):
    value: object = None


def audio():
    return InputAudioRawFrame(bytes(640), 16000)


class Probe(FrameProcessor):
    """Records what it sees. `on` maps a frame type to seconds to sleep, or to a handler."""

    def __init__(self, on=None, *, forwards=True, name=None):
        super().__init__(name=name)
        self.on, self.forwards = on or {}, forwards
        self.seen, self.times, self.cleanups = [], [], 0

    async def process_frame(self, frame, direction):
        self.seen.append(frame)
        self.times.append(trio.current_time())
        for kind, action in self.on.items():
            if isinstance(frame, kind):
                await (action(self, frame) if callable(action) else trio.sleep(action))
        if self.forwards:
            await self.push_frame(frame, direction)

    async def cleanup(self):
        await trio.lowlevel.checkpoint()
        self.cleanups += 1

    @property
    def texts(self):
        return [frame.text for frame in self.seen if isinstance(frame, TextFrame)]


def pushing(*frames):
    async def push(stage, _):
        for frame in frames:
            await stage.push_frame(frame)

    return push


async def boom(*_):
    raise KeyError("boom")


class Speaker(BaseOutputTransport):
    """An output that keeps its writes, and what is left of them after each clear."""

    def __init__(self, sample_rate=speech.SAMPLE_RATE, num_channels=1, **options):
        super().__init__(sample_rate, num_channels, **options)
        self.played, self.writes, self.clears = bytearray(), [], []

    async def write_audio(self, audio):
        self.played += audio
        self.writes.append(trio.current_time())

    async def clear_audio(self, unheard):
        size = 2 * self.num_channels * round(unheard * self.sample_rate)
        del self.played[len(self.played) - size :]
        self.clears.append(trio.current_time())

    @property
    def words(self):
        return speech.words_in(self.played)


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


def named(*names):
    """Schemas that offer tools whose functions are registered."""
    return [{"type": "function", "function": {"name": name}} for name in names]


def make_agent(
    llm, *, stt=None, tts=None, greeting=None, assistant_first=False, extra=(), tools=(), **turns
):
    async def agent(transport):
        user, assistant = LLMContextAggregatorPair(
            LLMContext(tools=tools), LLMUserAggregatorParams(**turns)
        )
        speaking = [tts or ScriptedTTS(), transport.output(), *extra]
        rest = [assistant, *speaking] if assistant_first else [*speaking, assistant]
        stages = [transport.input(), stt or ScriptedSTT(), user, llm, *rest]
        async with open_pipeline(stages) as pipeline:
            if greeting:
                await pipeline.queue_frame(TTSSpeakFrame(greeting))
            await pipeline.wait()

    return agent
