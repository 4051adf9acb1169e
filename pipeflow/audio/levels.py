"""How loud a line's noise, its caller and any distant voices are, and whether a voice is close.

Each level is the power of one window of audio, and each length is a number of windows.
"""

import math
from collections import deque
from itertools import dropwhile, islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import FULL_SCALE, Samples, to_pcm, to_samples


def _ratio(decibels: float) -> float:
    return math.pow(10, decibels / 10)


# A sound is this far above the noise, which is the quietest window of the last 24 to 48.
ABOVE_NOISE, FAINTEST, NOISE_WINDOWS = _ratio(6), _ratio(-66) * FULL_SCALE**2, 24
BLOCK, BLOCKS_KEPT = NOISE_WINDOWS // 2, 40
# Voice detection hears speech that is only this far above it.
JUST_ABOVE_NOISE = _ratio(2)
# Speech whose peaks are this far under the caller's may be someone else's.
SOFT = _ratio(-10)
# Each softer utterance lowers the caller's level by no more than this.
CALLER_FALL = _ratio(-1.5)
# Above the peaks of distant voices, a sound may be the caller, and then surely is.
ABOVE_BACKGROUND, FAR_ABOVE_BACKGROUND = _ratio(3), _ratio(9)
# Those peaks are slowly forgotten, and wholly once nothing has come near them for two seconds.
BACKGROUND_FALL, NEAR_BACKGROUND, BACKGROUND_WINDOWS = _ratio(-0.01), _ratio(-15), 64
LOUDEST_COMFORT = _ratio(-62) * FULL_SCALE**2

_HISS = np.random.default_rng(0).standard_normal(1 << 14, np.float32).clip(-3, 3)
_RATE, _FRAME, _ORDER = 8000, 256, 10
_BANDS = (10, 48, 96, 160)  # from 150, 750, 1,500 and 2,500 Hz


class Levels:
    def __init__(self) -> None:
        # The peaks of each. They are zero until the caller has spoken, and with no distant voices.
        self.caller = self.background = 0.0
        self._noise = self._latest_noise = math.inf
        self._blocks: deque[float] = deque(maxlen=BLOCKS_KEPT)  # the sum of each one's powers
        self._block = 0.0
        self._count = self._background_left = self._hiss_at = 0

    def note(self, power: float) -> None:
        if power < self._latest_noise:
            self._latest_noise, self._noise = power, min(power, self._noise)
        self._count += 1
        self._block += power
        if self._count % BLOCK == 0:
            self._blocks.append(self._block)
            self._block = 0.0
        if self._count == NOISE_WINDOWS:
            self._count, self._noise, self._latest_noise = 0, self._latest_noise, math.inf
        if self.background:
            is_near = power > self.background * NEAR_BACKGROUND
            self._background_left = BACKGROUND_WINDOWS if is_near else self._background_left - 1
            self.background *= BACKGROUND_FALL if self._background_left else 0

    def note_caller(self, peak: float) -> None:
        self.caller = max(peak, self.caller * CALLER_FALL)

    def note_background(self, peak: float) -> None:
        self.background, self._background_left = max(peak, self.background), BACKGROUND_WINDOWS

    def threshold(self, *, is_alert: bool = False) -> float:
        """Anything quieter is the line's own noise, or the distant voices."""
        noise = self._noise * (JUST_ABOVE_NOISE if is_alert else ABOVE_NOISE) + FAINTEST
        if not self.background:
            return noise
        return max(noise, min(self.background * ABOVE_BACKGROUND, self.caller * SOFT * 2))

    @property
    def outlasts_louder_voice(self) -> bool:
        """Whether the line is now as it was before something far louder, which has just ended."""
        latest = self._blocks[-1]
        louder = dropwhile(lambda each: each < latest / SOFT, reversed(self._blocks))
        before = islice(dropwhile(lambda each: each >= latest / SOFT, louder), 3)
        had_louder = max(list(self._blocks)[-4:]) >= latest / SOFT
        return had_louder and sum(latest * SOFT < each < latest / SOFT for each in before) >= 2

    def comfort_noise(self, size: int) -> bytes:
        """To stand for `size` muted bytes. Whisper misses more words amid total silence."""
        samples = _HISS.take(np.arange(self._hiss_at, self._hiss_at + size // 2), mode="wrap")
        self._hiss_at = (self._hiss_at + len(samples)) % len(_HISS)
        return to_pcm(samples * math.sqrt(min(self._noise, LOUDEST_COMFORT)))

    def is_soft(self, peak: float) -> bool:
        is_far_above = 0 < self.background * FAR_ABOVE_BACKGROUND < peak
        return peak < self.caller * SOFT and not is_far_above


def closeness(samples: Samples, sample_rate: int) -> float:
    """From 3 to 6 for a voice across a room, or for noise. For a voice at the microphone, more.

    Speech is a train of pulses, shaped by the mouth, and it stops short at many consonants. A room
    smears the pulses and fills the stops. So this is the pulses' kurtosis, raised by the steepest
    fall in level.
    """
    narrow = to_samples(AudioConverter(_RATE).convert(to_pcm(samples), sample_rate, 1))
    if len(narrow) < 3 * _FRAME:
        return 0.0
    frames = sliding_window_view(narrow.astype(np.float64), _FRAME)[:: _FRAME // 2]
    spectra = np.square(np.abs(np.fft.rfft(frames * np.hanning(_FRAME), 2 * _FRAME)))
    bands = np.add.reduceat(spectra[:, :230], _BANDS, axis=1)
    decibels = 10 * np.log10(bands + bands.max(axis=0) / 10_000 + 1)
    steepest_fall = float((decibels[:-3] - decibels[3:]).mean(axis=1).max())  # in 48 ms
    return _kurtosis_of_pulses(frames, spectra) * math.exp(0.04 * steepest_fall)


def _kurtosis_of_pulses(frames: np.ndarray, spectra: np.ndarray) -> float:
    """Linear prediction undoes the mouth's shaping. Louder frames count for more."""
    correlations = np.fft.irfft(spectra)[:, : _ORDER + 1]
    weights = np.sqrt(correlations[:, 0]) + 1e-9
    correlations[:, 0] = correlations[:, 0] * 1.0001 + 1  # so that a pure tone can be solved for
    lags = np.abs(np.subtract.outer(np.arange(_ORDER), np.arange(_ORDER)))
    predictors = np.linalg.solve(correlations[:, lags], correlations[:, 1:, None])[:, ::-1, 0]
    runs = sliding_window_view(frames, _ORDER + 1, axis=1)
    pulses = np.square(runs[:, :, -1] - np.einsum("fnk,fk->fn", runs[:, :, :-1], predictors))
    kurtosis = (np.square(pulses).mean(axis=1) + 1) / (np.square(pulses.mean(axis=1)) + 1)
    return float(np.exp(np.average(np.log(kurtosis), weights=weights)))
