"""Finds how far through its text a voice has got, from the words that the provider reports.

Providers rewrite what they say ("Dr." as "doctor", "$4" as "four dollars") and drop words. So a
token is looked for at the cursor, then just past what may have been rewritten, and then, with the
tokens before it as proof, further ahead. In doubt, the cursor stays where it is.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import deque
from itertools import pairwise

from pipeflow.text.patterns import ATTACHED, HANGUL, SILENT, UNSPACED, compiled

_SYLLABLE = rf"(?=\w)[{UNSPACED}{HANGUL}]"
_UNIT = rf"{SILENT}|(?P<unit>\d+|{_SYLLABLE}|(?:(?!{_SYLLABLE})[^\W\d_])+)"
# Said in the middle of numbers and dates, so hearing one doesn't show that the number is over.
_WITHIN_NUMBERS = frozenset(
    {"and", "a", "of", "the", "to", "point", "y", "con", "de", "e", "et", "und"}
)
_UNITS_AHEAD = 32
_LETTERS_AHEAD = 1000
_CONVINCING_LETTERS = 12


class WordAligner:
    """Maps the tokens that a TTS provider reports back to the text that it was given.

    Only letters and digits are compared. A token that is not in the text, such as "four" for
    "$4.50", covers nothing: the text it stands for is covered along with the next token that
    matches, or else stays in `rest`.
    """

    def __init__(self, text: str) -> None:
        self._text = self._letters = ""
        self._covered = 0
        # A unit is a number, a run of letters or a syllable. `_letters` is all of them folded
        # and run together, `_starts` is where each begins in it, and `_ends` has the index in
        # the text that follows each letter.
        self._starts = [0]
        self._ends: list[int] = []
        self._cursor = 0
        self._unmatched: deque[str] = deque(maxlen=_CONVINCING_LETTERS)
        self.extend(text)

    def extend(self, text: str) -> None:
        """Add whole words to the text."""
        letters: list[str] = []
        for match in re.finditer(_UNIT, text):
            if match["unit"]:
                for end, character in enumerate(match[0], len(self._text) + match.start() + 1):
                    folded = _fold(character)
                    letters += folded
                    self._ends += [end] * len(folded)
                self._starts.append(len(self._ends))
        self._text += text
        self._letters += "".join(letters)

    @property
    def rest(self) -> str:
        """The text that no token has covered yet."""
        return self._text[self._covered :]

    def advance(self, spoken: str) -> str:
        """Return the next slice of the text that this token covers, which may be empty."""
        start = self._covered
        for token in filter(None, map(_fold, compiled(SILENT).sub(" ", spoken).split())):
            if end := self._locate(token):
                self._cover(end)
            else:
                self._unmatched.append(token)
        return self._text[start : self._covered]

    def _cover(self, cursor: int) -> None:
        self._cursor = cursor
        self._unmatched.clear()
        if cursor == len(self._letters):
            self._covered = len(self._text)
        elif self._ends[cursor - 1] > self._covered:
            attached = compiled(ATTACHED).match(self._text, self._ends[cursor - 1])
            assert attached is not None
            self._covered = min(attached.end(), self._ends[cursor] - 1)

    def _locate(self, token: str) -> int:
        """Return the index in `_letters` at which the token ends, or 0 if that is not clear."""
        if self._letters.startswith(token, self._cursor):
            return self._cursor + len(token)
        return self._locate_past_rewritten(token) or self._locate_with_previous(token)

    def _locate_past_rewritten(self, token: str) -> int:
        """Look past numbers and abbreviations, or one word that was left out."""
        first = bisect_right(self._starts, self._cursor) - 1
        starts = self._starts[first : first + _UNITS_AHEAD]
        may_drop_word = len(token) > 3
        for start, following in pairwise(starts):
            if start + len(token) > self._cursor and self._is_whole_at(token, start):
                return start + len(token)
            unit = self._letters[start : min(following, start + _LETTERS_AHEAD)]
            if unit.isdigit():
                is_over = not (self._unmatched and token in _WITHIN_NUMBERS)
            else:
                was_dropped = may_drop_word and not _abbreviates(unit, token)
                is_over = was_dropped or any(_abbreviates(unit, said) for said in self._unmatched)
            if not is_over:
                break
            may_drop_word = False
        return 0

    def _locate_with_previous(self, token: str) -> int:
        """Look further ahead, which takes two whole words or many letters in a row."""
        if not self._unmatched:
            return 0
        limit = self._cursor + _LETTERS_AHEAD
        pair = self._unmatched[-1] + token
        start = self._letters.find(pair, self._cursor, limit)
        if start >= 0 and self._is_whole_at(pair, start):
            return start + len(pair)
        recent = (*self._unmatched, token)
        run = "".join(said[-_CONVINCING_LETTERS:] for said in recent)[-_CONVINCING_LETTERS:]
        start = self._letters.find(run, self._cursor, limit)
        return start + len(run) if start >= 0 and len(run) == _CONVINCING_LETTERS else 0

    def _is_whole_at(self, letters: str, start: int) -> bool:
        return self._letters.startswith(letters, start) and all(
            self._starts[bisect_right(self._starts, edge) - 1] == edge
            for edge in (start, start + len(letters))
        )


def _fold(text: str) -> str:
    """Keep only letters and digits, without case or accents."""
    letters = "".join(filter(str.isalnum, text))
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", letters).casefold()))


def _abbreviates(short: str, full: str) -> bool:
    remaining = iter(full)
    return short[:1] == full[:1] and all(letter in remaining for letter in short)
