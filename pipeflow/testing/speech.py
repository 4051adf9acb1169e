"""Pretend speech: audio that carries its own words, so a test can tell what a listener got.

Each word is a stretch of noise that ends with the word's text, and then a little silence. A word
is recognised only if its end was heard. The text is in the signs of the samples, so it outlasts a
change of volume, and anything quieter that is mixed in. Resampling destroys it, so the kit uses
one rate.
"""

import hashlib
import zlib
from functools import lru_cache

import numpy as np

from pipeflow.text.words import join_phrases, split_words

SAMPLE_RATE = 8000
SECONDS_PER_WORD = 0.5
SOUNDING = 0.8  # the share of a word's time that is sound

_LEVELS = np.array([4000, -4000], "<i2")
_FAINTEST = 100  # that a listener makes out
# After the text, a checksum and its length. It is too long for real audio to have by chance.
_ENDING = bytes.fromhex("b38f1a64d2e5")
_ENDING_BITS = f"{int.from_bytes(_ENDING):048b}".encode()


def silence(seconds: float) -> bytes:
    return bytes(2 * round(seconds * SAMPLE_RATE))


def words_of(text: str) -> list[str]:
    """A line break marks the first word, so that a listener can space sentences properly."""
    return split_words("\n" + text.strip()) if text.strip() else []


@lru_cache(maxsize=256)
def sound_of(word: str, seconds: float, voice: str = "bot") -> bytes:
    """The same word sounds different in another `voice`, as it must to be no echo."""
    text, size = word.encode(), round(seconds * SAMPLE_RATE)
    marked = text + zlib.crc32(text).to_bytes(4)[:2] + len(text).to_bytes(2) + _ENDING
    noise = hashlib.shake_128(voice.encode() + text).digest(size // 8 + 1)
    bits = np.unpackbits(np.frombuffer(noise + marked, np.uint8))
    return _LEVELS.take(bits[-max(size, 8 * len(marked)) :]).tobytes()


def words_and_ends(audio: bytes) -> list[tuple[str, int]]:
    """Each word, and the byte at which its sound ends."""
    is_one = np.frombuffer(audio, "<i2", len(audio) // 2) < -_FAINTEST
    bits, words, at = (is_one.view(np.uint8) + ord("0")).tobytes(), [], 16
    while (at := bits.find(_ENDING_BITS, at)) >= 0:
        size, text_ends = int(bits[at - 16 : at], 2) + 2, at - 16
        at += len(_ENDING_BITS)
        if 8 * size <= text_ends:
            checked = int(bits[text_ends - 8 * size : text_ends], 2).to_bytes(size)
            if zlib.crc32(checked[:-2]).to_bytes(4)[:2] == checked[-2:]:
                words.append((checked[:-2].decode(errors="replace"), 2 * at))
    return words


def words_in(audio: bytes | bytearray) -> str:
    sentences: list[list[str]] = []
    for word, _ in words_and_ends(bytes(audio)):
        if not sentences or word.startswith("\n"):
            sentences.append([])
        sentences[-1].append(word)
    return join_phrases("".join(words) for words in sentences)
