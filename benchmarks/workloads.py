"""CPU microseconds for each workload on one library, as a line of JSON. `compare.py` runs it.

Arguments: the library, the port of `provider.py`, and text that a workload's name must hold.
"""

import importlib
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import Any

import anyio
from provider import RESPONSES, words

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
    return [lib.LLMTextFrame(word) for word in words(count)]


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


def hosted_llm(provider: str) -> Any:
    url = f"http://127.0.0.1:{sys.argv[2]}"
    module = f"services.{provider.lower()}"
    module = f"pipecat.{module}.llm" if is_pipecat else f"pipeflow.{module}"
    service = getattr(importlib.import_module(module), f"{provider}LLMService")
    if is_pipecat and provider == "Anthropic":
        client = importlib.import_module("anthropic").AsyncAnthropic(api_key="key", base_url=url)
        return service(api_key="key", client=client)
    return service(api_key="key", base_url=url + "/v1", **({} if is_pipecat else {"model": "m"}))


class Tally(Relay):
    tokens = 0

    async def process_frame(self, frame: Any, direction: Any) -> None:
        self.tokens += isinstance(frame, lib.LLMTextFrame)
        await super().process_frame(frame, direction)


async def from_socket(provider: str, response: str) -> float:
    """Seconds for each token, with the cost of its request shared among them."""
    count, tally = RESPONSES[response][0], Tally()
    repeats = max(120 // count, 1)
    async with running([hosted_llm(provider), tally]) as send:

        async def ask(response: str) -> None:
            context = lib.LLMContext([{"role": "user", "content": response}])
            await send([lib.LLMContextFrame(context), Flag()])

        await ask(next(iter(RESPONSES)))  # connects
        tally.tokens = 0
        began = time.process_time()
        for _ in range(repeats):
            await ask(response)
        assert tally.tokens == repeats * count
        return (time.process_time() - began) / (repeats * count)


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
for provider in ("OpenAI", "Anthropic"):
    for name in RESPONSES:
        WORKLOADS[f"{provider}, socket to frame, a token of {name}"] = (from_socket, provider, name)

Event = importlib.import_module("asyncio" if is_pipecat else "trio").Event
backend: dict[str, Any] = (
    {"backend_options": {"use_uvloop": True}} if is_pipecat else {"backend": "trio"}
)
seconds = {
    name: min(anyio.run(*call, **backend) for _ in range(3))
    for name, call in WORKLOADS.items()
    if sys.argv[3] in name
}
print(json.dumps({name: each * 1e6 for name, each in {**seconds, "Import": import_time}.items()}))
