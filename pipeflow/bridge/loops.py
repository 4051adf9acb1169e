"""From trio to asyncio, and from asyncio to trio."""

import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from pipeflow.bridge.caller import Caller, current_caller, this_run, waiting_outside
from pipeflow.bridge.jobs import AsyncioJob, TrioJob

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

logger = logging.getLogger("pipeflow")
_starting = threading.Lock()


async def run_asyncio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From trio, await `function(*args)` on asyncio. Cancelling waits for its cleanup.

    The loop is one that the whole process shares or, under `run_trio`, that of its caller.
    """
    loop = this_run().loop
    if loop is None:
        with _starting:
            loop = _shared_loop()
    job = AsyncioJob(partial(function, *args), loop)
    await trio.lowlevel.checkpoint_if_cancelled()
    async with waiting_outside() as caller:
        finished = trio.Event()
        job.outcome.add_done_callback(lambda _: caller.soon(finished.set))
        loop.call_soon_threadsafe(job.start)
        try:
            await finished.wait()
        except BaseException:
            loop.call_soon_threadsafe(job.cancel)
            with trio.CancelScope(shield=True):
                await finished.wait()
            if not isinstance(error := job.outcome.exception(), CancelledError | None):
                logger.error("A cancelled asyncio call went wrong", exc_info=error)
            raise
    return job.outcome.result()


async def run_trio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From asyncio, await `function(*args)` on trio. Cancelling waits for its cleanup.

    It gets a trio run in a new thread or, under `run_asyncio`, goes back to that call's run.
    """
    return await run_trio_by(current_caller.get(), function, *args)


async def run_trio_by(
    caller: Caller | None, function: Callable[..., Awaitable[T]], *args: Any
) -> T:
    """With no `caller` to submit it to, it gets a trio run of its own."""
    import asyncio

    job = TrioJob(partial(function, *args))
    finished = asyncio.wrap_future(job.outcome)
    if caller:
        caller.submit(job)
    else:
        start = partial(job.context.run, trio.run, _host, job, asyncio.get_running_loop())
        threading.Thread(target=start, name="pipeflow-trio", daemon=True).start()
    try:
        await asyncio.wait([finished])
    except asyncio.CancelledError:
        job.cancel()
        while not finished.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([finished])
        if not isinstance(finished.exception(), Exception):
            raise
    return finished.result()


@cache
def _shared_loop() -> "asyncio.AbstractEventLoop":
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(
        target=_keep_running, args=[loop], name="pipeflow-asyncio", daemon=True
    ).start()
    return loop


def _keep_running(loop: "asyncio.AbstractEventLoop") -> None:
    """`SystemExit` in any task stops a loop, as does `loop.stop()`, but every call needs this."""
    while not loop.is_closed():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            logger.error("An asyncio task raised %s", type(error).__name__, exc_info=error)


async def _host(job: TrioJob[Any], loop: "asyncio.AbstractEventLoop") -> None:
    this_run().loop = loop
    await job.run()
