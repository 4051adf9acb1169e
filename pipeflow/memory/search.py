"""Splits text in any script into search terms, and ranks the turns that have them.

A turn is indexed under its words and their stems or, in a script without spaces, its characters
and pairs of them. A store looks up the latest turns for each term of a query, and `best_first`
merges those lists.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import pairwise

from pipeflow.text.patterns import HANGUL, UNSPACED

# These two bound the work of a search, however much is stored and however common the words.
QUERY_TERMS = 32
HITS_PER_TERM = 50

# Words that begin alike count as related, which covers most endings in most languages.
_STEM = 5
_ACCENTS = re.compile("[\u0300-\u036f]")
_RUN = re.compile(f"([{UNSPACED}{HANGUL}]+)|([^ {UNSPACED}{HANGUL}]+)")


def terms_of(text: str) -> list[str]:
    return list(dict.fromkeys(_terms(text)))


def query_terms(query: str) -> list[str]:
    """When there are too many, the longest are likely to say the most."""
    return sorted(terms_of(query), key=len, reverse=True)[:QUERY_TERMS]


def _terms(text: str) -> Iterator[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    # Not `\w`, which would break the words of Indic scripts at each vowel sign.
    letters = "".join(
        each if unicodedata.category(each)[0] in "LMN" else " "
        for each in unicodedata.normalize("NFC", plain)
    )
    for unspaced, word in _RUN.findall(letters):
        yield from unspaced
        yield from map("".join, pairwise(unspaced))
        if word:
            yield word
        if len(word) > 3 and not word.isdigit():
            yield word.removesuffix("s")[:_STEM]


def index_keys(terms: Iterable[str], salt: bytes) -> list[int]:
    """As numbers, terms can't be query syntax. A salt for each caller keeps their indexes apart."""
    digests = (blake2b(term.encode(), digest_size=8, key=salt).digest() for term in terms)
    return [int.from_bytes(digest) >> 1 for digest in digests]


def best_first(hits: Iterable[Sequence[int]]) -> list[int]:
    """Rank turn ids, given those found for each term. Rare terms count most, then being newer."""
    scores: dict[int, float] = defaultdict(float)
    for ids in hits:
        for turn in ids:
            scores[turn] += 1 / len(ids)
    return sorted(scores, key=lambda turn: (scores[turn], turn), reverse=True)
