"""One function's run in another thread's event loop.

A job's `outcome` is a `concurrent.futures.Future`, which any thread may read. It is always set,
to `CancelledError` if the job was cancelled, so that whoever waits for it can count on waking.
"""

from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextvars import copy_context
from typing import TYPE_CHECKING, Generic, TypeVar

import trio

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Seconds that a cancelled coroutine has for its cleanup before it is left behind.
CLEANUP_TIME = 4.0


class AsyncioJob(Generic[T]):
    """Its methods run on the loop."""

    def __init__(
        self, function: Callable[[], Awaitable[T]], loop: "asyncio.AbstractEventLoop"
    ) -> None:
        self.outcome: Future[T] = Future()
        self._function, self._loop = function, loop

    def start(self) -> None:
        self._task = self._loop.create_task(self._run())
        self._task.add_done_callback(lambda _: self._fail(CancelledError()))

    async def _run(self) -> None:
        import asyncio

        try:
            result = await self._function()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # even SystemExit, which would stop the loop for everyone
            self._fail(error)
        else:
            if not self.outcome.done():
                self.outcome.set_result(result)

    def cancel(self) -> None:
        self._task.cancel()
        stuck = TimeoutError(f"it was still running {CLEANUP_TIME:g} s after being cancelled")
        timer = self._loop.call_later(CLEANUP_TIME, self._fail, stuck)
        self.outcome.add_done_callback(lambda _: timer.cancel())

    def _fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class TrioJob(Generic[T]):
    """Made, and perhaps cancelled, in another thread than the one that runs it."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.outcome: Future[T] = Future()
        self.context = copy_context()
        self._function = function
        self._cancelled: Future[None] = Future()

    def cancel(self) -> None:
        self._cancelled.cancel()

    async def run(self) -> None:
        # Shielded, so that the asyncio code that waits for it is cancelled once and not twice.
        scope, token = trio.CancelScope(shield=True), trio.lowlevel.current_trio_token()
        self._cancelled.add_done_callback(lambda _: soon(token, scope.cancel))
        try:
            with scope:
                return self.outcome.set_result(await self._function())
            raise CancelledError
        except BaseException as error:
            self.outcome.set_exception(error)


def soon(token: trio.lowlevel.TrioToken, function: Callable[[], object]) -> bool:
    """From any thread, have `function` called in a trio run. False if that run is over."""
    try:
        token.run_sync_soon(function)
    except trio.RunFinishedError:
        return False
    return True
