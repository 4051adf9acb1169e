"""HTTP requests to providers, on connections that all of a process's calls share."""

import math
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar

import httpx
import trio

from pipeflow.services.wire.endpoint import Params, tls
from pipeflow.services.wire.hosted import HostedService
from pipeflow.services.wire.messages import Json, decode, encode

T = TypeVar("T")

# A host that has had no request for this long gets one, so that its connection stays open.
KEEP_ALIVE = 30.0
LONGEST_IDLE = 2 * KEEP_ALIVE
# How long the end of a finished response may take, which lets its connection be used again.
LAST_BYTES = 0.1
LONGEST_REFUSAL = 16_384
LONGEST_BODY = 64 << 20


def _new_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(
        verify=tls(),
        limits=httpx.Limits(keepalive_expiry=LONGEST_IDLE),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # calls share no state
    )


class _Pool:
    """A client for each connection, since one goes through all that it has at every request."""

    def __init__(self) -> None:
        _new_client()  # the first loads certificates and modules
        self.used_at: dict[bytes, float] = {}
        # For each host, with the time at which each was given back. The latest is on the right.
        self._idle = defaultdict[bytes, deque[tuple[httpx.AsyncClient, float]]](deque)

    @asynccontextmanager
    async def client_for(self, url: httpx.URL) -> AsyncIterator[httpx.AsyncClient]:
        idle, now = self._idle[url.netloc], trio.current_time()
        self.used_at[url.netloc] = now
        while idle and idle[0][1] < now - LONGEST_IDLE:
            await idle.popleft()[0].aclose()
        client = idle.pop()[0] if idle else _new_client()
        try:
            yield client
        except (trio.Cancelled, GeneratorExit):  # which have cost it its connection
            await client.aclose()
            raise
        finally:
            if not client.is_closed:
                idle.append((client, trio.current_time()))

    async def close_with_trio(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(1, shield=True), suppress(Exception):
                for idle in self._idle.values():
                    for client, _ in idle:
                        await client.aclose()


_pools = trio.lowlevel.RunVar[_Pool | None]("pipeflow_http_pool", None)


async def _shared_pool() -> _Pool:
    if (pool := _pools.get()) is None:
        made = await trio.to_thread.run_sync(_Pool)
        if (pool := _pools.get()) is None:  # or else another call got there first
            _pools.set(pool := made)
            trio.lowlevel.spawn_system_task(pool.close_with_trio)
    return pool


class HTTPService(HostedService):
    """Connects as the call starts, and again whenever an interruption costs it the connection."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._nap = trio.CancelScope()

    async def setup(self) -> None:
        if not self.endpoint.missing_key:
            self.start_task(self._keep_connected, daemon=True)

    async def _keep_connected(self) -> None:
        pool, url = await _shared_pool(), self.endpoint.base_url
        while True:
            now = trio.current_time()
            due = pool.used_at.get(url.netloc, -math.inf) + KEEP_ALIVE
            if due <= now or self._nap.cancel_called:
                due = now + KEEP_ALIVE
                with suppress(httpx.HTTPError):  # any answer will do; a request reports trouble
                    async with pool.client_for(url) as client:
                        await client.head(url, timeout=self.endpoint.connect_timeout)
            with trio.CancelScope() as self._nap:
                await trio.sleep_until(due)

    @asynccontextmanager
    async def post(
        self, path: str, body: Json | None = None, params: Params | None = None, **form: Any
    ) -> AsyncIterator[httpx.Response]:
        """Send `body` as JSON, or httpx's `data` and `files` as a form. Trouble is explained."""
        endpoint, pool = self.endpoint, await _shared_pool()
        headers = endpoint.headers()
        if body is not None:
            headers["content-type"], form["content"] = "application/json", encode(body)
        url, timeout = (
            endpoint.url(path, params),
            httpx.Timeout(None, connect=endpoint.connect_timeout),
        )
        try:
            async with (
                pool.client_for(url) as client,
                aclosing(
                    await _post(client, url, headers=headers, timeout=timeout, **form)
                ) as response,
            ):
                if not response.is_success:
                    text = b""
                    with suppress(httpx.RequestError):  # the status says enough
                        text = await _read(response, LONGEST_REFUSAL)
                    problem = text.decode(errors="replace")
                    raise endpoint.refusal(response.status_code, problem, response.headers)
                yield response
        except httpx.RequestError as error:
            raise endpoint.lost(error) from None
        except (trio.Cancelled, GeneratorExit):
            self._nap.cancel()
            raise

    async def fetch(self, path: str, body: Json | None = None, **form: Any) -> Json:
        """Like `post`, for an answer that is one JSON object."""
        async with self.post(path, body, **form) as response:
            return decode(await _read(response, LONGEST_BODY))


@asynccontextmanager
async def reading(stream: AsyncIterator[T]) -> AsyncIterator[AsyncIterator[T]]:
    """Wrap one of a response's iterators, so that it may be left before its end.

    Closing httpx's outer generator would strand those inside it. Cancelling a read ends them all.
    """
    patience = 0.0
    try:
        yield stream
        patience = LAST_BYTES
    finally:
        with trio.move_on_after(patience), suppress(httpx.HTTPError):
            async for _ in stream:
                pass


async def _post(client: httpx.AsyncClient, url: httpx.URL, **options: Any) -> httpx.Response:
    request = client.build_request("POST", url, **options)
    try:
        return await client.send(request, stream=True)
    except (httpx.RemoteProtocolError, httpx.ReadError):
        # Most likely the server closed a pooled connection just as it was taken.
        return await client.send(request, stream=True)


async def _read(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    async with reading(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)
