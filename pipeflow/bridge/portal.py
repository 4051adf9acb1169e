"""One lasting trio run, used in the same way from a program on trio or on asyncio."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial
from typing import Any

import trio
from attrs import frozen

from pipeflow.bridge.caller import Caller
from pipeflow.bridge.loops import logger, run_asyncio, run_trio_by

Service = Callable[..., Awaitable[object]]
Queue = tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]


@frozen
class Portal:
    """`enter` runs `function, *args` on trio, and `leave` runs it on the opener's loop.

    `open_queue` gives a `put` for trio that never waits, and a `get` to await on the opener's loop.
    """

    enter: Callable[..., Awaitable[Any]]
    leave: Callable[..., Awaitable[Any]]
    open_queue: Callable[[], Queue]


def open_portal(service: Service) -> AbstractAsyncContextManager[Portal]:
    """Keep `service` running on trio, as by `nursery.start`, for the block.

    From asyncio that takes one thread, which all that enters by the portal shares.
    """
    return _from_trio(service) if trio.lowlevel.in_trio_run() else _from_asyncio(service)


@asynccontextmanager
async def _from_trio(service: Service) -> AsyncIterator[Portal]:
    async def call(function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        return await function(*args)

    def open_queue() -> Queue:
        send, receive = trio.open_memory_channel[Any](math.inf)
        return send.send_nowait, receive.receive

    async with trio.open_nursery() as nursery:
        await nursery.start(service)
        yield Portal(call, call, open_queue)
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _from_asyncio(service: Service) -> AsyncIterator[Portal]:
    async def host() -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(service)
            with closing(Caller(nursery)) as caller:
                loop.call_soon_threadsafe(opened.set_result, caller)
                await trio.sleep_forever()

    def open_queue() -> Queue:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        return lambda item: loop.call_soon_threadsafe(queue.put_nowait, item), queue.get

    def log_failure(_: object) -> None:
        """Now, since the block may go on for days before it is raised."""
        if opened.done() and not hosting.cancelled():
            logger.error("The trio thread has stopped", exc_info=hosting.exception())

    loop = asyncio.get_running_loop()
    opened: asyncio.Future[Any] = loop.create_future()
    hosting = loop.create_task(run_trio_by(None, host))
    hosting.add_done_callback(log_failure)
    try:
        await asyncio.wait([opened, hosting], return_when=asyncio.FIRST_COMPLETED)
        if not hosting.done():
            yield Portal(partial(run_trio_by, opened.result()), run_asyncio, open_queue)
    finally:
        hosting.cancel()
        await asyncio.wait([hosting])
        if not hosting.cancelled():
            hosting.result()
