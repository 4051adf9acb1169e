"""The class that every stage of a pipeline derives from."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import trio

from pipeflow.frames import (
    CancelFrame,
    Delivery,
    EndFrame,
    ErrorFrame,
    Frame,
    FrameDirection,
    InterruptionFrame,
    StartFrame,
)
from pipeflow.runtime.errors import not_a
from pipeflow.runtime.events import EventEmitter, handler_trouble
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.work import Work

if TYPE_CHECKING:
    from pipeflow.runtime.observer import BaseObserver
    from pipeflow.runtime.pipeline import Pipeline
    from pipeflow.runtime.wiring import Chain

FrameTypes = tuple[type[Frame], ...]


class FrameProcessor(EventEmitter):
    """Override `process_frame`, and push on whatever should go further."""

    # Frames of other types go by without a call to `process_frame`. Start, end, cancel and
    # interruption frames always arrive. Overriding `process_frame` resets both to everything.
    handles: FrameTypes = ()
    ignores: FrameTypes = ()

    # Set by stages that treat a plain TextFrame as the caller's words.
    takes_text_as_input: ClassVar[bool] = False
    # Set by TTS. Text that gets to the output around such a stage has not been heard.
    speaks: ClassVar[bool] = False
    # Set by a stage that looks at text but never changes it, so it can't be a redactor.
    keeps_text: ClassVar[bool] = False

    # Observers that this stage brings to its pipeline.
    observers: "tuple[BaseObserver, ...]" = ()

    # Set by an LLM that holds back a draft's tool calls. See docs/turns.md for all three.
    answers_drafts: ClassVar[bool] = False
    allows_drafts = True
    allows_pauses: ClassVar[bool] = True

    name: str = "FrameProcessor"
    pipeline: "Pipeline | None" = None
    _runtime_stage: Stage | None = None
    _branches: "tuple[Chain, ...]" = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        # What a base declared says nothing about what an override, or a mixin's, wants to see.
        declarer = next(
            base for base in cls.__mro__ if {"handles", "process_frame"} & {*vars(base)}
        )
        if "handles" not in vars(declarer):
            cls.handles, cls.ignores = (Frame,), vars(cls).get("ignores", ())

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None:
            self.name = name

    async def setup(self) -> None:
        """Runs first. No stage gets a frame until every stage's `setup` has returned."""

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        """Handle one frame. Calling this base method is optional: it does nothing."""

    async def cleanup(self) -> None:
        """Runs last, once, however the pipeline ended; shielded, and with a time limit."""

    async def push_frame(
        self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        """Send a frame to the next stage. Outside a pipeline it goes nowhere."""
        if stage := self._runtime_stage:
            if wait := stage.send(frame, direction):
                await wait()
        elif not isinstance(frame, Frame):
            raise TypeError(not_a("a Frame", frame))

    async def push_error(
        self, error: str, exception: BaseException | None = None, *, fatal: bool = False
    ) -> None:
        """Report trouble: it is logged, sent to `on_error`, and passed upstream."""
        await self.push_frame(ErrorFrame(error, fatal, exception), FrameDirection.UPSTREAM)

    def start_task(
        self,
        function: Callable[..., Awaitable[Any]],
        *args: Any,
        daemon: bool = False,
        interruptible: bool = False,
    ) -> trio.CancelScope:
        """Run `function(*args)` in the pipeline's nursery. Returns the scope that cancels it.

        Ending waits for the task, unless it is a `daemon`, such as a loop that reads a socket.
        An `interruptible` task is at work on the bot's reply, so an interruption cancels it.
        """
        stage = self._runtime_stage
        if stage is None:
            raise RuntimeError(f"{self.name} is in no pipeline; start its tasks from setup() on")
        work = Work(stage.run)
        work.in_background, work.on_reply = True, interruptible
        if parent := stage.run.work_inside():
            work.frame, work.fresh_at = parent.frame, parent.fresh_at
            if interruptible and parent.dropped:
                return work.scope
        stage.spawn(work, partial(function, *args), busy=not daemon)
        return work.scope

    @contextmanager
    def working(self, *, has_own_timeout: bool = False) -> Iterator[None]:
        """Count as busy meanwhile. Work that `has_own_timeout` also counts as progress."""
        stage = self._runtime_stage
        if stage is None:
            yield
            return
        stage.hold()
        stage.run.timed_jobs += has_own_timeout
        try:
            yield
        finally:
            stage.run.timed_jobs -= has_own_timeout
            if has_own_timeout:
                self.report_progress()
            stage.release_hold()

    def report_progress(self) -> None:
        """Tell an ending pipeline that long background work is moving, not stuck."""
        if (stage := self._runtime_stage) and stage.run.timed:
            stage.run.note_handled(Delivery.ORDERED)

    @property
    def is_ending(self) -> bool:
        """Whether the frames now arriving came after the request to end."""
        return self._runtime_stage is not None and self._runtime_stage.ending

    @property
    def interruption_pending(self) -> bool:
        """Whether there has been an interruption that `process_frame` has yet to deal with."""
        return self._runtime_stage is not None and self._runtime_stage.unseen_interruptions > 0

    def _missed(self, kind: type[Frame]) -> bool:
        """Whether the latest interruption dropped such a frame on its way here."""
        stage = self._runtime_stage
        return stage is not None and any(
            issubclass(dropped, kind) and position <= stage.position
            for dropped, position in stage.run.dropped_at.items()
        )

    def _defines(self, hook: str) -> bool:
        """Most processors have no `setup` or `cleanup`, and waiting for one costs a task switch."""
        return getattr(getattr(self, hook), "__func__", None) is not getattr(FrameProcessor, hook)

    def _wants(self, frame: Frame) -> bool:
        if isinstance(frame, StartFrame | EndFrame | CancelFrame | InterruptionFrame):
            return True
        return isinstance(frame, self.handles) and not isinstance(frame, self.ignores)

    async def _handler_failed(self, event: str, error: Exception) -> None:
        if self._runtime_stage is None:
            await super()._handler_failed(event, error)
        await self.push_frame(handler_trouble(event, error), FrameDirection.UPSTREAM)
