"""Runs workers side by side, and turns signals into endings."""

import signal
import threading
from collections.abc import AsyncIterator

import trio

from pipeflow.frames import CancelFrame, EndFrame, Frame
from pipeflow.runtime.errors import logger, not_a
from pipeflow.runtime.worker import PipelineWorker


class WorkerRunner:
    """The first handled signal drains every worker, and the second cancels them."""

    def __init__(self, *, handle_sigint: bool = True, handle_sigterm: bool = False) -> None:
        handled = {signal.SIGINT: handle_sigint, signal.SIGTERM: handle_sigterm}
        self._signals = [number for number, wanted in handled.items() if wanted]
        self._workers: list[PipelineWorker] = []
        self._nursery: trio.Nursery | None = None
        self._failure: Exception | None = None

    async def add_workers(self, *workers: PipelineWorker) -> None:
        """Add workers, before `run` or during it."""
        for worker in workers:
            if not isinstance(worker, PipelineWorker):
                raise TypeError(not_a("a PipelineWorker", worker))
            if worker in self._workers:
                raise ValueError(f"{worker.name} was added twice")
            self._workers.append(worker)
            if self._nursery:
                self._nursery.start_soon(self._run_worker, worker)

    async def run(self, *workers: PipelineWorker) -> None:
        """Return when every worker has ended. Then raise the first failure, if there was one."""
        await self.add_workers(*workers)
        # Python delivers signals to the main thread only.
        if self._signals and threading.current_thread() is threading.main_thread():
            with trio.open_signal_receiver(*self._signals) as signals:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._obey, signals)
                    await self._run_workers()
                    nursery.cancel_scope.cancel()
        else:
            await self._run_workers()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def stop_when_done(self) -> None:
        await self._tell_workers(EndFrame())

    async def cancel(self) -> None:
        await self._tell_workers(CancelFrame())

    async def _tell_workers(self, frame: Frame) -> None:
        for worker in tuple(self._workers):
            await worker.queue_frame(frame)

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        await self.stop_when_done()
        async for _ in signals:
            await self.cancel()

    async def _run_workers(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                for worker in self._workers:
                    self._nursery.start_soon(self._run_worker, worker)
        finally:
            self._nursery = None

    async def _run_worker(self, worker: PipelineWorker) -> None:
        try:
            await worker.run()
        except Exception as error:
            # Logged now, since the others may run for hours before `run` can raise it.
            if self._failure or len(self._workers) > 1:
                logger.error("%s failed: %s", worker.name, error, exc_info=error)
            self._failure = self._failure or error
        finally:
            self._workers.remove(worker)
