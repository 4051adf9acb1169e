"""HTTP requests to providers, on connections that are open before they are needed."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import httpx
import trio

from pipeflow.services.wire.endpoint import Params
from pipeflow.services.wire.hosted import HostedService
from pipeflow.services.wire.messages import Json, decode, encode
from pipeflow.services.wire.pool import LONGEST_IDLE, shared_pool

T = TypeVar("T")

# A host that has had no request for this long gets one, so that its connection stays open.
KEEP_ALIVE = LONGEST_IDLE / 2
# How long the end of a finished response may take, which lets its connection be used again.
LAST_BYTES = 0.1
LONGEST_REFUSAL = 16_384
LONGEST_BODY = 64 << 20


class HTTPService(HostedService):
    """Connects as the call starts, and again whenever an interruption costs it the connection."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._nap = trio.CancelScope()  # cancelled to have `_keep_connected` connect at once

    async def setup(self) -> None:
        if not self.endpoint.missing_key:
            self.start_task(self._keep_connected, daemon=True)

    async def _keep_connected(self) -> None:
        pool, url = shared_pool(), self.endpoint.base_url
        while True:
            now = trio.current_time()
            due = pool.asked_at(url) + KEEP_ALIVE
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
        endpoint = self.endpoint
        headers = endpoint.headers()
        if body is not None:
            headers["content-type"], form["content"] = "application/json", encode(body)
        url = endpoint.url(path, params)
        timeout = httpx.Timeout(None, connect=endpoint.connect_timeout)
        try:
            async with (
                shared_pool().client_for(url) as client,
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
