"""A caller on aiortc. Its Opus packets are encoded once, for all calls."""

import asyncio
from contextlib import suppress
from fractions import Fraction

import av
import httpx
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from benchmarks.calls.callers import Caller, PipecatClient

# Both servers send silence between replies.
LOUD = 1000


class Microphone(MediaStreamTrack):
    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.packets: asyncio.Queue[bytes] = asyncio.Queue()
        self._sent = 0

    async def recv(self) -> av.Packet:
        packet = av.Packet(await self.packets.get())
        packet.pts, packet.time_base = self._sent, Fraction(1, 50)
        self._sent += 1
        return packet


class WebRTC(Caller):
    @classmethod
    def encode(cls, packets: list[bytes]) -> list[bytes]:
        opus = av.CodecContext.create("libopus", "w")
        opus.format, opus.layout, opus.sample_rate = "s16", "mono", cls.sample_rate
        opus.bit_rate = 32_000

        def encoded(pcm: bytes) -> bytes:
            frame = av.AudioFrame("s16", "mono", len(pcm) // 2)
            frame.planes[0].update(pcm)
            frame.sample_rate = cls.sample_rate
            return bytes(*opus.encode(frame))

        return [encoded(pcm) for pcm in packets]

    async def dial(self, port: int) -> None:
        self._peer = peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._microphone = Microphone()
        self._receiver = peer.addTransceiver(self._microphone).receiver
        channel = peer.createDataChannel("pipeflow", negotiated=True, id=0)
        channel.on("open", lambda: channel.send(b"\0" + PipecatClient.READY))
        await peer.setLocalDescription(await peer.createOffer())
        offer = {"type": "offer", "sdp": peer.localDescription.sdp}
        async with httpx.AsyncClient(trust_env=False) as http:
            response = await http.post(f"http://127.0.0.1:{port}/webrtc/offer", json=offer)
        answer = response.raise_for_status().json()["sdp"]
        await peer.setRemoteDescription(RTCSessionDescription(answer, "answer"))

    def send_audio(self, packet: bytes) -> None:
        self._microphone.packets.put_nowait(packet)

    async def listen(self) -> None:
        with suppress(MediaStreamError):
            while frame := await self._receiver.track.recv():
                if frame.to_ndarray().max() > LOUD:
                    self.play(frame.samples / frame.sample_rate)

    async def hang_up(self) -> None:
        await self._peer.close()
