"""Watching frames go by without being a stage."""

import inspect
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import trio
from attrs import define

from pipeflow.frames import ErrorFrame, Frame, FrameDirection
from pipeflow.runtime.courier import Courier
from pipeflow.runtime.errors import as_ordinary, not_a, unless_cancelled

if TYPE_CHECKING:
    from pipeflow.runtime.pipeline import Pipeline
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


class CallObserver(BaseObserver):
    """An observer with the state of one call. Those that it `needs` are added ahead of it."""

    needs: tuple[BaseObserver, ...] = ()
    # Both are set before it is shown a frame.
    pipeline: "Pipeline | None" = None
    _run: "Run"

    def _report(self, problem: str, error: Exception) -> None:
        self._run.report(ErrorFrame(problem, exception=error, stage=type(self).__name__))


class Observers:
    """Feeds a pipeline's observers, and keeps their trouble away from the call."""

    def __init__(self, run: "Run", observers: Iterable[BaseObserver]) -> None:
        self._run = run
        self._observers: list[tuple[BaseObserver, Courier | None]] = []
        self._by_type: dict[type[Frame], list[tuple[BaseObserver, Courier | None]]] = {}
        self._reported: set[tuple[int, type]] = set()
        for observer in observers:
            if isinstance(observer, CallObserver):
                observer.pipeline, observer._run = run.stages[0].processor.pipeline, run
            is_async = inspect.iscoroutinefunction(observer.on_push_frame)
            courier = Courier(run, type(observer).__name__) if is_async else None
            self._observers.append((observer, courier))

    def notify(
        self, source: "FrameProcessor | None", frame: Frame, direction: FrameDirection
    ) -> None:
        if (interested := self._by_type.get(type(frame))) is None:
            interested = [each for each in self._observers if isinstance(frame, each[0].handles)]
            self._by_type[type(frame)] = interested
        if not interested:
            return
        pushed = FramePushed(source, frame, direction, trio.current_time())
        for observer, courier in interested:
            if courier:
                courier.post(partial(self._show, observer, pushed))
                continue
            try:
                observer.on_push_frame(pushed)
            except BaseException as error:  # this task may be one that serves every call
                self._report(observer, frame, error)

    def close(self) -> None:
        self._observers, self._by_type = [], {}

    async def _show(self, observer: BaseObserver, pushed: FramePushed) -> None:
        try:
            await observer.on_push_frame(pushed)  # type: ignore[misc]
        except BaseException as error:
            self._report(observer, pushed.frame, unless_cancelled(error))

    def _report(self, observer: BaseObserver, frame: Frame, raised: BaseException) -> None:
        if (error := as_ordinary(raised)) is None:
            return self._run.fail(raised)
        # Once for each kind of trouble, or a broken observer would report every frame.
        if (kind := (id(observer), type(error))) not in self._reported:
            self._reported.add(kind)
            problem = f"raised {type(error).__name__} on {type(frame).__name__}"
            self._run.report(ErrorFrame(problem, exception=error, stage=type(observer).__name__))


def checked_observers(observers: Iterable[BaseObserver]) -> list[BaseObserver]:
    """Each observer once, after any that it needs."""
    checked: dict[int, BaseObserver] = {}
    for observer in observers:
        if not isinstance(observer, BaseObserver):
            raise TypeError(not_a("a BaseObserver", observer))
        if isinstance(observer, CallObserver):
            if observer.pipeline:
                name = type(observer).__name__
                raise ValueError(f"this {name} has already been used: make one for each call")
            checked |= {id(each): each for each in checked_observers(observer.needs)}
        checked[id(observer)] = observer
    return list(checked.values())
