"""A server of our own to call, and a line that needs no socket, for the virtual clock."""

from contextlib import asynccontextmanager
from functools import partial

import trio

from pipeflow.server import serve
from pipeflow.transports.line import Line


@asynccontextmanager
async def serving(agent, **options):
    """Yields the `Server`, on a free loopback port. A test's own failure is not wrapped."""
    failure = None
    async with trio.open_nursery() as nursery:
        start = partial(serve, agent, port=0, handle_sigterm=False, **options)
        try:
            yield await nursery.start(start)
        except Exception as error:
            failure = error
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


async def until(is_so, seconds=20):
    with trio.fail_after(seconds):
        while not is_so():
            await trio.sleep(0.01)


class FakeLine(Line):
    """`sent` has (time, message) pairs. `on_send` plays the far end."""

    def __init__(self, on_send=None):
        super().__init__()
        self.sent, self.on_send, self.closed_at, self.reason = [], on_send, None, None

    def send(self, message):
        if not self.closed.is_set():
            self.sent.append((trio.current_time(), message))
            if self.on_send:
                self.on_send(message)

    def disconnect(self, code, reason):
        self.closed_at, self.reason = trio.current_time(), reason
