"""A WebSocket to a provider, with one writer task, since a cancelled write would corrupt it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from attrs import frozen
from websockets.exceptions import (
    ConnectionClosed,
    ConnectionClosedOK,
    InvalidStatus,
    WebSocketException,
)
from websockets.trio.client import ClientConnection, connect

from pipeflow.runtime.errors import unless_cancelled
from pipeflow.services.wire.endpoint import Endpoint, Params, tls
from pipeflow.services.wire.messages import Json, decode, encode

MOST_UNSENT = 20_000
LONGEST_MESSAGE = 16 << 20

# At DEBUG, websockets logs every header and message. This logger is outside the hierarchy.
_silent = logging.Logger("pipeflow.websockets", logging.CRITICAL)


@frozen
class KeepAlive:
    """Send `message` whenever nothing else has been sent for `every` seconds."""

    message: Json
    every: float


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # following it would take the key to another address


class Socket:
    """One connection. To reconnect, make another."""

    def __init__(
        self,
        endpoint: Endpoint,
        path: str,
        params: Params | None = None,
        keep_alive: KeepAlive | None = None,
    ) -> None:
        self.endpoint, self._keep_alive = endpoint, keep_alive
        self.url = "ws" + str(endpoint.url(path, params)).removeprefix("http")
        self._outbox, self._unsent = trio.open_memory_channel[tuple[bytes, bool]](MOST_UNSENT)
        self._sent_at = 0.0

    def send(self, message: Json | bytes) -> None:
        """Queue JSON as text, or bytes as binary. It never waits, and works before `run` does."""
        item = (message, False) if isinstance(message, bytes) else (encode(message), True)
        try:
            self._outbox.send_nowait(item)
        except trio.WouldBlock:
            raise self.endpoint.error("has stopped reading", transient=True) from None

    async def run(
        self,
        on_message: Callable[[Json], Awaitable[None]],
        on_open: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Connect, and return when the provider closes in good order. Trouble is explained.

        `on_open` runs beside the reader, for as long as the connection lasts at most.
        """
        try:
            async with await self._connector() as connection, trio.open_nursery() as nursery:
                nursery.start_soon(self._write, connection)
                if self._keep_alive:
                    nursery.start_soon(self._keep_open, self._keep_alive)
                if on_open:
                    nursery.start_soon(on_open)
                with suppress(ConnectionClosedOK):
                    while True:  # `async for` would strand a generator whenever this raises
                        await on_message(decode(await connection.recv()))
                nursery.cancel_scope.cancel()
        except BaseException as group:
            error = unless_cancelled(group)
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
        else:
            return
        raise self._explained(error)

    async def _connector(self) -> connect:
        is_secure = self.url.startswith("wss")
        return _Connect(
            self.url,
            ssl=await trio.to_thread.run_sync(tls) if is_secure else None,
            additional_headers=self.endpoint.headers(),
            compression=None,
            open_timeout=self.endpoint.connect_timeout,
            close_timeout=1,
            max_size=LONGEST_MESSAGE,
            logger=_silent,
        )

    async def _write(self, connection: ClientConnection) -> None:
        async for data, is_text in self._unsent:
            self._sent_at = trio.current_time()
            try:
                await connection.send(data, text=is_text)
            except ConnectionClosed:
                return  # the reader still has the provider's last words to deliver

    async def _keep_open(self, keep_alive: KeepAlive) -> None:
        while True:
            self._sent_at = trio.current_time()
            while (due := self._sent_at + keep_alive.every) > trio.current_time():
                await trio.sleep_until(due)
            self.send(keep_alive.message)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, InvalidStatus):
            response = error.response
            headers = {name.lower(): value for name, value in response.headers.raw_items()}
            body = bytes(response.body).decode(errors="replace")
            return self.endpoint.refusal(response.status_code, body, headers)
        if isinstance(error, WebSocketException | OSError | trio.BrokenResourceError):
            return self.endpoint.lost(error)
        return error
