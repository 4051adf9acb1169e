"""The asyncio half of a WebRTC call: aiortc's connection, from the offer until it is closed.

The data channel is negotiated, with id 0. A message crosses it as binary pieces, each led by a
byte that is 1 if more follow and otherwise 0. The server's last word is text: why the call ended.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from aiortc import (
    RTCConfiguration,
    RTCIceServer,
    RTCPeerConnection,
    RTCRtpSender,
    RTCSessionDescription,
)

from pipeflow.transports.webrtc.offers import OfferError
from pipeflow.transports.webrtc.tracks import Voice, listen

# Every browser takes a message of this size.
PIECE_BYTES = 16 << 10
MORE, LAST = b"\1", b"\0"
MOST_UNSENT = 32 << 20
# Seconds with no packet after which a caller is lost. A silent one sends a report about every 5.
PATIENCE, CHECKS = 20.0, 10
# Seconds that the last messages have to arrive.
FAREWELL = 1.0


class Peer:
    """Made on any thread. The callbacks run on asyncio's."""

    def __init__(
        self,
        ice_servers: list[dict[str, Any]],
        message_bytes: int,
        *,
        on_answer: Callable[[str], None],
        on_message: Callable[[bytes], None],
        on_audio: Callable[[bytes], None],
        on_end: Callable[[str], None],
    ) -> None:
        self.voice = Voice()
        self._stopped: Future[str] = Future()
        # An empty list means none, where None would mean Google's.
        self._configuration = RTCConfiguration([RTCIceServer(**each) for each in ice_servers])
        self._message_bytes = message_bytes
        self._on_answer, self._on_message = on_answer, on_message
        self._on_audio, self._on_end = on_audio, on_end
        self._unfinished = bytearray()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self, offer: str) -> None:
        """Until `stop`. Don't cancel it: aiortc would leak what it had gathered so far."""
        self._connection = connection = RTCPeerConnection(self._configuration)
        self._channel = connection.createDataChannel("pipeflow", negotiated=True, id=0)
        try:
            self._channel.on("message", self._receive)
            self._channel.on("close", lambda: self._on_end("hang_up"))
            connection.on("connectionstatechange", self._check_state)
            self._loop = asyncio.get_running_loop()
            audio = connection.addTransceiver(self.voice)
            codecs = RTCRtpSender.getCapabilities("audio").codecs
            audio.setCodecPreferences([each for each in codecs if each.mimeType == "audio/opus"])
            self._on_answer(await self._answer(offer))
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._watch(audio.sender))]
                if audio.receiver.track:
                    tasks.append(group.create_task(listen(audio.receiver.track, self._on_audio)))
                reason = await asyncio.wrap_future(self._stopped)
                for task in tasks:
                    task.cancel()
            await self._say_why(reason)
        finally:
            self._channel.remove_all_listeners()  # this is no hang-up
            await connection.close()

    def stop(self, reason: str) -> None:
        """From any thread. The caller gets what has been sent, and then the reason."""
        with suppress(InvalidStateError):  # `run` has failed
            self._stopped.set_result(reason)

    def send(self, message: bytes) -> None:
        """From any thread."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._send, message)

    async def _answer(self, offer: str) -> str:
        connection = self._connection
        try:
            await connection.setRemoteDescription(RTCSessionDescription(offer, "offer"))
            answer = await connection.createAnswer()
        except Exception as error:
            raise OfferError(f"the offer can't be answered ({type(error).__name__})") from None
        await connection.setLocalDescription(answer)
        return connection.localDescription.sdp

    async def _watch(self, sender: RTCRtpSender) -> None:
        """aiortc takes over half a minute to miss a caller, and then reports a hang-up."""
        received = quiet_checks = 0
        while True:
            await asyncio.sleep(PATIENCE / CHECKS)
            reports = (await sender.getStats()).values()
            total = sum(each.packetsReceived for each in reports if each.type == "transport")
            received, quiet_checks = total, quiet_checks + 1 if 0 < total == received else 0
            if quiet_checks >= CHECKS:
                self._on_end("lost")

    def _check_state(self) -> None:
        if self._connection.connectionState == "failed":
            self._on_end("lost")

    def _send(self, message: bytes) -> None:
        if self._channel.readyState != "open":
            return
        if self._channel.bufferedAmount > MOST_UNSENT:
            return self._on_end("not_reading")
        size = PIECE_BYTES - len(MORE)
        for start in range(0, len(message), size):
            flag = MORE if start + size < len(message) else LAST
            self._channel.send(flag + message[start : start + size])

    def _receive(self, piece: bytes | str) -> None:
        if isinstance(piece, str) or piece[:1] not in (MORE, LAST):
            return self._refuse("bad_message")
        self._unfinished += piece[1:]
        if len(self._unfinished) > self._message_bytes:
            self._refuse("message_too_big")
        elif piece[:1] == LAST:
            self._on_message(bytes(self._unfinished))
            self._unfinished.clear()

    def _refuse(self, reason: str) -> None:
        self._channel.remove_listener("message", self._receive)
        self._on_end(reason)

    async def _say_why(self, reason: str) -> None:
        if self._channel.readyState == "open":
            closed = asyncio.Event()
            self._channel.on("close", closed.set)
            self._channel.send(reason)
            with suppress(TimeoutError):  # the caller closes its end once it has read that
                await asyncio.wait_for(closed.wait(), FAREWELL)
