"""A WebRTC caller on aiortc, driven from trio. It uses no ICE server."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import av
import httpx
import numpy as np
import trio
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError
from lines import until

from pipeflow.bridge import run_asyncio
from pipeflow.transports.browser import codec
from pipeflow.transports.webrtc.tracks import Voice


async def post(server, path, body=None, token=None, **headers):
    token = server.app.token("ada") if token is None else token
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=20) as http:
        url = f"{server.url}/webrtc/{path}"
        return await http.post(url, json=body, params={"token": token}, headers=headers)


class Peer:
    """`audio` is all that it has been sent, as 48 kHz samples. `voice.play` speaks 24 kHz PCM."""

    def __init__(self):
        self.messages, self.end_reason, self.voice = [], None, Voice()
        self._sounds, self._unfinished, self._listening = [np.zeros(0)], b"", None

    @property
    def audio(self):
        return np.concatenate(self._sounds[:])

    def data_of(self, kind):
        return [each["data"] for each in self.messages if each["type"] == kind]

    async def connect(self, server):
        response = await post(server, "offer", self.offer)
        assert response.status_code == 200, response.text
        answer = RTCSessionDescription(**response.json())
        await run_asyncio(self.connection.setRemoteDescription, answer)
        await until(lambda: self.channel.readyState == "open")
        await self.send("client-ready", label="rtvi-ai")
        await until(lambda: self.data_of("bot-ready"))

    async def send(self, kind, data=None, label="pipeflow"):
        frame = codec.encode(json.dumps({"label": label, "type": kind, "data": data}))
        *parts, last = (frame[at : at + 16000] for at in range(0, len(frame), 16000))
        await self.send_pieces(*(b"\1" + part for part in parts), b"\0" + last)

    async def send_pieces(self, *pieces):
        async def send():
            for piece in pieces:
                self.channel.send(piece)

        await run_asyncio(send)

    def lose_packets(self, is_lost):
        """Drop each outgoing datagram for which `is_lost(data)` is true."""
        ice = self.connection.sctp.transport.transport
        send = ice._send

        async def lossy(data):
            if not is_lost(data):
                await send(data)

        ice._send = lossy

    async def hang_up(self):
        await run_asyncio(self._close)

    async def _open(self):
        self.connection = connection = RTCPeerConnection(RTCConfiguration([]))
        connection.addTrack(self.voice)
        connection.on("track", self._take_track)
        self.channel = connection.createDataChannel("pipeflow", negotiated=True, id=0)
        self.channel.on("message", self._receive)
        await connection.setLocalDescription(await connection.createOffer())
        self.offer = {"type": "offer", "sdp": connection.localDescription.sdp}

    async def _close(self):
        await self.connection.close()
        if self._listening:
            self._listening.cancel()

    def _take_track(self, track):
        async def listen():
            with suppress(MediaStreamError):
                while isinstance(frame := await track.recv(), av.AudioFrame):
                    self._sounds.append(frame.to_ndarray()[0, ::2])

        self._listening = asyncio.create_task(listen())

    def _receive(self, piece):
        if isinstance(piece, str):
            self.end_reason = piece
            return self.channel.close()
        self._unfinished += piece[1:]
        if not piece[0]:
            self.messages.append(json.loads(codec.decode(self._unfinished)))
            self._unfinished = b""


@asynccontextmanager
async def open_peer(server=None):
    """With no server it only has an `offer`."""
    peer = Peer()
    await run_asyncio(peer._open)
    try:
        if server:
            await peer.connect(server)
        yield peer
    finally:
        with trio.CancelScope(shield=True):
            await peer.hang_up()
