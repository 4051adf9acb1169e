"""A call's two Opus tracks, as 16-bit mono PCM."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction

import av
from aiortc import MediaStreamTrack
from aiortc.mediastreams import MediaStreamError

from pipeflow.audio.pcm import SAMPLE_WIDTH
from pipeflow.transports.browser.rtvi import SAMPLE_RATE as OUTPUT_RATE

INPUT_RATE = 16000
PACKET_SECONDS = 0.02
PACKET_SAMPLES = round(PACKET_SECONDS * OUTPUT_RATE)
PACKET_BYTES = SAMPLE_WIDTH * PACKET_SAMPLES
# Seconds. More silence than this in place of lost packets would end the caller's turn.
LONGEST_GAP = 0.2
# After this many packets of silence the encoder has settled, so its last packet is sent again.
SETTLING_PACKETS = 10


class Voice(MediaStreamTrack):
    """Sends what it was given in real time, and silence in between. Any thread may give it audio.

    It encodes for itself: aiortc would send 96 kbit/s of stereo with no error correction.
    """

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self._unsent, self._lock = bytearray(), threading.Lock()
        self._samples_sent = self._silent_packets = 0
        self._due: float | None = None
        self._clock: Callable[[], float]
        self._opus = opus = av.CodecContext.create("libopus", "w")
        opus.format, opus.layout, opus.sample_rate = "s16", "mono", OUTPUT_RATE
        opus.bit_rate, opus.time_base = 40_000, Fraction(1, OUTPUT_RATE)
        # With `fec`, each packet has a rough copy of the one before it.
        opus.options = {
            "application": "voip",
            "fec": "1",
            "packet_loss": "10",
            "compression_level": "5",
        }

    def play(self, pcm: bytes) -> None:
        with self._lock:
            self._unsent += pcm

    def clear(self) -> None:
        with self._lock:
            self._unsent.clear()

    @property
    def lateness(self) -> float | None:
        """Seconds by which the next packet is overdue, once there has been a first."""
        return None if self._due is None else self._clock() - self._due

    async def recv(self) -> "av.Packet[av.AudioStream]":
        self._clock = asyncio.get_running_loop().time
        now = self._clock()
        self._due = now if self._due is None else self._due + PACKET_SECONDS
        await asyncio.sleep(self._due - now)
        with self._lock:
            pcm = bytes(self._unsent[:PACKET_BYTES])
            del self._unsent[:PACKET_BYTES]
        self._silent_packets = 0 if pcm else self._silent_packets + 1
        if self._silent_packets <= SETTLING_PACKETS:
            frame = av.AudioFrame("s16", "mono", PACKET_SAMPLES)
            frame.planes[0].update(pcm.ljust(PACKET_BYTES, b"\0"))
            frame.sample_rate, frame.pts = OUTPUT_RATE, self._samples_sent
            (self._packet,) = self._opus.encode(frame)
        self._packet.pts = self._samples_sent
        self._samples_sent += PACKET_SAMPLES
        return self._packet


async def listen(track: MediaStreamTrack, hear: Callable[[bytes], None]) -> None:
    """Pass on the caller's audio until it ends, with silence in place of lost packets."""
    resampler = av.AudioResampler("s16", "mono", INPUT_RATE)
    expected = None
    with suppress(MediaStreamError):
        while True:
            frame = await track.recv()
            assert isinstance(frame, av.AudioFrame) and frame.pts is not None
            lost = 0 if expected is None else max(frame.pts - expected, 0) / frame.sample_rate
            expected = frame.pts + frame.samples
            pcm = bytes(SAMPLE_WIDTH * round(min(lost, LONGEST_GAP) * INPUT_RATE))
            for piece in resampler.resample(frame):
                pcm += bytes(piece.planes[0])[: SAMPLE_WIDTH * piece.samples]
            hear(pcm)
