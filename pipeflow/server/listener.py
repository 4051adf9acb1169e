"""`serve`: listens on a port until it is told to stop, and then drains."""

import gc
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import trio

from pipeflow.runtime.errors import logger
from pipeflow.server.app import CallApp, as_app, gets_signals
from pipeflow.server.calls import Agent
from pipeflow.server.connections import Connections
from pipeflow.server.sockets import Poller

BACKLOG = 1024
GC_THRESHOLDS = (10_000, 4, 4)


class Server:
    """What `nursery.start(serve, agent)` returns."""

    def __init__(self, app: CallApp, host: str, port: int) -> None:
        self.app, self.port = app, port
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._stopping = trio.Event()

    def link(self, identity: str | None = None, **options: Any) -> str:
        """The front page, with a token. Browsers keep what follows `#` out of requests and logs."""
        return f"{self.app.public_url or self.url}/#token={self.app.token(identity, **options)}"

    def stop(self) -> None:
        """Take no more calls. `serve` returns once those under way have ended."""
        self.app.calls.is_draining = True
        self._stopping.set()

    async def _stop_on_sigterm(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                logger.info("Stopping once %d calls have ended", len(self.app.calls.active))
                self.stop()


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A collection stops every call. By default, the calls' mere ebb and flow starts one."""
    before = gc.get_threshold()
    gc.freeze()  # so that none has to walk all that was imported
    if 0 < before[0] < GC_THRESHOLDS[0]:
        gc.set_threshold(*GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.unfreeze()
        if before != GC_THRESHOLDS:  # or a server that stops last would leave ours in place
            gc.set_threshold(*before)


async def serve(
    agent: Agent | CallApp,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    sock: socket.socket | None = None,
    listener: trio.abc.Listener[trio.SocketStream] | None = None,
    handle_sigterm: bool = True,
    task_status: trio.TaskStatus[Server] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Answer calls with `agent` until stopped. Other keywords go to `CallApp`.

    `sock` is a listening socket to use in place of `host` and `port`. A `listener` yields
    connections that another process has accepted at `host` and `port`.
    """
    app = as_app(agent, options, "serve")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        if listener is None:
            sock = sock or socket.create_server((host, port), family=family, backlog=BACKLOG)
            host, port, *_ = stack.enter_context(sock).getsockname()
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        server, poller = Server(app, host, port), Poller()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.run)
            await nursery.start(app.run)
            if handle_sigterm and gets_signals():
                await nursery.start(server._stop_on_sigterm)
            await nursery.start(trio.serve_listeners, Connections(app, poller).handle, [listener])
            logger.info("Listening at %s", server.url)
            with _rare_collections():
                task_status.started(server)
                await server._stopping.wait()
                await app.calls.drain()
            await poller.wait_until_empty()
            nursery.cancel_scope.cancel()
