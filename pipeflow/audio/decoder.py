"""Makes libsndfile read every file to its true end, in blocks of any size, without glitches."""

import io
import os

from pipeflow.audio.pcm import Samples
from pipeflow.extras import needs_extra

with needs_extra("files"):
    import soundfile

_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_LENGTH_TOLERANCE = 0.1  # Seconds: an MP3's stated length may be out by a frame.
_MP3_BIT_RATE_SPREAD = 20  # The highest bit rate that a file can have, over the lowest.
_ID3V1_SIZE = 128


def _is_mp3_without_length(file: io.BufferedReader) -> bool:
    """Only a Xing or Info tag, in the first frame after any ID3 tag, states an MP3's length."""
    file.seek(0)
    id3 = file.read(10)
    if id3.startswith(b"ID3"):
        file.seek(sum(byte << 7 * place for place, byte in enumerate(id3[:5:-1])), os.SEEK_CUR)
    else:
        file.seek(0)
    frame = file.read(64)
    return frame.startswith(b"\xff") and b"Xing" not in frame and b"Info" not in frame


class _Source:
    """A file as libsndfile should see it. It has no name, so only content decides the format."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.tell = file.tell
        self._head = file.read(4096)
        if not self._head:
            raise ValueError("the file is empty")
        self._size = file.seek(0, os.SEEK_END)
        riff_size = int.from_bytes(self._head[4:8], "little")
        if self._head.startswith(b"RIFF") and riff_size != self._size - 8:
            # A streamed WAV gives its length as zero or as the maximum. Only the latter is read.
            self._head = self._head.replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)
        self.overstated = _is_mp3_without_length(file)
        if self.overstated:
            # The decoder guesses a length from the size and the first bit rate, and stops there.
            self._size *= _MP3_BIT_RATE_SPREAD
        file.seek(0)

    def seek(self, offset: int, whence: int) -> None:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        self._file.seek(max(0, origin + offset))

    def read(self, size: int) -> bytes:
        start = self.tell()
        if self.overstated and start == self._size - _ID3V1_SIZE:
            return bytes(size)  # The decoder fails unless it can look for a tag at the "end".
        data = self._file.read(size)
        head = self._head[start : start + size]
        return head + data[len(head) :]


class _ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, and each seek puts a glitch in an MP3.
        return False


class Decoder:
    """Decodes an open file from start to end. Bad content raises `ValueError` with the cause."""

    def __init__(self, file: io.BufferedReader) -> None:
        source = _Source(file)
        try:
            self._sound = _ForwardOnly(source)
        except soundfile.LibsndfileError as error:
            raise ValueError("not WAV, FLAC, Ogg or MP3 audio, or its header is damaged") from error
        self.sample_rate: int = self._sound.samplerate
        self.num_channels: int = self._sound.channels
        length_known = self._sound.frames != _UNKNOWN_LENGTH and not source.overstated
        self._promised: int = self._sound.frames if length_known else 0
        self._position = 0

    def read(self, count: int) -> Samples:
        """Up to `count` samples of each channel, from -1 to 1. There are none at the end."""
        try:
            samples: Samples = self._sound.read(count, "float32")
        except soundfile.LibsndfileError as error:
            seconds = self._position / self.sample_rate
            raise ValueError(f"the audio is damaged after {seconds:.1f} s") from error
        self._position += len(samples)
        # The Ogg and MP3 decoders skip damage in silence, which shows only in the total.
        missing = (self._promised - self._position) / self.sample_rate
        if not len(samples) and missing > _LENGTH_TOLERANCE:
            raise ValueError(f"the audio is damaged: {missing:.1f} s of it are missing")
        return samples

    def close(self) -> None:
        self._sound.close()
