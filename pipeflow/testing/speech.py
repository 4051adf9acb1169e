"""Pretend speech: audio that carries its own words, so a test can tell what a listener got.

Each word is a stretch of noise that ends with the word's text, and then a little silence. A word
is recognised only if its end was heard. Resampling destroys the text, so the kit uses one rate.
"""

import re

from pipeflow.text.words import join_phrases, split_words

SAMPLE_RATE = 8000
SECONDS_PER_WORD = 0.5
SOUNDING = 0.8  # the share of a word's time that is sound

# Neither marker can occur in UTF-8, and the first is too long for real audio to have by chance.
_OPENING = b"\xfe\xfd\xfc\xfb\xfa"
_MARKED_WORD = re.compile(_OPENING + b"([^\xfe\xff]*)\xff")


def silence(seconds: float) -> bytes:
    return bytes(2 * round(seconds * SAMPLE_RATE))


def words_of(text: str) -> list[str]:
    """A line break marks the first word, so that a listener can space sentences properly."""
    return split_words("\n" + text.strip()) if text.strip() else []


def sound_of(word: str, seconds: float) -> bytes:
    marked = _OPENING + word.encode() + b"\xff"
    marked = b"\x10" * (len(marked) % 2) + marked
    return marked.rjust(len(silence(seconds)), b"\x10")


def words_and_ends(audio: bytes) -> list[tuple[str, int]]:
    """Each word, and the byte at which its sound ends."""
    return [(each[1].decode(errors="replace"), each.end()) for each in _MARKED_WORD.finditer(audio)]


def words_in(audio: bytes | bytearray) -> str:
    sentences: list[list[str]] = []
    for word, _ in words_and_ends(bytes(audio)):
        if not sentences or word.startswith("\n"):
            sentences.append([])
        sentences[-1].append(word)
    return join_phrases("".join(words) for words in sentences)
