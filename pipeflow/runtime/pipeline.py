"""What an application holds: a chain of processors, and the block that runs it."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import ClassVar

import trio

from pipeflow.frames import (
    CancelFrame,
    EndFrame,
    Frame,
    FrameDirection,
    HangUpFrame,
    InterruptionFrame,
    PipelineParams,
    StartFrame,
)
from pipeflow.runtime.errors import logger, not_a, unless_cancelled
from pipeflow.runtime.events import EventEmitter
from pipeflow.runtime.inbox import LIMIT
from pipeflow.runtime.link import DOWNSTREAM
from pipeflow.runtime.observer import BaseObserver, checked_observers
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.run import Run
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.wiring import Chain
from pipeflow.runtime.work import AsyncCallback, give_way


class Pipeline(Chain, EventEmitter):
    """Processors in a row. It runs once, inside `open_pipeline`."""

    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {"on_error": ("frame",)}

    def __init__(self, processors: Iterable["FrameProcessor | Pipeline"]) -> None:
        super().__init__(processors)
        self._takes_text_as_input = any(each.takes_text_as_input for each in self.processors)
        self._run = Run(self)
        self._queued_early: list[Frame] = []
        # A nested pipeline is part of this one: it shares its run, and hears of its errors.
        for nested in self._nested:
            if isinstance(nested, Pipeline):
                self._run.error_listeners.append(nested)
                self._queued_early += nested._queued_early
                nested._run, nested._queued_early = self._run, self._queued_early

    async def queue_frame(self, frame: Frame) -> None:
        """Give `frame` to the first stage. From outside the pipeline, this waits for room."""
        if wait := self._enter(frame):
            await wait()

    async def queue_frames(self, frames: Iterable[Frame]) -> None:
        """Queue several. If an interruption comes midway, the reply among the rest is dropped."""
        frames = [_checked(frame) for frame in frames]
        interrupted = False
        for frame in frames:
            if wait := self._enter(frame, drop_reply=interrupted):
                before = self._run.interruptions
                await wait()
                interrupted = interrupted or self._run.interruptions != before

    async def interrupt(self) -> None:
        """Drop whatever of the bot's reply has not been heard."""
        await self.queue_frame(InterruptionFrame())

    async def cancel(self) -> None:
        """Stop without draining. From outside the pipeline, returns once it has stopped."""
        await self.queue_frame(CancelFrame())
        if self._run.stages and not self._run.work_inside():
            await self.wait()

    async def wait(self) -> None:
        """Wait until the pipeline has ended and every processor is cleaned up."""
        if self._run.work_inside():
            raise RuntimeError("a pipeline can't end while one of its own stages waits for that")
        await self._run.finished.wait()

    def output(self, direction: FrameDirection = DOWNSTREAM) -> trio.MemoryReceiveChannel[Frame]:
        """What leaves the last stage from now on or, for `UPSTREAM`, the first."""
        return (self._run.tail if direction is DOWNSTREAM else self._run.head).open_reader()

    @property
    def end_reason(self) -> str | None:
        """`ended`, `hang_up`, `cancelled`, `error` or an `EndFrame`'s own; None while it runs."""
        run = self._run
        return "error" if run.failure else run.last_frame.reason if run.last_frame else None

    @property
    def params(self) -> PipelineParams:
        return self._run.start_frame.params

    def processors_after(self, processor: FrameProcessor) -> list[FrameProcessor]:
        stage = processor._runtime_stage
        return self.processors[stage.position + 1 :] if stage else []

    def is_quiet(self, processors: Iterable[FrameProcessor] | None = None) -> bool:
        """Whether these processors, or all, have no frame to handle and no background work."""
        return not any(stage.busy for stage in self._stages_of(processors))

    async def wait_until_quiet(
        self, processors: Iterable[FrameProcessor] | None = None, *, until_input: bool = False
    ) -> None:
        """Wait until `is_quiet(processors)`, or until the pipeline stops.

        With `until_input`, timers that are waiting for more frames don't count.
        """
        run, stages = self._run, self._stages_of(processors)
        while any(stage.is_busy(until_input) for stage in stages) and not run.stopping:
            quiet = trio.Event()
            run.watchers.when_quiet(stages, quiet.set, until_input)
            try:
                await quiet.wait()
            finally:
                run.watchers.pop(quiet.set, None)

    def _stages_of(self, processors: Iterable[FrameProcessor] | None) -> list[Stage]:
        if processors is None:
            return self._run.stages
        return [stage for each in processors if (stage := each._runtime_stage)]

    def _enter(self, frame: Frame, drop_reply: bool = False) -> AsyncCallback | None:
        run = self._run
        if _checked(frame).interruptible is None and self._takes_text_as_input:
            frame.interruptible = False
        if drop_reply and frame.interruptible is not False:
            return None
        if not (run.started or run.stopping or (run.stages and _stops_the_call(frame))):
            if len(self._queued_early) >= LIMIT:
                raise RuntimeError(f"at most {LIMIT:,} frames can be queued before the start")
            self._queued_early.append(frame)
            return None
        if run.stopping or (run.drain and not isinstance(frame, InterruptionFrame | CancelFrame)):
            logger.debug("Dropped %s: the pipeline is ending", type(frame).__name__)
            return give_way
        wait = run.head.send(frame, DOWNSTREAM)
        return give_way if wait and run.work_inside() else wait

    def _start(self) -> None:
        self._run.start()
        for frame in self._queued_early:
            self._enter(frame)
        self._queued_early.clear()


Stages = Pipeline | Iterable[FrameProcessor | Pipeline]


@asynccontextmanager
async def open_pipeline(
    stages: Stages,
    *,
    observers: Iterable[BaseObserver] = (),
    params: PipelineParams | None = None,
    drain_timeout: float = 30.0,
    drain_limit: float = 900.0,
    cleanup_timeout: float = 5.0,
) -> AsyncIterator[Pipeline]:
    """Run a pipeline for the length of the block. Leaving drains it; an exception cancels it.

    A drain fails after `drain_timeout` seconds without progress, or `drain_limit` in all.
    `cleanup_timeout` bounds each `CancelFrame` handler, `cleanup()` and `on_error` handler.
    """
    pipeline = stages if isinstance(stages, Pipeline) else Pipeline(stages)
    run = pipeline._run
    if min(drain_timeout, drain_limit, cleanup_timeout) <= 0:
        raise ValueError("drain_timeout, drain_limit and cleanup_timeout must be above zero")
    for processor in pipeline.processors:
        if processor._runtime_stage:
            raise ValueError(f"this {processor.name} has already been used: make one for each call")
    brought = [observer for each in pipeline.processors for observer in each.observers]
    observers = checked_observers([*observers, *brought])
    for processor in pipeline.processors:
        processor.pipeline = pipeline
    run.drain_timeout, run.drain_limit = drain_timeout, drain_limit
    run.cleanup_timeout = cleanup_timeout
    try:
        async with trio.open_nursery() as run.nursery:
            run.open(pipeline.processors, observers, StartFrame(params or PipelineParams()))
            pipeline._connect(run.head, run.tail)
            try:
                if run.setting_up:
                    await run.set_up.wait()
                pipeline._start()
                yield pipeline
                if not run.stopping:
                    run.control(EndFrame(), DOWNSTREAM, run.head)
            except BaseException as error:
                run.fail(unless_cancelled(error))
    finally:
        # Raised here, outside the nursery, so that it is not wrapped in an exception group.
        if run.failure:
            raise run.failure


def _checked(frame: Frame) -> Frame:
    if not isinstance(frame, Frame):
        raise TypeError(not_a("a Frame", frame))
    return frame


def _stops_the_call(frame: Frame) -> bool:
    return isinstance(frame, CancelFrame | HangUpFrame)
