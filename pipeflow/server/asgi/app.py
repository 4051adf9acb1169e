"""What an ASGI server and a site call. It runs on the server's event loop."""

import logging
import re
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

from pipeflow.bridge.portal import Portal, open_portal
from pipeflow.server.app import CallApp, as_app, gets_signals
from pipeflow.server.asgi.client import Client, Event, Receive, Send
from pipeflow.server.asgi.service import Service
from pipeflow.server.calls import Agent

# uvicorn logs requests by the first and sockets by the second, each with its query.
ACCESS_LOGS = "uvicorn.access", "uvicorn.error"
_SECRETS = re.compile(r"([?&](?:token|pipeflow_data)=)[^&\s]+")


class ASGIApp:
    """Answers calls with `agent` while its `lifespan` is open. Other keywords go to `CallApp`."""

    def __init__(
        self, agent: Agent | CallApp, *, handle_sigterm: bool = True, **options: Any
    ) -> None:
        self.app = as_app(agent, options, "ASGIApp")
        self._handle_sigterm = handle_sigterm
        self._running: tuple[Portal, Service] | None = None

    @asynccontextmanager
    async def lifespan(self, site: object = None) -> AsyncIterator[None]:
        """Pass this as the site's `lifespan`, or enter it in your own. Leaving it drains."""
        if self._running:
            raise RuntimeError("this ASGIApp's lifespan is already open")
        for name in ACCESS_LOGS:
            logging.getLogger(name).addFilter(_hide_secrets)
        service = Service(self.app)
        sigterm = _deferring_sigterm(service.drain_and_terminate)
        async with open_portal(service.run) as portal:
            self._running = portal, service
            try:
                with sigterm if self._handle_sigterm and gets_signals() else nullcontext():
                    yield
                await self.drain()
            finally:
                self._running = None

    async def drain(self) -> None:
        """Take no more calls, and wait for those under way, up to `Limits.drain_seconds`."""
        portal, service = self._require_running()
        await portal.enter(service.drain)

    async def run(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """From one of the site's own routes, await trio code in the run that has the calls."""
        return await self._require_running()[0].enter(function, *args)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._follow_lifespan(receive, send)
        portal, service = self._require_running()
        handle = service.take_call if scope["type"] == "websocket" else service.respond
        await portal.enter(handle, Client(scope, receive, send, portal))

    def _require_running(self) -> tuple[Portal, Service]:
        if self._running is None:
            raise RuntimeError(
                "this ASGIApp is not running. A mounted app gets no lifespan events, so give the "
                "site `lifespan=calls.lifespan`, or use `async with calls.lifespan():` in its own"
            )
        return self._running

    async def _follow_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        phase = "startup"
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                phase = "shutdown"
                await receive()
        except Exception:
            # A server takes a bare exception to mean that the app has no use for lifespan events.
            await send({"type": f"lifespan.{phase}.failed", "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def _hide_secrets(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            _SECRETS.sub(r"\1[hidden]", each) if isinstance(each, str) else each
            for each in record.args
        )
    return True


@contextmanager
def _deferring_sigterm(instead: Callable[[], None]) -> Iterator[None]:
    """Take the first SIGTERM from the server, which would close every WebSocket at once."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGTERM, previous)
        instead()

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, previous)
