"""A user's observer, metrics and tracing, and recording a call's audio and its frames."""

import tempfile
import time
import wave
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import trio.testing
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.workloads.harness import (
    Event,
    Flag,
    Relay,
    Workload,
    is_pipecat,
    lib,
    load,
    running,
    tokens,
    words,
)
from benchmarks.workloads.runtime import relays
from benchmarks.workloads.tools import aggregators, on_stored

load(
    pipeflow=(
        *("observers.tracing", "observers.recording", "observers.frames", "transports.base"),
        "services.llm",
    ),
    pipecat=(
        *("observers.base_observer", "processors.audio.audio_buffer_processor"),
        *("utils.tracing.service_decorators", "metrics.metrics"),
    ),
)

spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)


class Counter(lib.BaseObserver):
    """Pipecat's observers can only be async."""

    def __init__(self, expected: int) -> None:
        super().__init__()
        self.left, self.done = expected, Event()

    def count(self, pushed: Any) -> None:
        if isinstance(pushed.frame, lib.LLMTextFrame) and isinstance(pushed.source, Relay):
            self.left -= 1
            if not self.left:
                self.done.set()

    async def on_push_frame(self, pushed: Any) -> None:
        self.count(pushed)


class PlainCounter(Counter):
    on_push_frame = Counter.on_push_frame if is_pipecat else Counter.count


async def observed(kind: type[Counter], frames: int) -> float:
    stages = relays()
    counter = kind(frames * len(stages))
    async with running(stages, observers=[counter]) as send:
        began = time.process_time()
        await send(tokens(frames))
        await counter.done.wait()
        return (time.process_time() - began) / frames


class Talker(lib.LLMService):
    async def generate(self, context: Any) -> AsyncIterator[Any]:
        for word in words(20):
            yield word
        yield lib.TokenUsage(9, 20)

    if is_pipecat:

        def can_generate_metrics(self) -> bool:
            return True

        async def process_frame(self, frame: Any, direction: Any) -> None:
            await super().process_frame(frame, direction)
            if not isinstance(frame, lib.LLMContextFrame):
                return await self.push_frame(frame, direction)
            await self.push_frame(lib.LLMFullResponseStartFrame())
            await self.answer(frame.context)
            await self.push_frame(lib.LLMFullResponseEndFrame())

        @lib.traced_llm
        async def answer(self, context: Any) -> None:
            await self.start_ttfb_metrics()
            await self.stop_ttfb_metrics()
            for frame in tokens(20):
                await self.push_frame(frame)
            usage = lib.LLMTokenUsage(prompt_tokens=9, completion_tokens=20, total_tokens=29)
            await self.start_llm_usage_metrics(usage)


async def turn_cost(turns: int, **options: Any) -> float:
    """The caller says a line, and 20 tokens answer it. Opening and closing are counted too."""
    context, began = lib.LLMContext(), time.process_time()
    user, assistant = aggregators(context)
    on_stored(assistant, lambda: answered.set())
    async with running([user, Talker(), assistant], **options) as send:
        for _ in range(turns):
            answered, line = Event(), lib.TranscriptionFrame("When can I come in?", "caller", "")
            await send([lib.UserStartedSpeakingFrame()])
            await send([line, Flag()])
            await send([lib.UserStoppedSpeakingFrame()])
            await answered.wait()
            if is_pipecat:  # its turns go by what an output would say
                await send([lib.BotStartedSpeakingFrame(), lib.BotStoppedSpeakingFrame()])
    assert len(context.get_messages()) == 2 * turns
    return (time.process_time() - began) / turns


async def traced(turns: int) -> float:
    spans.clear()
    options = {"params": lib.PipelineParams(enable_metrics=True, enable_usage_metrics=True)}
    if is_pipecat:
        options["enable_tracing"] = True
    else:
        options["observers"] = [lib.TurnTraceObserver(lib.TurnTrackingObserver())]
    seconds = await turn_cost(turns, **options)
    names = [each.name for each in spans.get_finished_spans()]
    assert names.count("turn") == names.count("llm" if is_pipecat else "chat") == turns, names
    return seconds


async def frames_recorded(turns: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "call.jsonl")
        seconds = await turn_cost(turns, observers=[lib.FrameRecorder(path)])
        assert path.read_text().count('"LLMTextFrame"') == 20 * turns
    return seconds


def noise(seconds: float, rate: int) -> bytes:
    return np.random.default_rng(0).integers(-3000, 3000, round(seconds * rate), "<i2").tobytes()


HEARD, SPOKEN = noise(0.02, 16_000), noise(0.04, 24_000)


async def our_call(seconds: int, path: str | None, clock: trio.testing.MockClock) -> None:
    class Input(lib.BaseInputTransport):
        async def capture(self) -> None:
            pass

    class Output(lib.BaseOutputTransport):
        async def write_audio(self, audio: bytes) -> None:
            pass

    input, observers = Input(None), [lib.RecordingObserver(path)] if path else []
    async with running([input, Output(24_000)], observers=observers):
        for step in range(50 * seconds):
            if step % 200 == 0:
                await input.push_frame(lib.TTSAudioRawFrame(SPOKEN * 50, 24_000, 1))
            if step % 50 == 0:  # or this clock would race ahead of the disk's thread
                await trio.to_thread.run_sync(int)
            clock.jump(0.02)
            await input.push_audio(HEARD, 16_000)
            await trio.lowlevel.checkpoint()
        clock.rate = 100


async def their_call(seconds: int, path: str | None) -> None:
    recorder = lib.AudioBufferProcessor(
        num_channels=2, buffer_size=48_000, auto_start_recording=True
    )
    with wave.open(path or tempfile.TemporaryFile(), "wb") as file:
        file.setparams((2, 2, 24_000, 0, "NONE", ""))

        @recorder.event_handler("on_audio_data")
        async def write(_: Any, audio: bytes, *format: int) -> None:
            async with in_order:
                await anyio.to_thread.run_sync(file.writeframes, audio)

        in_order = anyio.Lock()
        async with running([recorder] if path else []) as send:
            for step in range(50 * seconds):
                frames = [lib.InputAudioRawFrame(HEARD, 16_000, 1)]
                if step % 100 == 0:
                    starts = step % 200 == 0
                    frames += [
                        (lib.BotStartedSpeakingFrame if starts else lib.BotStoppedSpeakingFrame)()
                    ]
                if step % 200 < 100 and step % 2 == 0:
                    frames += [lib.TTSAudioRawFrame(SPOKEN, 24_000, 1)]
                await send(frames)


async def audio_recorded(seconds: int) -> float:
    """What recording adds to a call that runs flat out, in which the agent speaks half the time."""

    async def call_cost(path: str | None) -> float:
        began, clock = time.process_time(), trio.testing.MockClock()
        if is_pipecat:
            await their_call(seconds, path)
        else:
            run = partial(trio.run, our_call, seconds, path, clock, clock=clock)
            await trio.to_thread.run_sync(run)
        return time.process_time() - began

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/call.wav"
        without = min(await call_cost(None), await call_cost(None))
        added = await call_cost(path) - without
        with wave.open(path) as file:
            assert 0.9 < file.getnframes() / (24_000 * seconds) < 1.2, file.getnframes()
    return added / seconds


WORKLOADS = [
    Workload("Ten stages, async observer", "frame, of {}", (100, 1000), partial(observed, Counter)),
    Workload(
        "Ten stages, plain observer", "frame, of {}", (100, 1000), partial(observed, PlainCounter)
    ),
    Workload("A turn, unobserved", "turn, of {}", (10, 100), turn_cost),
    Workload("A turn, with metrics and tracing", "turn, of {}", (10, 100), traced),
    Workload("A turn, with `FrameRecorder`", "turn, of {}", (10, 100), frames_recorded, False),
    Workload("Recording audio", "second, of {}", (6, 60), audio_recorded),
]
