"""Voice activity detection: from a probability per window to "started" and "stopped"."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Self

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import FULL_SCALE, SAMPLE_WIDTH, Samples, to_samples

WINDOW_MS = 32
NARROWBAND = 8000
WIDEBAND = 16000

# Speech goes on down to this share of the threshold, so a wavering score does not chop it up.
_HYSTERESIS = 0.7


class VAD(ABC):
    """Tells when the speaker in one stream starts and stops. Make one for each call.

    Speech starts after `start_after` seconds with a probability of `threshold` or more, and stops
    after `stop_after` seconds clearly below it. Both are counted in samples, and rounded to
    whole windows of 32 ms. A subclass supplies `speech_probability`.
    """

    def __init__(
        self, *, start_after: float = 0.09, stop_after: float = 0.2, threshold: float = 0.5
    ) -> None:
        if not 0 < threshold < 1:
            raise ValueError(f"threshold must be between 0 and 1, not {threshold}")
        for name, seconds in ("start_after", start_after), ("stop_after", stop_after):
            if not 0 <= seconds < math.inf:
                raise ValueError(f"{name} must be zero or more seconds, not {seconds}")
        self.start_after = start_after
        self.stop_after = stop_after
        self.threshold = threshold
        self.speaking = False
        self._converter = AudioConverter(WIDEBAND)
        self._pending = b""
        self._contrary_ms = 0  # For how long the audio has disagreed with `speaking`.

    @property
    def hears_speech(self) -> bool:
        """Whether the very latest window was speech. `speaking` also lasts through short pauses."""
        return self.speaking and not self._contrary_ms

    @abstractmethod
    def speech_probability(self, window: Samples, sample_rate: int) -> float:
        """Score the next 32 ms: mono samples from -1 to 1, at 8 kHz if fed that, else 16 kHz."""

    def load(self) -> None:  # noqa: B027
        """Do any slow set-up now. This blocks, so call it in a thread."""

    @property
    def batch_key(self) -> Hashable:
        """Detectors with equal keys can be scored together."""
        return id(self)

    @classmethod
    def score(cls, detectors: Sequence[Self], windows: Samples, sample_rate: int) -> list[float]:
        """Score a row of `windows` for each detector. Override it if a batch is cheaper."""
        pairs = zip(detectors, windows, strict=True)
        return [each.speech_probability(window, sample_rate) for each, window in pairs]

    def feed(self, audio: bytes, sample_rate: int, num_channels: int) -> list[bool]:
        """Take the next chunk, and return the changes in it: True is started, False stopped."""
        return detect([(self, audio)], sample_rate, num_channels)[0]

    def _whole_windows(self, audio: bytes, source: tuple[int, int], rate: int, size: int) -> bytes:
        if rate != self._converter.sample_rate:
            self._converter, self._pending = AudioConverter(rate), b""
        audio = self._pending + self._converter.convert(audio, *source)
        whole = len(audio) - len(audio) % size
        self._pending = audio[whole:]
        return audio[:whole]

    def reset(self) -> None:
        """Forget the stream so far, without reporting a stop."""
        self.speaking = False
        self._converter.reset()
        self._pending = b""
        self._contrary_ms = 0

    def _advance(self, probability: float) -> bool:
        """Count one window, and say whether it changed `speaking`."""
        if self.speaking:
            contrary, needed = probability < self.threshold * _HYSTERESIS, self.stop_after
        else:
            contrary, needed = probability >= self.threshold, self.start_after
        self._contrary_ms = self._contrary_ms + WINDOW_MS if contrary else 0
        if not contrary or (self._contrary_ms + WINDOW_MS / 2) / 1000 < needed:
            return False
        self.speaking = not self.speaking
        self._contrary_ms = 0
        return True


def detect(
    chunks: Sequence[tuple[VAD, bytes]], sample_rate: int, num_channels: int
) -> list[list[bool]]:
    """`VAD.feed`, for several detectors with one `batch_key` and audio in one format."""
    rate = NARROWBAND if sample_rate == NARROWBAND else WIDEBAND
    size, source = rate * WINDOW_MS // 1000 * SAMPLE_WIDTH, (sample_rate, num_channels)
    changes: list[list[bool]] = [[] for _ in chunks]
    left = [
        (vad, vad._whole_windows(audio, source, rate, size), own)
        for (vad, audio), own in zip(chunks, changes, strict=True)
    ]
    start = 0
    while left := [each for each in left if len(each[1]) > start]:
        windows = to_samples(b"".join([audio[start : start + size] for _, audio, _ in left]))
        windows /= FULL_SCALE
        detectors = [vad for vad, _, _ in left]
        scores = detectors[0].score(detectors, windows.reshape(len(left), -1), rate)
        for (vad, _, own), probability in zip(left, scores, strict=True):
            if vad._advance(probability):
                own.append(vad.speaking)
        start += size
    return changes
