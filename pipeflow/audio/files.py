"""Reads audio files as PCM, and writes PCM as WAV, a piece at a time."""

import os
import wave
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import FULL_SCALE, SAMPLE_WIDTH, check_format, to_pcm
from pipeflow.extras import needs_extra

with needs_extra("files"):
    import soundfile


class AudioFileError(ValueError):
    """An audio file cannot be read or written. The message names the file and the cause."""


@contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise AudioFileError(f"Cannot {action} {path}: not audio, or damaged ({cause})") from error
    except OSError as error:
        raise AudioFileError(f"Cannot {action} {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise AudioFileError(f"Cannot {action} {path}: {error}") from error


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, and each seek puts a glitch in an MP3.
        return False


class AudioFileReader:
    """Streams a WAV, FLAC, Ogg or MP3 file as PCM in its own `sample_rate` and `num_channels`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        with _explained("read", self._path), ExitStack() as stack:
            with self._path.open("rb") as file:
                if not file.peek(1):
                    raise ValueError("the file is empty")
                os.lseek(file.fileno(), 0, 0)
                self._decoder = stack.enter_context(_Decoder(os.dup(file.fileno())))
            self.sample_rate: int = self._decoder.samplerate
            self.num_channels: int = self._decoder.channels
            check_format(self.sample_rate, self.num_channels)
            if not self._decoder.frames:
                raise ValueError("it holds no samples")
            stack.pop_all()

    def read(self, seconds: float) -> bytes:
        """Return the next `seconds` of audio, or what is left. At the end, return `b""`."""
        with _explained("read", self._path):
            samples = self._decoder.read(max(1, round(seconds * self.sample_rate)), "float32")
        return to_pcm(np.nan_to_num(samples) * FULL_SCALE)

    def close(self) -> None:
        self._decoder.close()


class WavWriter:
    """Writes PCM to a WAV file that is valid at every moment, so a crash loses nothing."""

    def __init__(self, path: str | os.PathLike[str], sample_rate: int, num_channels: int) -> None:
        self._path = Path(path)
        self._whole_samples = AudioConverter(sample_rate, num_channels)
        with _explained("write", self._path):
            self._file = self._path.open("wb")
        self._wav = wave.open(self._file, "wb")
        self._wav.setparams((num_channels, SAMPLE_WIDTH, sample_rate, 0, "NONE", ""))
        self.write(b"")

    def write(self, audio: bytes) -> None:
        with _explained("write", self._path):
            self._wav.writeframes(audio)
            self._file.flush()

    def close(self) -> None:
        self._wav.close()
        self._file.close()
