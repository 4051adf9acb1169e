"""Stops a command when it is signalled."""

import signal
from collections.abc import Awaitable, Callable

import trio


async def until_signalled(command: Callable[[], Awaitable[int]], *signals: signal.Signals) -> int:
    """The first of `signals` cancels `command`. A second ends the process at once."""
    status, failure = 0, None

    async def watch(task_status: trio.TaskStatus[None]) -> None:
        nonlocal status
        with trio.open_signal_receiver(*signals) as received:
            task_status.started()
            status = 128 + await anext(received)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        await nursery.start(watch)
        try:
            status = await command()
        except Exception as error:
            failure = error  # raised below, so that it is not wrapped in an exception group
        nursery.cancel_scope.cancel()
    if failure:
        raise failure
    return status
