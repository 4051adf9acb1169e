"""A `CallApp` as an ASGI app, for a server on trio or on asyncio.

Everything here runs on trio, apart from the `ASGIApp` methods that a server or user calls, and
what is passed to `Portal.leave`. Under asyncio, those run in another thread than the calls do.
"""

import math
import os
import signal
import threading
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, MutableMapping
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import trio
from attrs import frozen

from pipeflow.bridge import Portal, open_portal
from pipeflow.runtime.errors import logger
from pipeflow.server.app import CallApp
from pipeflow.server.calls import Agent
from pipeflow.server.http import LONGEST_BODY, RefusalError, Request, Response
from pipeflow.server.sockets import BEAT, LINGER, MOST_UNSENT
from pipeflow.transports.line import Line, Message
from pipeflow.transports.remote import RemoteTransport

__all__ = ["ASGIApp"]

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

# ASGI has no pings, so a caller that sends nothing for this many seconds is taken to be gone.
# A carrier sends audio all the time, while a hidden page's heartbeat may be slowed.
PHONE_SILENCE, BROWSER_SILENCE = 30.0, 600.0
# Seconds that the server may take over one message before its caller counts as not reading.
SLOWEST_SEND = 30.0

_END_REASONS = {
    1002: "bad_message",
    1006: "lost",
    1007: "bad_message",
    1009: "message_too_big",
    1012: "shutdown",
}


class ASGIApp:
    """Answers calls with `agent` while its `lifespan` is open. Other keywords go to `CallApp`."""

    def __init__(
        self, agent: Agent | CallApp, *, handle_sigterm: bool = True, **options: Any
    ) -> None:
        if isinstance(agent, CallApp) and options:
            raise TypeError(f"give {next(iter(options))} to CallApp, not to ASGIApp")
        self.app = agent if isinstance(agent, CallApp) else CallApp(agent, **options)
        self._handle_sigterm = handle_sigterm
        self._running: tuple[Portal, _Service] | None = None

    @asynccontextmanager
    async def lifespan(self, site: object = None) -> AsyncIterator[None]:
        """Pass this as the site's `lifespan`, or enter it in your own. Leaving it drains."""
        if self._running:
            raise RuntimeError("this ASGIApp's lifespan is already open")
        service = _Service(self.app)
        # Python delivers signals to the main thread only.
        takes_sigterm = (
            self._handle_sigterm and threading.current_thread() is threading.main_thread()
        )
        async with open_portal(service.run) as portal:
            self._running = portal, service
            try:
                with (
                    _deferring_sigterm(service.drain_and_terminate)
                    if takes_sigterm
                    else nullcontext()
                ):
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
        await portal.enter(handle, _Client(scope, receive, send, portal))

    def _require_running(self) -> "tuple[Portal, _Service]":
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


@frozen
class _Client:
    """One connection, as the ASGI server gave it."""

    scope: Event
    receive: Receive
    send: Send
    portal: Portal

    def request(self, body: bytes = b"") -> Request:
        scope = self.scope
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        return Request(
            scope.get("method", "GET"),
            path.removeprefix(root) if path.startswith(f"{root}/") else path,
            scope["query_string"].decode("latin-1"),
            {name.decode().lower(): value.decode("latin-1") for name, value in scope["headers"]},
            body,
            root,
            scope.get("scheme") in ("https", "wss"),
        )

    async def read_body(self) -> bytes | None:
        """None if the client has gone."""
        body = bytearray()
        while (event := await self.receive())["type"] == "http.request":
            body += event.get("body", b"")
            if len(body) > LONGEST_BODY:
                raise RefusalError(413, f"a request may have {LONGEST_BODY:,} bytes")
            if not event.get("more_body"):
                return bytes(body)
        return None

    async def send_response(self, response: Response) -> None:
        is_socket = self.scope["type"] == "websocket"
        kind = "websocket.http.response" if is_socket else "http.response"
        headers = response.all_headers()
        with suppress(OSError):  # ASGI's word for a client that has gone
            if is_socket and kind not in (self.scope.get("extensions") or ()):
                return await self.send({"type": "websocket.close"})  # always a 403
            await self.send(
                {"type": f"{kind}.start", "status": response.status, "headers": headers}
            )
            await self.send({"type": f"{kind}.body", "body": response.content})


class _Service:
    """One lifespan of an app. One task takes all callers' messages, on a beat, to save wake-ups."""

    def __init__(self, app: CallApp) -> None:
        self._app = app
        self._lines: dict[_ASGILine, None] = {}
        self._has_lines = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._app.calls.is_draining = False
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self._app.run)
            task_status.started()
            while True:
                if not self._lines:
                    self._has_lines = trio.Event()
                    await self._has_lines.wait()
                now = trio.current_time()
                for line in self._lines:
                    line.deliver(now)
                await trio.sleep_until(now + BEAT)

    async def drain(self) -> None:
        await self._app.calls.drain()
        with trio.move_on_after(LINGER):
            for line in list(self._lines):
                await line.released.wait()

    def drain_and_terminate(self) -> None:
        """Safe in a signal handler."""

        async def finish() -> None:
            logger.info("Stopping once %d calls have ended", len(self._app.calls.active))
            await self.drain()
            os.kill(os.getpid(), signal.SIGTERM)

        self._token.run_sync_soon(self._nursery.start_soon, finish)

    async def respond(self, client: _Client) -> None:
        patience = self._app.limits.handshake_seconds
        try:
            with trio.move_on_after(patience) as limit:
                if (body := await client.portal.leave(client.read_body)) is None:
                    return
            if limit.cancelled_caught:
                raise RefusalError(408, "the request took too long")
            response = await self._app.respond(client.request(body))
        except RefusalError as error:
            response = error.response
        try:
            with trio.move_on_after(patience):
                await client.portal.leave(client.send_response, response)
        finally:
            if response.then:
                await response.then()

    async def take_call(self, client: _Client) -> None:
        if (await client.portal.leave(client.receive))["type"] != "websocket.connect":
            return
        if isinstance(answer := self._app.admit(client.request()), Response):
            await client.portal.leave(client.send_response, answer)
            return
        line = _ASGILine(client, self._app.limits.message_bytes)

        def answer_and_listen(_: Line, id: str) -> RemoteTransport:
            transport = answer(line, id)
            is_phone = transport.call.kind == "phone"
            line.longest_silence = PHONE_SILENCE if is_phone else BROWSER_SILENCE
            return transport

        self._lines[line] = None
        self._has_lines.set()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(line.carry)
                await self._app.calls.host(line, answer_and_listen)
        finally:
            del self._lines[line]
            line.released.set()


class _ASGILine(Line):
    def __init__(self, client: _Client, message_bytes: int) -> None:
        super().__init__()
        self.longest_silence = math.inf
        self.released = trio.Event()
        self._client, self._message_bytes = client, message_bytes
        self._heard_at = self._kept_up_at = trio.current_time()
        # Shared with the server's thread, which alone appends, and alone sets the three below.
        self._inbox: deque[Message] = deque()
        self._received = self._sent = 0
        self._ended: str | None = None
        self._delivered = self._posted = self._last_seen_sent = 0
        self._put, self._get = client.portal.open_queue()
        self._carrying = trio.CancelScope()

    def send(self, message: Message) -> None:
        if self.closed.is_set():
            return
        if self._posted - self._sent + len(message) > MOST_UNSENT:
            return self.close("not_reading")
        if isinstance(message, str) and not message.isascii():
            message = message.encode(errors="replace").decode()  # a lone surrogate can't be sent
        kind = "text" if isinstance(message, str) else "bytes"
        self._post({"type": "websocket.send", kind: message}, len(message))

    def disconnect(self, code: int, reason: str) -> None:
        reason = reason.encode()[:120].decode(errors="ignore")
        self._post({"type": "websocket.close", "code": code, "reason": reason}, 0)
        self._carrying.relative_deadline = LINGER

    def deliver(self, now: float) -> None:
        ended = self._ended  # read first, so that no message is left behind it
        for _ in range(len(self._inbox)):
            message = self._inbox.popleft()
            self._delivered += len(message) + 1
            self._heard_at = now
            self.on_message(message)
        if (sent := self._sent) == self._posted or sent != self._last_seen_sent:
            self._last_seen_sent, self._kept_up_at = sent, now
        if ended:
            self.close(ended)
        elif now > self._heard_at + self.longest_silence:
            self.close("lost")
        elif now > self._kept_up_at + SLOWEST_SEND:
            self.close("not_reading")

    async def carry(self) -> None:
        """Accept the socket, and move its messages until it has closed."""
        leave = self._client.portal.leave
        with self._carrying:
            await leave(self._transmit, {"type": "websocket.accept"})
            async with trio.open_nursery() as nursery:
                nursery.start_soon(leave, self._write)
                await leave(self._read)
                nursery.cancel_scope.cancel()

    def _post(self, event: Event, size: int) -> None:
        self._posted += size + 1
        self._put((event, self._posted))

    async def _write(self) -> None:
        while True:
            event, posted = await self._get()
            await self._transmit(event)
            self._sent = posted

    async def _transmit(self, event: Event) -> None:
        # The socket has closed, and `_read` learns why. uvicorn raises either, by who closed it.
        with suppress(OSError, RuntimeError):
            await self._client.send(event)

    async def _read(self) -> None:
        """Goes on after the call is over, since hypercorn hangs on an app that stops reading."""
        while (event := await self._client.receive())["type"] == "websocket.receive":
            if self._ended:
                continue
            text = event.get("text")
            message = event["bytes"] if text is None else text
            is_bytewise = text is None or text.isascii()
            if len(message if is_bytewise else message.encode()) > self._message_bytes:
                self._ended = "message_too_big"
            elif self._received - self._delivered > MOST_UNSENT:
                self._ended = "too_fast"
            else:
                self._received += len(message) + 1
                self._inbox.append(message)
        self._ended = self._ended or _end_reason(event)


def _end_reason(disconnect: Event) -> str:
    code = disconnect.get("code", 1005)
    if code == 1005 and "reason" not in disconnect:  # uvicorn, when no close frame came
        return "lost"
    return _END_REASONS.get(code, "hang_up")
