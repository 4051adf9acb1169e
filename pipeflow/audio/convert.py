"""Brings a stream of PCM to one sample rate and channel count."""

import numpy as np

from pipeflow.audio.pcm import SAMPLE_WIDTH, Samples, check_format, to_pcm, to_samples
from pipeflow.audio.resample import Resampler


class AudioConverter:
    """Converts a stream, chunk by chunk, to the format given here.

    Chunks may end anywhere, even inside a sample. Resampling holds back up to 4 ms at usual
    rates, so call `flush` when the stream ends. Where the channel counts differ, every target
    channel gets the mean of the source's.
    """

    def __init__(self, sample_rate: int, num_channels: int = 1) -> None:
        check_format(sample_rate, num_channels)
        self.sample_rate = sample_rate
        self.num_channels = num_channels
        self.reset()

    def convert(self, audio: bytes, sample_rate: int, num_channels: int) -> bytes:
        """Convert the next chunk, whose format may differ from that of the one before."""
        if (sample_rate, num_channels) != self._source:
            return self._switch_source(sample_rate, num_channels) + self._convert(audio)
        return self._convert(audio)

    def flush(self) -> bytes:
        """Return what was held back, and get ready for a new stream."""
        tails = [resampler.finish() for resampler in self._resamplers]
        self.reset()
        return self._interleave(tails) if tails else b""

    def reset(self) -> None:
        """Discard what was held back, and get ready for a new stream."""
        self._source = (self.sample_rate, self.num_channels)
        self._resamplers: list[Resampler] = []
        self._split_sample = b""

    def _switch_source(self, sample_rate: int, num_channels: int) -> bytes:
        check_format(sample_rate, num_channels)
        tail = self.flush()
        self._source = (sample_rate, num_channels)
        if sample_rate != self.sample_rate:
            distinct = num_channels if num_channels == self.num_channels else 1
            self._resamplers = [Resampler(sample_rate, self.sample_rate) for _ in range(distinct)]
        return tail

    def _convert(self, audio: bytes) -> bytes:
        num_channels = self._source[1]
        audio = self._split_sample + audio
        whole = len(audio) - len(audio) % (SAMPLE_WIDTH * num_channels)
        audio, self._split_sample = audio[:whole], audio[whole:]
        if num_channels == self.num_channels and not self._resamplers:
            return audio

        samples = to_samples(audio)
        channels = [samples[first::num_channels] for first in range(num_channels)]
        if num_channels not in (1, self.num_channels):
            channels = [sum(channels[1:], channels[0]) / np.float32(num_channels)]
        for index, resampler in enumerate(self._resamplers):
            channels[index] = resampler.process(channels[index])
        return self._interleave(channels)

    def _interleave(self, channels: list[Samples]) -> bytes:
        if self.num_channels == 1:
            return to_pcm(channels[0])
        return to_pcm(np.column_stack(channels * (self.num_channels // len(channels))))
