"""The answer to a request for PCM. Some servers wrap it as WAV, and some send something else."""

import re
import struct
import sys

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import check_format

# Enough to tell the formats apart, and the length of a WAV file's opening.
HEAD = 12

_OTHER_TYPE = "text/|json|mpeg|mp[34]|ogg|opus|flac|aac|webm|basic|pcm[ua]|law"
# Speech starts near silence, and as samples each of these would be a loud click.
_OTHER_OPENINGS = {
    "compressed audio": rb"(?s)ID3|OggS|fLaC|....ftyp|\x1aE\xdf\xa3",
    "MP3 or AAC": rb"\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]",
    "text": rb'\{"|[\s!-~]{12}',
}
_PCM_TAGS = (1, 0xFFFE)  # plain, and extensible
_FORMAT = struct.Struct("<HHIIHH")


class NotPCMError(Exception):
    """Its text says what came instead."""


class AudioBody:
    """Turns a body, cut anywhere, into mono PCM at `sample_rate`."""

    def __init__(self, content_type: str, sample_rate: int) -> None:
        self._type = content_type.lower()
        self._converter = AudioConverter(sample_rate)
        self._format = (sample_rate, 1)
        self._buffer = bytearray()
        self._has_begun = False
        # What is left of the current part of the body, and whether it is audio.
        self._left, self._is_audio = 0, False

    def feed(self, data: bytes) -> bytes:
        buffer, audio = self._buffer, bytearray()
        buffer += data
        if not self._has_begun:
            if len(buffer) < HEAD:
                return b""
            self._begin()
        while buffer and (self._left or self._open_wav_chunk()):
            part = bytes(buffer[: self._left])
            del buffer[: len(part)]
            self._left -= len(part)
            audio += self._converter.convert(part, *self._format) if self._is_audio else b""
        return bytes(audio)

    def flush(self) -> bytes:
        return self._converter.flush()

    def _begin(self) -> None:
        self._has_begun = True
        if self._buffer.startswith(b"RIFF"):
            return
        if re.search(_OTHER_TYPE, self._type):
            raise NotPCMError(self._type)
        for kind, opening in _OTHER_OPENINGS.items():
            if re.match(opening, self._buffer):
                raise NotPCMError(kind)
        if rate := re.search(r"rate=(\d{1,9})", self._type):
            self._set_format(int(rate[1]), 1)
        self._left, self._is_audio = sys.maxsize, True

    def _open_wav_chunk(self) -> bool:
        """Read the next chunk's heading, or return False if it has not all come yet."""
        buffer = self._buffer
        if len(buffer) < (8 + _FORMAT.size if buffer.startswith(b"fmt ") else 8):
            return False
        name, size = struct.unpack_from("<4sI", buffer)
        if name == b"fmt ":
            tag, channels, rate, _, _, bits = _FORMAT.unpack_from(buffer, 8)
            if tag not in _PCM_TAGS or bits != 16:
                raise NotPCMError(f"a WAV file of format {tag} with {bits}-bit samples")
            self._set_format(rate, channels)
        del buffer[:8]
        self._is_audio = name == b"data"
        if self._is_audio:
            self._left = size or sys.maxsize  # a server that streams doesn't know the size
        else:
            self._left = len(b"WAVE") if name == b"RIFF" else size + size % 2
        return True

    def _set_format(self, rate: int, channels: int) -> None:
        try:
            check_format(rate, channels)
        except ValueError:
            raise NotPCMError(f"audio at {rate} Hz with {channels} channels") from None
        self._format = (rate, channels)
