"""A line that sends the bot's audio back, mixed with the caller's."""

from collections.abc import Awaitable, Callable

import numpy as np
import trio
from attrs import field, frozen
from attrs.validators import ge, gt, le

from pipeflow.audio.pcm import Samples, power_of, to_pcm, to_samples
from pipeflow.audio.vad import VAD, WINDOW_MS
from pipeflow.testing.speech import SAMPLE_RATE

PACKET = SAMPLE_RATE * WINDOW_MS // 1000
# Packets of silence after the last sound, which let voice detection hear that it has ended.
TRAILING = 20


@frozen
class Echo:
    """The bot's audio comes back `delay` seconds after it was heard, times `volume`."""

    delay: float = field(default=0.25, validator=ge(0))
    volume: float = field(default=0.3, validator=[gt(0), le(1)])


class LoudnessVAD(VAD):
    """Takes any sound for speech, so an echo that gets through does what a real one would."""

    def speech_probability(self, window: Samples, sample_rate: int) -> float:
        return float(power_of(window) > 1e-5)


class EchoingLine:
    """Audio is sent only while there is a sound, so that a long silence takes no time."""

    def __init__(self, echo: Echo) -> None:
        self._echo = echo
        # What has yet to be sent, from the sample `_sent` on trio's clock.
        self._tracks = dict.fromkeys(("voice", "echo"), np.zeros(0, np.float32))
        self._sent = self._silent_packets = 0
        self._has_sound = trio.Event()

    def speak(self, audio: bytes) -> None:
        self._add("voice", to_samples(audio), trio.current_time())

    def stop_speaking(self) -> None:
        self._cut("voice", trio.current_time())

    def play(self, audio: bytes, heard_at: float) -> None:
        self._add("echo", to_samples(audio) * self._echo.volume, heard_at + self._echo.delay)

    def stop_playing(self) -> None:
        self._cut("echo", trio.current_time() + self._echo.delay)

    async def run(self, push_audio: Callable[[bytes, int], Awaitable[None]]) -> None:
        while True:
            await self._has_sound.wait()
            await trio.sleep_until((self._sent + PACKET) / SAMPLE_RATE)
            packet = np.zeros(PACKET, np.float32)
            for name, track in self._tracks.items():
                packet[: len(track)] += track[:PACKET]
                self._tracks[name] = track[PACKET:]
            self._sent += PACKET
            self._silent_packets = (
                0 if any(map(len, self._tracks.values())) else self._silent_packets + 1
            )
            if self._silent_packets > TRAILING:
                self._has_sound = trio.Event()
            await push_audio(to_pcm(packet), SAMPLE_RATE)

    def _add(self, name: str, samples: Samples, at: float) -> None:
        if not self._has_sound.is_set():
            # From a packet ago, since a line's level is learnt from its silence.
            self._sent = round(trio.current_time() * SAMPLE_RATE) - PACKET
            self._has_sound.set()
        self._cut(name, at)
        gap = np.zeros(self._offset(at) - len(self._tracks[name]), np.float32)
        self._tracks[name] = np.concatenate((self._tracks[name], gap, samples))

    def _cut(self, name: str, at: float) -> None:
        self._tracks[name] = self._tracks[name][: self._offset(at)]

    def _offset(self, at: float) -> int:
        return max(round(at * SAMPLE_RATE) - self._sent, 0)
