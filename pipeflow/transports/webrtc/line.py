"""The trio half of a WebRTC call: a `Line` that also carries audio."""

from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from pipeflow.bridge import run_asyncio
from pipeflow.runtime.errors import logger
from pipeflow.transports.line import Line, Message
from pipeflow.transports.webrtc.offers import OfferError
from pipeflow.transports.webrtc.peer import Peer

# Seconds that a closed line's peer has to finish. It may first wait 5 for an ICE server.
CLOSING_TIME = 10.0


class WebRTCLine(Line):
    def __init__(self, ice_servers: list[dict[str, Any]], message_bytes: int) -> None:
        super().__init__()
        self.on_audio: Callable[[bytes], None] = lambda pcm: None
        self._answer: str | Exception | None = None
        self._answered = trio.Event()
        self._running = trio.CancelScope(shield=True)
        on_trio = partial(partial, trio.lowlevel.current_trio_token().run_sync_soon)
        self._peer = Peer(
            ice_servers,
            message_bytes,
            on_answer=on_trio(self._settle),
            on_message=on_trio(lambda message: self.on_message(message)),
            on_audio=on_trio(self._hear),
            on_end=on_trio(self.close),
        )
        self.voice = self._peer.voice

    async def run(self, offer: str) -> None:
        """Returns once the line has been closed and its sockets freed, even if cancelled."""
        try:
            with self._running:
                await run_asyncio(self._peer.run, offer)
        except OfferError as error:
            self._settle(error)
            self.close("bad_message")
        except Exception as error:
            logger.exception("WebRTC failed")
            self._settle(error)
            self.close("error")

    async def answer(self) -> str:
        """The SDP that answers the offer. Raises `OfferError` if there can be none."""
        await self._answered.wait()
        if isinstance(self._answer, Exception):
            raise self._answer
        assert self._answer is not None
        return self._answer

    def send(self, message: Message) -> None:
        assert isinstance(message, bytes)
        if not self.closed.is_set():
            self._peer.send(message)

    def disconnect(self, code: int, reason: str) -> None:
        self._settle(ConnectionError(f"the call ended before it was answered: {reason}"))
        self._running.relative_deadline = CLOSING_TIME
        self._peer.stop(reason)

    def _settle(self, answer: str | Exception) -> None:
        if not self._answered.is_set():
            self._answer = answer
            self._answered.set()

    def _hear(self, pcm: bytes) -> None:
        if not self.closed.is_set():
            self.on_audio(pcm)
