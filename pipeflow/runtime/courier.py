"""Runs jobs one at a time beside a pipeline, so that slow ones never hold up the call."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from pipeflow.runtime.errors import PipelineError, logger
from pipeflow.runtime.inbox import LIMIT
from pipeflow.runtime.work import AsyncCallback, Work, current_work

if TYPE_CHECKING:
    from pipeflow.runtime.run import Run


class Courier:
    """No interruption or cancellation stops it. Once the pipeline has finished, the jobs that are
    left have `cleanup_timeout` between them.
    """

    def __init__(self, run: "Run", name: str) -> None:
        self._run, self._name = run, name
        # Called last, even if the jobs ran out of time.
        self.at_exit: list[Callable[[], None]] = []
        self._sender, self._jobs = trio.open_memory_channel[AsyncCallback](LIMIT)
        self._scope = trio.CancelScope(shield=True)
        run.nursery.start_soon(self._serve, name=name)
        run.nursery.start_soon(self._close_after_pipeline, name=name)

    def post(self, job: AsyncCallback) -> None:
        try:
            self._sender.send_nowait(job)
        except trio.WouldBlock:
            self._run.fail(PipelineError(f"{self._name} fell {LIMIT:,} frames behind", self._name))

    async def catch_up(self) -> None:
        """Wait for the jobs posted so far."""
        reached = trio.Event()

        async def mark() -> None:
            reached.set()

        self.post(mark)
        await reached.wait()

    async def _serve(self) -> None:
        current_work.set(Work(self._run))
        with self._scope:
            async for job in self._jobs:
                await job()
                # One turn of the scheduler can bring many, so taking one a turn would fall behind.
                for _ in range(self._jobs.statistics().current_buffer_used):
                    await self._jobs.receive_nowait()()
        if self._scope.cancelled_caught:
            logger.error("%s was stopped before it had seen every frame", self._name)
        for callback in self.at_exit:
            callback()

    async def _close_after_pipeline(self) -> None:
        with trio.CancelScope(shield=True):
            await self._run.finished.wait()
        self._sender.close()
        self._scope.relative_deadline = self._run.cleanup_timeout
