"""What the workloads share: the library under test, a running pipeline, and a stopwatch.

A process tests one library, which `BENCH_LIBRARY` names. Pipecat has its cheapest settings: uvloop,
no logging and no RTVI.
"""

import importlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import anyio
from attrs import frozen

is_pipecat = os.environ.get("BENCH_LIBRARY") == "pipecat"
lib: Any = SimpleNamespace()

REPLY = "Dr. Vale can see you at 9 a.m. on Monday. It costs $42.50, and takes about an hour. "


def load(*, pipeflow: tuple[str, ...] = (), pipecat: tuple[str, ...] = ()) -> None:
    """Put the names of these modules, given without their package, in `lib`."""
    package, modules = ("pipecat", pipecat) if is_pipecat else ("pipeflow", pipeflow)
    for module in modules:
        vars(lib).update(vars(importlib.import_module(f"{package}.{module}".rstrip("."))))


import_began = time.process_time()
if is_pipecat:
    importlib.import_module("loguru").logger.remove()
load(
    pipeflow=("",),
    pipecat=(
        *("frames.frames", "pipeline.pipeline", "pipeline.worker"),
        *("processors.frame_processor", "workers.runner"),
    ),
)
import_time = time.process_time() - import_began
Event = importlib.import_module("asyncio" if is_pipecat else "trio").Event


@frozen
class Workload:
    """`function(size)` gives the CPU seconds for one `unit`. The usual size comes first."""

    name: str
    unit: str
    sizes: tuple[int, ...]
    function: Callable[[int], Awaitable[float]]
    has_peer: bool = True

    def run(self, size: int) -> float:
        if is_pipecat:
            return anyio.run(self.function, size, backend_options={"use_uvloop": True})
        return anyio.run(self.function, size, backend="trio")


class Relay(lib.FrameProcessor):
    """A stage as users write them: it sees every frame, and pushes it on."""

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)


class Flag(lib.DataFrame if is_pipecat else lib.Frame):
    """Follows a batch of ordered frames to the finish."""


class Finish(lib.FrameProcessor):
    waiting_for: Any = None

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if frame is self.waiting_for:
            self.reached.set()
        await self.push_frame(frame, direction)


Send = Callable[[list[Any]], Awaitable[None]]


@asynccontextmanager
async def running(stages: list[Any], **options: Any) -> AsyncIterator[Send]:
    """Yields a function that sends frames, and returns when the last has passed every stage."""
    finish = Finish()
    if is_pipecat:
        options["enable_rtvi"] = False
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


async def cost(
    stages: Callable[[], list[Any]],
    batch: Callable[[], list[Any]],
    batches: int,
    pipelines: int = 1,
) -> float:
    """CPU seconds for each frame of `batch`, which is sent `batches` times to each pipeline."""
    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(running(stages())) for _ in range(pipelines)]

        async def feed(send: Send) -> None:
            for _ in range(batches):
                await send(batch())

        size, began = len(batch()), time.process_time()
        async with anyio.create_task_group() as group:
            for send in senders:
                group.start_soon(feed, send)
        return (time.process_time() - began) / (pipelines * batches * size)


def words(count: int) -> list[str]:
    return [" " + word for word in islice(cycle(REPLY.split()), count)]


def tokens(count: int) -> list[Any]:
    return [lib.LLMTextFrame(word) for word in words(count)]
