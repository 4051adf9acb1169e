"""Streaming sample rate conversion with a polyphase windowed-sinc filter.

With the ratio of the rates reduced to `up / down`, output sample `n` lies at input position
`n * down / up`. Its value is the dot product of a window of input around that position and the
filter for the position's fractional part, its *phase*. Positions are kept as integers, in units
of `1 / up` input samples, so they never drift.
"""

import math
from functools import lru_cache

import numpy as np

from pipeflow.audio.pcm import Samples

# In terms of the lower rate: flat up to 0.42 of it (3.4 kHz on a phone line), and about 80 dB
# down from 0.5. The filter looks ahead by _REACH samples, which is 4 ms at 8 kHz.
_REACH = 32
_CUTOFF = 0.46
_KAISER_BETA = 7.8

# The most values in a filter bank, or in the windows copied at once.
_MAX_VALUES = 2**18
# With this few phases, a pass for each beats copying out every window.
_FEW_PHASES = 4


@lru_cache(maxsize=32)
def _filter_bank(up: int, down: int) -> Samples:
    """A row of taps per phase. Odd ratios have too many phases, so neighbours share a row."""
    stretch = max(1, down / up)
    reach = math.ceil(_REACH * stretch)
    phases = min(up, _MAX_VALUES // (2 * reach))
    distance = np.arange(1 - reach, reach + 1) - np.arange(phases)[:, None] / phases
    taper = np.i0(_KAISER_BETA * np.sqrt(1 - (distance / reach) ** 2))
    taps = np.sinc(2 * _CUTOFF * distance / stretch) * taper
    bank: Samples = (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)
    return bank


class Resampler:
    """Resamples one channel of one stream. The result does not depend on how it is chunked."""

    def __init__(self, source_rate: int, target_rate: int) -> None:
        common = math.gcd(source_rate, target_rate)
        self._up = target_rate // common
        self._down = source_rate // common
        self._bank = _filter_bank(self._up, self._down)
        self._reach: int = self._bank.shape[1] // 2
        # Leading silence centres the first window on the first sample, so nothing shifts in time.
        self._held: Samples = np.zeros(self._reach - 1, np.float32)
        self._position = 0  # Of the next output's window, within `_held`.

    def process(self, samples: Samples) -> Samples:
        """Take more input, and return all the output that it completes."""
        held = np.concatenate((self._held, samples))
        width = 2 * self._reach
        starts = max(0, len(held) - width + 1)
        count = -((self._position - starts * self._up) // self._down)
        # What sliding_window_view returns, without checks that cost as much as the filtering.
        windows: Samples = np.ndarray((starts, width), held.dtype, held, 0, held.strides * 2)
        output = np.empty(count, np.float32)
        if self._up <= _FEW_PHASES:
            self._filter_by_phase(windows, output)
        else:
            self._filter_by_sample(windows, output)
        used, self._position = divmod(self._position + count * self._down, self._up)
        self._held = held[used:].copy()
        return output

    def finish(self) -> Samples:
        """Return the output that was waiting for later input. This ends the stream."""
        return self.process(np.zeros(self._reach, np.float32))

    def _filter_by_phase(self, windows: Samples, output: Samples) -> None:
        for first in range(self._up):
            start, phase = divmod(self._position + first * self._down, self._up)
            rows = windows[start :: self._down]
            np.einsum("nk,k->n", rows, self._bank[phase], out=output[first :: self._up])

    def _filter_by_sample(self, windows: Samples, output: Samples) -> None:
        phases, width = self._bank.shape
        batch = _MAX_VALUES // width
        for first in range(0, len(output), batch):
            part = output[first : first + batch]
            positions = self._position + np.arange(first, first + len(part)) * self._down
            start, phase = np.divmod(positions, self._up)
            taps = self._bank.take(phase * phases // self._up, axis=0)
            np.einsum("nk,nk->n", windows[start], taps, out=part)
