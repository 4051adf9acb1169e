"""Checks the caller's pictures by their structure, and makes the agent's fit for a page."""

import struct
import zlib

from pipeflow.frames import InputImageRawFrame, OutputImageRawFrame
from pipeflow.frames.messages import image_type, image_url

# Within what the providers accept, once it is in base64.
MOST_BYTES, LONGEST_SIDE = 3 << 20, 8000
MOST_JPEG_SEGMENTS, MOST_PNG_CHUNKS = 200, 5000
# For each mode: bytes a pixel, and PNG's colour type.
MODES = {"L": (1, 0), "RGB": (3, 2), "RGBA": (4, 6)}


def from_caller(file: bytes) -> InputImageRawFrame:
    """Nothing is decoded. The text of a `ValueError` is for the caller to read."""
    if len(file) > MOST_BYTES:
        raise ValueError(f"A picture may have {MOST_BYTES >> 20} MB.")
    if (kind := image_type(file)) not in ("png", "jpeg"):
        raise ValueError("A picture must be a PNG or JPEG file.")
    try:
        width, height = _png_size(file) if kind == "png" else _jpeg_size(file)
    except struct.error:
        width = height = 0
    if not (width and height):
        raise ValueError("That picture is damaged.")
    if max(width, height) > LONGEST_SIDE:
        raise ValueError(f"A picture may have {LONGEST_SIDE:,} pixels a side.")
    return InputImageRawFrame(file, (width, height), kind.upper())


def _png_size(file: bytes) -> tuple[int, int]:
    """Zero unless each chunk fits its checksum, up to the one that ends the file."""
    at, names = 8, list[bytes]()
    for _ in range(MOST_PNG_CHUNKS):
        length, name = struct.unpack_from(">I4s", file, at)
        end = at + 8 + length
        if struct.unpack_from(">I", file, end)[0] != zlib.crc32(file[at + 4 : end]):
            break
        if name == b"IEND" and b"IDAT" in names and names[0] == b"IHDR":
            return struct.unpack_from(">II", file, 16)
        names.append(name)
        at = end + 4
    return 0, 0


def _jpeg_size(file: bytes) -> tuple[int, int]:
    """Zero unless the picture's data has its end marker. Phones put more after that."""
    at, size = 2, (0, 0)
    for _ in range(MOST_JPEG_SEGMENTS):
        marker, length, _, height, width = struct.unpack_from(">HHBHH", file, at)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):  # the kinds of frame that browsers decode
            size = width, height
        at += 2 + length
        if marker == 0xFFDA:  # the data begins
            return size if file.find(b"\xff\xd9", at) >= 0 else (0, 0)
    return 0, 0


def as_url(frame: OutputImageRawFrame) -> str:
    """A data URL of a file or of raw pixels. It blocks, so call it in a thread."""
    width, height = frame.size
    for mode, (depth, colour_type) in MODES.items():
        if frame.format in (mode, None) and 0 < len(frame.image) == width * height * depth:
            return image_url(_png(frame.image, width, height, colour_type))
    if frame.format in MODES:
        raise ValueError(f"{len(frame.image)} bytes are not {width}x{height} {frame.format} pixels")
    return image_url(frame.image)


def _png(pixels: bytes, width: int, height: int, colour_type: int) -> bytes:
    row = len(pixels) // height
    unfiltered = b"".join(b"\0" + pixels[at : at + row] for at in range(0, len(pixels), row))
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, colour_type),
        b"IDAT" + zlib.compress(unfiltered),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
