"""A pipeline with its settings, to be run by a `WorkerRunner`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import trio

from pipeflow.frames import CancelFrame, EndFrame, Frame
from pipeflow.runtime.events import EventEmitter, handler_trouble
from pipeflow.runtime.observer import checked_observers
from pipeflow.runtime.pipeline import Pipeline, Stages, open_pipeline


class PipelineWorker(EventEmitter):
    """Adds start, finish and idle events to a pipeline. Other keywords go to `open_pipeline`."""

    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "on_pipeline_started": ("frame",),
        "on_pipeline_finished": ("frame",),
        "on_idle_timeout": (),
        "on_error": ("frame",),
    }

    def __init__(
        self,
        pipeline: Stages,
        *,
        name: str = "PipelineWorker",
        idle_timeout_secs: float | None = 300.0,
        cancel_on_idle_timeout: bool = True,
        finish_timeout: float = 30.0,
        **options: Any,
    ) -> None:
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline)
        self.name = name
        if idle_timeout_secs is not None and not idle_timeout_secs > 0:
            raise ValueError(f"idle_timeout_secs must be above zero, not {idle_timeout_secs}")
        if "observers" in options:
            options["observers"] = checked_observers(options["observers"])
        self._idle_timeout = idle_timeout_secs
        self._cancel_when_idle = cancel_on_idle_timeout
        self._finish_timeout = finish_timeout
        # Made now, so that an unknown option fails where it was given.
        self._block = open_pipeline(self.pipeline, **options)
        self._has_run = False
        self.pipeline._run.error_listeners.append(self)

    async def queue_frame(self, frame: Frame) -> None:
        await self.pipeline.queue_frame(frame)

    async def queue_frames(self, frames: Iterable[Frame]) -> None:
        await self.pipeline.queue_frames(frames)

    async def stop_when_done(self) -> None:
        await self.queue_frame(EndFrame())

    async def cancel(self) -> None:
        await self.pipeline.cancel()

    async def run(self) -> None:
        """Run until the pipeline ends. `on_pipeline_finished` fires however that happens."""
        if self._has_run:
            raise ValueError(f"{self.name} has already been run: make one for each call")
        self._has_run = True
        run = self.pipeline._run
        try:
            async with self._block:
                if run.started:
                    await self.emit_event("on_pipeline_started", run.start_frame)
                await self._wait_for_the_end()
        finally:
            if "on_pipeline_finished" in self._event_handlers:
                await self._tell_finished(run.last_frame or CancelFrame("error"))

    async def _tell_finished(self, last_frame: Frame) -> None:
        with trio.move_on_after(self._finish_timeout, shield=True) as limit:
            await self.emit_event("on_pipeline_finished", last_frame)
        if limit.cancelled_caught:
            await self._handler_failed("on_pipeline_finished", trio.TooSlowError())

    async def _wait_for_the_end(self) -> None:
        run, timeout = self.pipeline._run, self._idle_timeout
        if timeout is None or not (
            self._cancel_when_idle or "on_idle_timeout" in self._event_handlers
        ):
            return await self.pipeline.wait()
        run.timed, run.last_activity = True, trio.current_time()
        while not run.stopping:
            with trio.move_on_at(run.last_activity + timeout):
                return await self.pipeline.wait()
            now = trio.current_time()
            if not self.pipeline.is_quiet():
                run.last_activity = now
            elif now >= run.last_activity + timeout:
                run.last_activity = now
                await self.emit_event("on_idle_timeout")
                if self._cancel_when_idle and not run.drain:
                    await self.queue_frame(CancelFrame("idle"))

    async def _handler_failed(self, event: str, error: Exception) -> None:
        run = self.pipeline._run
        if event in ("on_error", "on_pipeline_finished"):
            return await super()._handler_failed(event, error)
        run.report(handler_trouble(event, error, self.name))
