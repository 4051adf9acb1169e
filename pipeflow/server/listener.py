"""Accepts connections: one HTTP request on each, or a WebSocket that becomes a call."""

import gc
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import h11
import trio
from websockets.http11 import Request as Handshake
from websockets.server import ServerProtocol

from pipeflow.runtime.errors import logger
from pipeflow.server.app import CallApp
from pipeflow.server.calls import Agent
from pipeflow.server.http import LONGEST_BODY, RefusalError, Request, Response
from pipeflow.server.sockets import Poller, SocketLine

# Connections that have yet to finish their request. Past this, the oldest is dropped.
MOST_PENDING = 1000
BACKLOG = 1024
GC_THRESHOLDS = (10_000, 4, 4)

# At DEBUG, websockets logs every header and message. This logger is outside the hierarchy.
_silent = logging.Logger("pipeflow.websockets", logging.CRITICAL)


class Server:
    """What `nursery.start(serve, agent)` returns."""

    def __init__(self, app: CallApp, address: tuple[Any, ...]) -> None:
        host, self.port = address[:2]
        self.app = app
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._stopping = trio.Event()
        self._poller = Poller()
        self._pending: dict[trio.CancelScope, None] = {}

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

    async def _handle(self, stream: trio.SocketStream) -> None:
        try:
            await self._answer(stream)
        except Exception:  # it would otherwise stop the listener, and every call
            logger.exception("A request could not be answered")

    async def _answer(self, stream: trio.SocketStream) -> None:
        http = h11.Connection(h11.SERVER)
        try:
            request, raw = await self._read_request(http, stream)
            is_upgrade = request.headers.get("upgrade", "").lower() == "websocket"
            if not is_upgrade:
                response = await self.app.respond(request)
            elif refusal := await self._take_call(request, raw, stream):
                response = refusal
            else:
                return
        except RefusalError as error:
            response = error.response
        except (trio.BrokenResourceError, OSError):
            return
        headers = [*response.all_headers(), (b"connection", b"close")]
        phrase = HTTPStatus(response.status).phrase
        with (
            suppress(trio.BrokenResourceError, h11.LocalProtocolError),
            trio.move_on_after(self.app.limits.handshake_seconds),
        ):
            head = h11.Response(status_code=response.status, headers=headers, reason=phrase)
            await stream.send_all(http.send(head))
            await stream.send_all(http.send(h11.Data(response.content)))  # h11 refuses for HEAD
        await stream.aclose()
        if response.then:
            await response.then()

    async def _read_request(
        self, http: h11.Connection, stream: trio.SocketStream
    ) -> tuple[Request, bytes]:
        raw, body, head, promised = bytearray(), bytearray(), None, 0
        if len(self._pending) >= MOST_PENDING:
            next(iter(self._pending)).cancel()
        with trio.move_on_after(self.app.limits.handshake_seconds) as limit:
            self._pending[limit] = None
            try:
                while not isinstance(event := http.next_event(), h11.EndOfMessage):
                    if isinstance(event, h11.Request):
                        head = event
                        promised = int(dict(head.headers).get(b"content-length", 0))
                    elif isinstance(event, h11.Data):
                        body += event.data
                    elif event is not h11.NEED_DATA:
                        raise trio.BrokenResourceError
                    elif max(len(raw), promised) > LONGEST_BODY:
                        raise RefusalError(413, f"a request may have {LONGEST_BODY:,} bytes")
                    else:
                        http.receive_data(data := await stream.receive_some())
                        raw += data
            except h11.RemoteProtocolError as error:
                raise RefusalError(error.error_status_hint, "this is not valid HTTP") from None
            finally:
                del self._pending[limit]
            assert head is not None
            path, _, query = head.target.decode("latin-1").partition("?")
            headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
            return Request(head.method.decode(), path, query, headers, bytes(body)), bytes(raw)
        raise RefusalError(408, "the request took too long")

    async def _take_call(
        self, request: Request, raw: bytes, stream: trio.SocketStream
    ) -> Response | None:
        protocol = ServerProtocol(max_size=self.app.limits.message_bytes, logger=_silent)
        protocol.receive_data(raw)
        events = protocol.events_received()
        is_one = len(events) == 1 and isinstance(events[0], Handshake)
        accepted = protocol.accept(events[0]) if is_one else None  # type: ignore[arg-type]
        if accepted is None or accepted.status_code != 101:
            raise RefusalError(400, "this is not a valid WebSocket handshake")
        if isinstance(answer := self.app.admit(request), Response):
            return answer
        protocol.send_response(accepted)
        sock = socket.socket(fileno=stream.socket.detach())
        sock.setblocking(False)
        line = SocketLine(sock, protocol, self._poller)
        await self.app.calls.host(line, answer)
        return None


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
    if isinstance(agent, CallApp) and options:
        raise TypeError(f"give {next(iter(options))} to CallApp, not to serve")
    app = agent if isinstance(agent, CallApp) else CallApp(agent, **options)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        if listener is None:
            sock = sock or socket.create_server((host, port), family=family, backlog=BACKLOG)
            host, port, *_ = stack.enter_context(sock).getsockname()
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        server = Server(app, (host, port))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server._poller.run)
            await nursery.start(app.run)
            # Python delivers signals to the main thread only.
            if handle_sigterm and threading.current_thread() is threading.main_thread():
                await nursery.start(server._stop_on_sigterm)
            await nursery.start(trio.serve_listeners, server._handle, [listener])
            logger.info("Listening at %s", server.url)
            with _rare_collections():
                task_status.started(server)
                await server._stopping.wait()
                await app.calls.drain()
            await server._poller.wait_until_empty()
            nursery.cancel_scope.cancel()
