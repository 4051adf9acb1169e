"""An agent's routes and the checks in front of them, apart from any listener."""

import signal
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import FrameType
from typing import Any

import trio

from pipeflow.audio.filters import Filters, filters_for_one_call
from pipeflow.audio.vad import VAD
from pipeflow.bridge.jobs import soon
from pipeflow.runtime.errors import logger, not_a
from pipeflow.server.access import Access
from pipeflow.server.calls import Agent, Answer, Calls
from pipeflow.server.http import RefusalError, Request, Response
from pipeflow.server.limits import Limits
from pipeflow.server.load import share_more_threads
from pipeflow.server.routes import browser, operations, phone, webrtc
from pipeflow.transports.base import Transport
from pipeflow.transports.input import default_vad
from pipeflow.transports.twilio import TwilioAccount


class CallApp:
    """`public_url` is this app's address from outside. `origins` lists other sites that may call.

    `unauthenticated=True` lets anyone who can connect start a call, with no token or signature.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        secret: str | None = None,
        public_url: str | None = None,
        origins: Iterable[str] = (),
        unauthenticated: bool = False,
        limits: Limits | None = None,
        vad: Callable[[], VAD | None] = default_vad,
        filters: Filters = (),
        apology: str = "Sorry, something went wrong on our side. Please call again later.",
        fallback_number: str | None = None,
        twilio: TwilioAccount | None = None,
        ice_servers: webrtc.IceServers = (),
    ) -> None:
        if not callable(agent):
            raise TypeError(not_a("an async function of a transport", agent))
        self.access = Access(secret, origins, public_url, is_open=unauthenticated)
        self.public_url = public_url.rstrip("/") if public_url else None
        self.limits, self.vad, self.apology = limits or Limits(), vad, apology
        self._filters = list(filters) if isinstance(filters, Iterable) else filters
        filters_for_one_call(self._filters)  # so that a mistake shows now, and not in each call
        self.calls = Calls(agent, self.limits)
        self.calls.on_start.append(self._add_filters)
        self.routes: dict[tuple[str, str], Callable[[Request], Awaitable[Response]]] = {}
        # For each WebSocket path, what checks the request and says how to answer the call.
        self.sockets: dict[str, Callable[[Request], Answer]] = {}
        self.background: list[Callable[[], Awaitable[None]]] = [self.calls.load.measure]
        # Each is told the status of every request that is refused.
        self.on_refusal: list[Callable[[int], object]] = []
        browser.add_routes(self)
        webrtc.add_routes(self, ice_servers)
        phone.add_routes(self, twilio, fallback_number)
        operations.add_routes(self)

    def _add_filters(self, transport: Transport) -> None:
        transport.input().audio_path.filters += filters_for_one_call(self._filters)

    def token(self, identity: str | None = None, **options: Any) -> str:
        """`make_token`, with this app's secret."""
        return self.access.token(identity, **options)

    def url_for(self, request: Request) -> str:
        """This app's address from outside. Without `public_url`, it is only the sender's word."""
        if self.public_url:
            return self.public_url
        is_secure = request.is_secure or request.forwarded("proto").lower() in ("https", "wss")
        host = request.forwarded("host") or request.headers.get("host", "")
        return f"{'https' if is_secure else 'http'}://{host}{request.root}"

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Must be running while the app takes calls. A listener sees to that."""
        share_more_threads()
        if vad := self.vad():
            await trio.to_thread.run_sync(vad.load)
        async with trio.open_nursery() as nursery:
            await nursery.start(_stop_on_ctrl_c)
            for job in self.background:
                nursery.start_soon(job)
            task_status.started()

    async def respond(self, request: Request) -> Response:
        try:
            method = "GET" if request.method == "HEAD" else request.method
            if not (route := self.routes.get((method, request.path))):
                raise RefusalError(404, "there is nothing here")
            if method != "GET":
                self.access.check_origin(request)
            return await route(request)
        except Exception as error:
            return self._refusal(error)

    def admit(self, request: Request) -> Answer | Response:
        """For a WebSocket. Pass an `Answer` to `calls.host` without waiting in between."""
        try:
            if not (route := self.sockets.get(request.path)):
                raise RefusalError(404, "no calls are taken here")
            self.access.check_origin(request)
            answer = route(request)
            self.calls.check_room()
        except Exception as error:
            return self._refusal(error)
        return answer

    def _refusal(self, error: Exception) -> Response:
        if not isinstance(error, RefusalError):
            logger.error("A route raised %s", type(error).__name__, exc_info=error)
            error = RefusalError(500, "the server went wrong")
        elif error.response.status != 404:
            logger.warning("Refused a request: %s", error)
        for listener in self.on_refusal:
            listener(error.response.status)
        return error.response


def as_app(agent: Agent | CallApp, options: Mapping[str, Any], taken_by: str) -> CallApp:
    if not isinstance(agent, CallApp):
        return CallApp(agent, **options)
    if options:
        raise TypeError(f"give {next(iter(options))} to CallApp, not to {taken_by}")
    return agent


async def _stop_on_ctrl_c(task_status: trio.TaskStatus[None]) -> None:
    """Its `KeyboardInterrupt` lands in any task, and in a call's it would end only that call."""
    previous, pressed = signal.getsignal(signal.SIGINT), trio.Event()
    token = trio.lowlevel.current_trio_token()
    if not (gets_signals() and callable(previous)):
        return task_status.started()

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            soon(token, pressed.set)
            raise

    signal.signal(signal.SIGINT, handle)
    try:
        task_status.started()
        await pressed.wait()
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, previous)
    raise KeyboardInterrupt


def gets_signals() -> bool:
    """Python delivers them to the main thread only."""
    return threading.current_thread() is threading.main_thread()
