"""From trio to a blocking function, and from that function back to trio."""

from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

import trio

from pipeflow.bridge.caller import current_caller, this_run, waiting_outside
from pipeflow.bridge.jobs import TrioJob

T = TypeVar("T")


async def run_blocking(function: Callable[[], T], threads: trio.CapacityLimiter | None = None) -> T:
    """Call `function` in a thread, which a cancellation abandons. It may use `call_trio`."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:
            import asyncio

            if not isinstance(error, asyncio.CancelledError):
                raise
            outcome.set_exception(CancelledError())  # of the function's own loop, not of the call

    async with waiting_outside():
        limiter = threads or this_run().threads
        await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    return outcome.result()


def call_trio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From the thread of `run_blocking`, run `function(*args)` on trio and wait for it."""
    if trio.lowlevel.in_trio_run() or (caller := current_caller.get()) is None:
        raise RuntimeError("only a blocking tool's own thread may block; in async code, use await")
    job = TrioJob(partial(function, *args))
    caller.submit(job)
    return job.outcome.result()
