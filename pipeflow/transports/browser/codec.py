"""The protobuf frames of Pipecat's WebSocket client. No I/O.

frame    field 2: audio, or field 4: message
audio    field 3: PCM, field 4: sample rate, field 5: channels
message  field 1: JSON
"""

from typing import TypeVar

from attrs import field, frozen

T = TypeVar("T", int, bytes)

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5
# Real frames have a handful. Reading millions would hold up every other call.
MOST_FIELDS = 32


@frozen
class Audio:
    pcm: bytes = field(repr=False)
    sample_rate: int
    channels: int = 1


def encode(content: Audio | str) -> bytes:
    if isinstance(content, str):
        return _field(4, _field(1, content.encode()))
    parts = _field(3, content.pcm), _field(4, content.sample_rate), _field(5, content.channels)
    return _field(2, b"".join(parts))


def decode(data: bytes) -> Audio | str | None:
    """None is a kind of frame that isn't used here. Raises `ValueError` if it is no frame."""
    frame = _fields(data)
    if 2 in frame:
        audio = _fields(_get(frame, 2, b""))
        return Audio(_get(audio, 3, b""), _get(audio, 4, 0), _get(audio, 5, 1))
    if 4 in frame:
        return _get(_fields(_get(frame, 4, b"")), 1, b"").decode()
    return None


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | VARINT) + _varint(value)
    return _varint(number << 3 | SIZED) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _fields(data: bytes) -> dict[int, int | bytes]:
    fields: dict[int, int | bytes] = {}
    at = 0
    for _ in range(MOST_FIELDS):
        if at == len(data):
            return fields
        key, at = _read_varint(data, at)
        number, kind = key >> 3, key & 7
        if kind == VARINT:
            fields[number], at = _read_varint(data, at)
        elif kind == SIZED:
            size, start = _read_varint(data, at)
            at = start + size
            fields[number] = data[start:at]
        elif kind in (FIXED_64, FIXED_32):
            at += 8 if kind == FIXED_64 else 4
        else:
            raise ValueError(f"unknown wire type {kind}")
        if at > len(data):
            raise ValueError("a field runs past the end of its frame")
    raise ValueError("a frame has too many fields")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")


def _get(fields: dict[int, int | bytes], number: int, default: T) -> T:
    if not isinstance(value := fields.get(number, default), type(default)):
        raise ValueError(f"field {number} has the wrong wire type")
    return value
