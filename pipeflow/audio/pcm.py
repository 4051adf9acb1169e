"""16-bit PCM bytes to and from arrays of samples."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

SAMPLE_WIDTH = 2
FULL_SCALE = 32768
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000


def check_format(sample_rate: int, num_channels: int) -> None:
    """Raise `ValueError` unless audio can have this format."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise ValueError(
            f"sample_rate must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, not {sample_rate}"
        )
    if num_channels < 1:
        raise ValueError(f"num_channels must be at least 1, not {num_channels}")


def to_samples(audio: bytes) -> Samples:
    """The samples in `audio`, still interleaved, with `FULL_SCALE` as the loudest."""
    return np.frombuffer(audio, "<i2").astype(np.float32)


def to_pcm(samples: Samples) -> bytes:
    """The reverse of `to_samples`. Whatever is too loud is clipped."""
    clipped = np.minimum(np.maximum(samples, -FULL_SCALE), FULL_SCALE - 1)  # Faster than np.clip.
    return np.rint(clipped).astype("<i2").tobytes()


def power_of(samples: NDArray[np.floating]) -> float:
    """The mean square, with `FULL_SCALE ** 2` at 0 dBFS."""
    return float(samples.dot(samples)) / len(samples)
