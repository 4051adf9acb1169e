"""Watching frames go by without being a stage."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, ClassVar

import trio
from attrs import define

from pipeflow.frames import ErrorFrame, Frame, FrameDirection
from pipeflow.runtime.errors import PipelineError, logger, not_a
from pipeflow.runtime.inbox import LIMIT

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor
    from pipeflow.runtime.run import Run


@define
class FramePushed:
    """One push. `source` is None for the application and for the runtime's own frames."""

    source: "FrameProcessor | None"
    frame: Frame
    direction: FrameDirection
    timestamp: float


class BaseObserver:
    """Override `on_push_frame`. A plain method runs during the push; an async one in a task."""

    handles: ClassVar[tuple[type[Frame], ...]] = (Frame,)

    def on_push_frame(self, pushed: FramePushed) -> Awaitable[None] | None:
        return None


class Observers:
    """Feeds a pipeline's observers, and keeps their trouble away from the call."""

    def __init__(self, run: "Run", observers: Iterable[BaseObserver]) -> None:
        self._run = run
        self._feeds: list[tuple[BaseObserver, Callable[[FramePushed], object]]] = []
        self._queues: list[tuple[trio.MemorySendChannel[FramePushed], trio.CancelScope]] = []
        self._reported: set[tuple[int, type]] = set()
        for observer in observers:
            if inspect.iscoroutinefunction(observer.on_push_frame):
                sender, receiver = trio.open_memory_channel[FramePushed](LIMIT)
                scope = trio.CancelScope(shield=True)
                self._queues.append((sender, scope))
                self._feeds.append((observer, sender.send_nowait))
                run.nursery.start_soon(self._feed, observer, receiver, scope)
            else:
                self._feeds.append((observer, observer.on_push_frame))

    def notify(
        self, source: "FrameProcessor | None", frame: Frame, direction: FrameDirection
    ) -> None:
        pushed = FramePushed(source, frame, direction, trio.current_time())
        for observer, feed in self._feeds:
            if isinstance(frame, observer.handles):
                try:
                    feed(pushed)
                except trio.WouldBlock:
                    name = type(observer).__name__
                    self._run.fail(PipelineError(f"{name} fell {LIMIT:,} frames behind", name))
                except Exception as error:
                    self._report(observer, frame, error)

    def close(self) -> None:
        self._feeds = []
        for sender, scope in self._queues:
            sender.close()
            scope.relative_deadline = self._run.cleanup_timeout

    async def _feed(
        self,
        observer: BaseObserver,
        queue: trio.MemoryReceiveChannel[FramePushed],
        scope: trio.CancelScope,
    ) -> None:
        with scope:
            async for pushed in queue:
                try:
                    await observer.on_push_frame(pushed)  # type: ignore[misc]
                except Exception as error:
                    self._report(observer, pushed.frame, error)
        if scope.cancelled_caught:
            logger.error("%s was stopped before it had seen every frame", type(observer).__name__)

    def _report(self, observer: BaseObserver, frame: Frame, error: Exception) -> None:
        # Once for each kind of trouble, or a broken observer would report every frame.
        if (kind := (id(observer), type(error))) not in self._reported:
            self._reported.add(kind)
            problem = f"raised {type(error).__name__} on {type(frame).__name__}"
            self._run.report(ErrorFrame(problem, exception=error, stage=type(observer).__name__))


def checked_observers(observers: Iterable[BaseObserver]) -> list[BaseObserver]:
    observers = list(observers)
    for observer in observers:
        if not isinstance(observer, BaseObserver):
            raise TypeError(not_a("a BaseObserver", observer))
    return observers
