"""One pipeline's life: starting, interrupting, ending and failing."""

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from pipeflow.frames import (
    CancelFrame,
    ControlFrame,
    Delivery,
    EndFrame,
    ErrorFrame,
    Frame,
    FrameDirection,
    HangUpFrame,
    InterruptionFrame,
    StartFrame,
)
from pipeflow.runtime.delay import DelayMeter
from pipeflow.runtime.drain import Drain
from pipeflow.runtime.errors import PipelineError, logger
from pipeflow.runtime.events import EventEmitter
from pipeflow.runtime.lifetime import live
from pipeflow.runtime.link import DOWNSTREAM, End, Link
from pipeflow.runtime.observer import BaseObserver, Observers
from pipeflow.runtime.quiet import Watchers
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.work import AsyncCallback, Work, current_work

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor

Carried = TypeVar("Carried", bound=ControlFrame)


class Run:
    """All of it is synchronous, so each act reaches every stage with no task running between."""

    # Without slots, an object with this many attributes is slower to read, and every hop reads it.
    __slots__ = (
        *("_token", "_unfinished", "cleanup_timeout", "closing", "drain", "drain_limit"),
        *("drain_timeout", "dropped_at", "error_listeners", "failure", "finished", "head"),
        *("hung_up", "interruptions", "last_activity", "last_frame", "last_progress"),
        *("last_to_want", "nursery", "observers", "set_up", "setting_up", "shared", "stages"),
        *("start_frame", "started", "stopping", "tail", "timed", "timed_jobs", "watchers"),
    )

    nursery: trio.Nursery
    start_frame: StartFrame
    drain_timeout: float
    drain_limit: float
    cleanup_timeout: float

    def __init__(self, owner: EventEmitter) -> None:
        self.head, self.tail = End(self), End(self)
        self.stages: list[Stage] = []
        self.last_to_want: dict[type[Frame], int] = {}
        self.observers: Observers | None = None
        self.started = self.stopping = self.hung_up = False
        self.closing = False  # draining or stopping
        self.set_up, self.finished = trio.Event(), trio.Event()
        self.interruptions = 0
        # The types of frame that the latest interruption dropped, and the first stage to lose one.
        self.dropped_at: dict[type, int] = {}
        self.drain: Drain | None = None
        self.last_frame: EndFrame | CancelFrame | None = None
        self.failure: BaseException | None = None
        self.watchers = Watchers()
        # The clock is read for each frame only while a drain or an idle timeout needs it.
        self.timed = False
        self.last_progress = self.last_activity = -math.inf
        self.timed_jobs = 0
        self.error_listeners = [owner]
        # What a pipeline's stages have in common, by its type.
        self.shared: dict[type, Any] = {}
        self._token = object()
        self.setting_up: set[Stage] = set()
        self._unfinished = 0

    def open(
        self,
        processors: Sequence["FrameProcessor"],
        observers: list[BaseObserver],
        start_frame: StartFrame,
    ) -> None:
        self.start_frame, start_frame.carrier = start_frame, self._token
        self.stages = [Stage(processor, self, index) for index, processor in enumerate(processors)]
        if start_frame.params.enable_metrics:
            observers = [*observers, DelayMeter()]
        self.observers = Observers(self, observers) if observers else None
        self.setting_up = {stage for stage in self.stages if stage.processor._defines("setup")}
        self._unfinished = len(self.stages)
        for stage in self.stages:
            stage.processor._runtime_stage = stage
            self.nursery.start_soon(live, stage, name=stage.processor.name)

    def note_set_up(self, stage: Stage) -> None:
        self.setting_up.remove(stage)
        if not self.setting_up:
            self.set_up.set()

    def start(self) -> None:
        if not self.stopping:
            self.started = True
            self._announce(self.start_frame)
            for stage in self.stages:
                stage.wake()

    def work_inside(self) -> Work | None:
        work = current_work.get()
        return work if work and work.run is self else None

    def processor_at_work(self) -> "FrameProcessor | None":
        """The one whose handler, task or tool is asking."""
        work = self.work_inside()
        owners = (stage for stage in self.stages if work is stage.main or work in stage.others)
        return next((stage.processor for stage in owners), None)

    def control(
        self, frame: Frame, direction: FrameDirection, source: Link
    ) -> AsyncCallback | None:
        assert isinstance(frame, ControlFrame)
        is_new = frame.carrier is not self._token
        if isinstance(frame, ErrorFrame):
            if is_new:
                frame = self._carried(frame)
                frame.stage = frame.stage or (source.processor.name if source.processor else "")
                self.report(frame)
            neighbour = source.downstream if direction is DOWNSTREAM else source.upstream
            return neighbour.receive(frame, direction, Delivery.SYSTEM)
        if is_new and not self.stopping:
            if isinstance(frame, InterruptionFrame):
                self._interrupt(frame)
            elif isinstance(frame, EndFrame):
                self._end(frame)
            elif isinstance(frame, CancelFrame):
                self.stop(frame)
        return None

    def _interrupt(self, frame: InterruptionFrame) -> None:
        work = self.work_inside()
        if work and self._is_repeating(work, frame):
            return
        frame = self._carried(frame)
        self.interruptions += 1
        if work:
            work.fresh_at = self.interruptions
        if not any(stage.unseen_interruptions for stage in self.stages):
            self.dropped_at.clear()  # every stage has had its chance to learn of those
        for stage in self.stages:
            stage.interrupt(frame, work)
        self._announce(frame)
        self.tail.emit(frame)
        if isinstance(frame, HangUpFrame):
            self.hung_up = True
            self._end(EndFrame("hang_up"))

    def _is_repeating(self, work: Work, frame: InterruptionFrame) -> bool:
        """A stage that rebuilds each frame it is given must not interrupt for ever."""
        if isinstance(frame, HangUpFrame):
            return self.hung_up
        return isinstance(work.frame, InterruptionFrame) and not work.in_background

    def _end(self, frame: EndFrame) -> None:
        if self.drain is None:
            self.closing, self.drain = True, Drain(self, self._carried(frame))
            self.drain.begin()

    def stop(self, last_frame: EndFrame | CancelFrame) -> None:
        if self.stopping:
            return
        self.closing = self.stopping = True
        self.last_frame = self._carried(last_frame)
        self.set_up.set()
        watchers, self.watchers = self.watchers, Watchers()
        for callback in watchers:
            callback()
        for stage in self.stages:
            stage.stop()

    def note_finished(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            assert self.last_frame is not None
            self._announce(self.last_frame)
            self.tail.emit(self.last_frame)
            self.head.close()
            self.tail.close()
            if self.observers:
                self.observers.close()
            self.finished.set()

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
            self.stop(CancelFrame("error"))
            self.nursery.cancel_scope.cancel()
        else:
            logger.error("After an earlier failure: %s", error, exc_info=error)

    def report(self, frame: ErrorFrame) -> None:
        problem = f"{frame.stage or 'the application'}: {frame.error}"
        logger.error("%s", problem, exc_info=frame.exception)
        self._announce(frame)
        self.nursery.start_soon(self._tell_application, frame)
        if frame.fatal:
            error = PipelineError(problem, frame.stage)
            error.__cause__ = frame.exception
            self.fail(error)

    async def _tell_application(self, frame: ErrorFrame) -> None:
        # Its own work, so that it can still speak when the handler that failed is cancelled.
        current_work.set(Work(self))
        with trio.move_on_after(self.cleanup_timeout, shield=True) as limit:
            for listener in self.error_listeners:
                await listener.emit_event("on_error", frame)
        if limit.cancelled_caught:
            logger.error("A handler of on_error was stopped after %g s", self.cleanup_timeout)

    def note_handled(self, delivery: Delivery) -> None:
        if delivery is not Delivery.AMBIENT:
            self.last_activity = trio.current_time()
            if delivery is Delivery.ORDERED:
                self.last_progress = self.last_activity

    def _carried(self, frame: Carried) -> Carried:
        """A marked copy, so that the pusher's own frame can be used again."""
        if frame.carrier is not self._token:
            frame = copy.copy(frame)
            frame.carrier = self._token
        return frame

    def _announce(self, frame: Frame) -> None:
        if self.observers:
            self.observers.notify(None, frame, DOWNSTREAM)
