"""HTTP requests to providers, on connections that are open before they are needed."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import httpx
import trio

from pipeflow.services.requests import ServiceError
from pipeflow.services.wire.bodies import LIMIT, LONGEST_BODY, TooLongError, reading
from pipeflow.services.wire.endpoint import Params
from pipeflow.services.wire.hosted import HostedService
from pipeflow.services.wire.messages import Json, decode, encode
from pipeflow.services.wire.pool import LONGEST_IDLE, shared_pool

__all__ = ["HTTPService", "reading"]

# A host that has had no request for this long gets one, so that its connection stays open.
KEEP_ALIVE = LONGEST_IDLE / 2
LONGEST_REFUSAL = 16_384
# In bytes: over ten minutes of speech at 24 kHz, or about 100,000 tokens.
LONGEST_STREAM = 32 << 20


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
                # Any answer will do, and a request reports trouble.
                with suppress(httpx.HTTPError, ServiceError):
                    async with pool.client_for(url) as client:
                        await client.head(url, timeout=self.endpoint.connect_timeout)
            with trio.CancelScope() as self._nap:
                await trio.sleep_until(due)

    @asynccontextmanager
    async def post(
        self,
        path: str,
        body: Json | None = None,
        params: Params | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        limit: int = LONGEST_STREAM,
        **form: Any,
    ) -> AsyncIterator[httpx.Response]:
        """Send `body` as JSON, or httpx's `data` and `files` as a form. Trouble is explained.

        The answer may have `limit` bytes. `headers` are laid over the endpoint's.
        """
        self._check_may_send()
        endpoint = self.endpoint
        headers = endpoint.headers() | dict(headers or {})
        form["extensions"] = {LIMIT: limit}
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
        except TooLongError as error:
            raise endpoint.error(str(error)) from None
        except httpx.RequestError as error:
            raise endpoint.lost(error) from None
        except (trio.Cancelled, GeneratorExit):
            self._nap.cancel()
            raise

    async def fetch(
        self, path: str, body: Json | None = None, *, limit: int = LONGEST_BODY, **form: Any
    ) -> Json:
        """Like `post`, for an answer that is one JSON object."""
        async with self.post(path, body, limit=limit, **form) as response:
            return decode(await response.aread())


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
