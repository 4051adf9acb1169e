"""CPU microseconds for each workload on one library, as a line of JSON. `compare.py` runs it."""

import importlib
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import Any

import anyio

PIPECAT_MODULES = (
    "frames.frames",
    "pipeline.pipeline",
    "pipeline.worker",
    "processors.frame_processor",
    "workers.runner",
)
PIPECAT_FEATURES = (
    "pipeline.parallel_pipeline",
    "pipeline.sync_parallel_pipeline",
    "processors.aggregators.gated",
    "processors.aggregators.llm_response",
    "processors.aggregators.llm_text_processor",
    "processors.filters.frame_filter",
    "processors.text_transformer",
    "processors.aggregators.sentence",
    "processors.aggregators.llm_context",
    "processors.aggregators.llm_response_universal",
)
REPLY = "Dr. Vale can see you at 9 a.m. on Monday. It costs $42.50, and takes about an hour. "

is_pipecat = sys.argv[1] == "pipecat"
lib = SimpleNamespace()


def load(modules: tuple[str, ...]) -> None:
    for name in [f"pipecat.{each}" for each in modules] if is_pipecat else ["pipeflow"]:
        vars(lib).update(vars(importlib.import_module(name)))


began = time.process_time()
if is_pipecat:  # its cheapest settings: no logging here, and uvloop and no RTVI below
    importlib.import_module("loguru").logger.remove()
load(PIPECAT_MODULES)
import_time = time.process_time() - began
load(PIPECAT_FEATURES)


class Relay(lib.FrameProcessor):
    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)


class Flag(lib.Frame if not is_pipecat else lib.DataFrame):
    """Follows a batch of ordered frames to the finish."""


class Finish(lib.FrameProcessor):
    waiting_for: Any = None

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if frame is self.waiting_for:
            self.reached.set()
        await self.push_frame(frame, direction)


@asynccontextmanager
async def running(stages: list[Any]) -> AsyncIterator[Callable[[list[Any]], Any]]:
    finish = Finish()
    options = {"enable_rtvi": False} if is_pipecat else {}
    pipeline = lib.Pipeline([*stages, finish])
    worker = lib.PipelineWorker(pipeline, cancel_on_idle_timeout=False, **options)
    runner = lib.WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)

    async def send(frames: list[Any]) -> None:
        finish.waiting_for, finish.reached = frames[-1], Event()
        for frame in frames:
            await worker.queue_frame(frame)
        await finish.reached.wait()

    async with anyio.create_task_group() as group:
        group.start_soon(runner.run)
        await send([Flag()])
        yield send
        await worker.queue_frame(lib.EndFrame())


def relays() -> list[Any]:
    return [Relay() for _ in range(9)]


def tokens(count: int) -> list[Any]:
    words = REPLY.split()
    return [lib.LLMTextFrame(" " + words[index % len(words)]) for index in range(count)]


async def cost(
    stages: Callable[[], list[Any]],
    batch: Callable[[], list[Any]],
    batches: int,
    pipelines: int = 1,
) -> float:
    """Seconds for each frame of `batch`, which is sent `batches` times to each pipeline."""
    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(running(stages())) for _ in range(pipelines)]

        async def feed(send: Callable[[list[Any]], Any]) -> None:
            for _ in range(batches):
                await send(batch())

        size, began = len(batch()), time.process_time()
        async with anyio.create_task_group() as group:
            for send in senders:
                group.start_soon(feed, send)
        return (time.process_time() - began) / (pipelines * batches * size)


async def open_and_close(count: int = 50) -> float:
    began = time.process_time()
    for _ in range(count):
        async with running(relays()):
            pass
    return (time.process_time() - began) / count


def sound() -> list[Any]:
    return [lib.InputAudioRawFrame(audio=bytes(640), sample_rate=16000, num_channels=1)]


def is_a(kind: type) -> Callable[[Any], bool]:
    return lambda frame: isinstance(frame, kind)


def branches(*, lockstep: bool) -> Any:
    if is_pipecat:
        kind = lib.SyncParallelPipeline if lockstep else lib.ParallelPipeline
        return kind([Relay()], [Relay()])
    return lib.ParallelPipeline([Relay()], [Relay()], lockstep=lockstep)


FEATURES: dict[str, Callable[[], Any]] = {
    "`SentenceAggregator`": lib.SentenceAggregator,
    "`LLMTextProcessor`": lib.LLMTextProcessor,
    "`LLMFullResponseAggregator`": lib.LLMFullResponseAggregator,
    "`StatelessTextTransformer`": lambda: lib.StatelessTextTransformer(str.upper),
    "Assistant aggregator": lambda: lib.LLMContextAggregatorPair(lib.LLMContext()).assistant(),
    "`FrameFilter`": lambda: lib.FrameFilter((Flag, lib.TextFrame)),
    "`GatedAggregator`": lambda: lib.GatedAggregator(
        is_a(lib.LLMFullResponseEndFrame), is_a(lib.LLMFullResponseStartFrame), True
    ),
    "Two branches, free": lambda: branches(lockstep=False),
    "Two branches, in lock-step": lambda: branches(lockstep=True),
}


def response(length: int) -> Callable[[], list[Any]]:
    start, end = lib.LLMFullResponseStartFrame, lib.LLMFullResponseEndFrame
    return lambda: [start(), *tokens(length), end(), Flag()]


WORKLOADS: dict[str, tuple[Any, ...]] = {
    "Frame through ten stages, in a burst": (cost, relays, lambda: tokens(5000), 1),
    "Frame through ten stages, one at a time": (cost, relays, lambda: tokens(1), 2000),
    "Audio frame through ten stages, 100 pipelines": (cost, relays, sound, 50, 100),
    "Open and close ten stages": (open_and_close,),
}
for feature, make in FEATURES.items():
    for length in (40, 4000):
        call = (cost, lambda make=make: [make()], response(length), 4000 // length)
        WORKLOADS[f"{feature}, a token of {length:,}"] = call

Event = importlib.import_module("asyncio" if is_pipecat else "trio").Event
backend: dict[str, Any] = (
    {"backend_options": {"use_uvloop": True}} if is_pipecat else {"backend": "trio"}
)
seconds = {
    name: min(anyio.run(*call, **backend) for _ in range(3)) for name, call in WORKLOADS.items()
}
print(json.dumps({name: each * 1e6 for name, each in {**seconds, "Import": import_time}.items()}))
