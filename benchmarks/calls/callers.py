"""Callers who say one recorded phrase every 8 s, and note how each reply reaches them."""

import json
import math
import time
import wave
from base64 import b64decode, b64encode
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from attrs import define
from websockets.asyncio.client import connect
from websockets.asyncio.server import broadcast

from pipeflow.audio import mulaw
from pipeflow.audio.convert import AudioConverter
from pipeflow.transports.browser import codec

RECORDING = Path(__file__).parents[2] / "tests" / "data" / "jfk.wav"
# In seconds. The phrase is how the recording begins, and faint noise fills the rest of the cycle.
CYCLE, PHRASE, JITTER_BUFFER = 8.0, 2.2, 0.06


@define
class Turn:
    phrase_ended: float
    delay: float = math.inf
    seconds_heard: float = 0.0
    ran_dry: bool = False


class Caller:
    """A dialect writes `encode`, `dial`, `send_audio` and `listen`."""

    sample_rate: ClassVar[int] = 16000
    packet_seconds: ClassVar[float] = 0.02

    def __init__(self, first_phrase_at: float) -> None:
        self.turns: list[Turn] = []
        self._packets = self.cycle()
        self._position = -round(first_phrase_at / self.packet_seconds)
        self._plays_until = 0.0
        self._marks: deque[tuple[float, Any]] = deque()

    @classmethod
    @cache
    def cycle(cls) -> list[Any]:
        with wave.open(str(RECORDING)) as file:
            rate = file.getframerate()
            phrase = AudioConverter(cls.sample_rate).convert(
                file.readframes(round(PHRASE * rate)), rate, 1
            )
        noise = np.random.default_rng(0).normal(0, 30, round(CYCLE * cls.sample_rate))
        pcm = phrase + noise.astype("<i2").tobytes()[len(phrase) :]
        size = 2 * round(cls.packet_seconds * cls.sample_rate)
        return cls.encode([pcm[at : at + size] for at in range(0, len(pcm), size)])

    @classmethod
    def encode(cls, packets: list[bytes]) -> list[Any]:
        raise NotImplementedError

    async def dial(self, port: int) -> None:
        raise NotImplementedError

    def send_audio(self, packet: Any) -> None:
        raise NotImplementedError

    def send(self, message: Any) -> None:
        raise NotImplementedError

    async def listen(self) -> None:
        """Until the server ends the call."""
        raise NotImplementedError

    async def hang_up(self) -> None:
        raise NotImplementedError

    def tick(self, now: float) -> None:
        index = max(self._position, -1) % len(self._packets)
        self._position += 1
        self.send_audio(self._packets[index])
        if index == round(PHRASE / self.packet_seconds):
            self.turns.append(Turn(now))
        while self._marks and self._marks[0][0] <= now:
            self.send(self._marks.popleft()[1])

    def play(self, seconds: float) -> None:
        if not self.turns:  # such a reply came too soon, so its turn will lack it
            return
        turn, now = self.turns[-1], time.monotonic()
        if turn.delay == math.inf:
            turn.delay, self._plays_until = now - turn.phrase_ended, now + JITTER_BUFFER
        turn.ran_dry |= now > self._plays_until
        turn.seconds_heard += seconds
        self._plays_until = max(self._plays_until, now) + seconds

    def send_once_played(self, message: Any) -> None:
        self._marks.append((self._plays_until, message))

    def drop_unplayed(self) -> None:
        now = time.monotonic()
        if self._plays_until > now:
            self.turns[-1].seconds_heard -= self._plays_until - now
        self._plays_until = now
        self._marks = deque((now, message) for _, message in self._marks)


class SocketCaller(Caller):
    path: ClassVar[str]

    async def dial(self, port: int) -> None:
        url = f"ws://127.0.0.1:{port}{self.path}"
        self._socket = await connect(url, compression=None, ping_interval=None, proxy=None)

    def send(self, message: str | bytes) -> None:
        broadcast([self._socket], message)  # the one way to send that doesn't wait

    send_audio = send

    async def listen(self) -> None:
        async for message in self._socket:
            self.read(message)

    def read(self, message: Any) -> None:
        raise NotImplementedError

    async def hang_up(self) -> None:
        self._socket.transport.abort()


class Twilio(SocketCaller):
    path, sample_rate = "/twilio", 8000
    STREAM = "MZ" + "1" * 32

    @classmethod
    def encode(cls, packets: list[bytes]) -> list[str]:
        def message(number: int, pcm: bytes) -> str:
            payload = b64encode(mulaw.encode(pcm)).decode()
            place = {"track": "inbound", "chunk": str(number), "timestamp": str(20 * number)}
            return cls._message(
                "media", sequenceNumber=str(number), media=place | {"payload": payload}
            )

        return [message(*each) for each in enumerate(packets, 1)]

    @classmethod
    def _message(cls, event: str, **fields: object) -> str:
        return json.dumps({"event": event, **fields, "streamSid": cls.STREAM}, separators=",:")

    async def dial(self, port: int) -> None:
        await super().dial(port)
        self.send(self._message("connected"))
        self.send(self._message("start", start={"streamSid": self.STREAM}))

    def read(self, message: str) -> None:
        match json.loads(message):
            case {"event": "media", "media": {"payload": payload}}:
                self.play(len(b64decode(payload)) / self.sample_rate)
            case {"event": "mark"}:
                self.send_once_played(message)
            case {"event": "clear"}:
                self.drop_unplayed()


class PipecatClient(SocketCaller):
    path, packet_seconds = "/ws", 0.032
    READY = codec.encode(
        json.dumps(
            {
                "label": "rtvi-ai",
                "type": "client-ready",
                "id": "1",
                "data": {"version": "2.1.0", "about": {"library": "benchmark"}},
            }
        )
    )

    @classmethod
    def encode(cls, packets: list[bytes]) -> list[bytes]:
        return [codec.encode(codec.Audio(pcm, cls.sample_rate)) for pcm in packets]

    async def dial(self, port: int) -> None:
        await super().dial(port)
        self.send(self.READY)

    def read(self, message: bytes) -> None:
        match codec.decode(message):
            case codec.Audio(pcm, sample_rate):
                self.play(len(pcm) / 2 / sample_rate)
            case str(text) if (kind := json.loads(text)["type"]) == "mark":
                self.send_once_played(message)
            case str() if kind == "clear":
                self.drop_unplayed()


class Page(PipecatClient):
    """Its dialect is the client's, with marks."""

    path, packet_seconds = "/ws?client=page", 0.02
