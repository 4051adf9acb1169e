"""Words: where they are in a text, when each is spoken, and joining them up again."""

import re
import unicodedata
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise

from pipeflow.text.patterns import (
    ALPHANUMERIC,
    CLOSING,
    HAN_AND_KANA,
    HANGUL,
    LINK_TARGET,
    OPENING,
    TAG,
    UNSPACED,
    compiled,
)
from pipeflow.text.stops import STOPS

_SILENT = f"{TAG}|{LINK_TARGET}"
_UNSPACED_LETTER = rf"(?=[^\W\d])[{UNSPACED}]"
# Punctuation, combining marks and markup that belong to the letter before them.
_ATTACHED = rf"(?:{_SILENT}|_|[^\w\s{OPENING}$€£¥₹])*"
# Taking ASCII letters in runs spares each of them the tests that follow.
_WORD = rf"""(?x)
    (?P<lead> (?: \s | {TAG} )* )
    (?P<word>
        [^\w\s<]*+ {_UNSPACED_LETTER} {_ATTACHED}
        | (?: [A-Za-z0-9]++ | {TAG} | (?! [{OPENING}]?{_UNSPACED_LETTER} ) \S )+
    )?
"""
_CLINGS = rf"[{CLOSING}{STOPS},;:%،؛](?<!\.(?=\w))"
_UNSPACED_SCRIPT = f"[{UNSPACED}\u3001-\u303f\uff01-\uff65]"  # with their punctuation

# Seconds, at an unhurried pace.
_PER_WORD = 0.08
_PER_CHARACTER = (
    (r"\d", 0.38),
    (r"[$€£¥₹%°&@+=]|\.(?=\w)", 0.35),
    (r"[A-Z](?=[A-Z])", 0.2),  # on top of the letter's own time: capitals are often spelled out
    (f"(?=\\w)[{HAN_AND_KANA}{HANGUL}]", 0.12),
    (r"[^\W\d_]", 0.065),
)
_PAUSES = ((f"[{STOPS}]", 0.35), ("[,;:—–，、；：،]", 0.25))


def split_words(text: str) -> list[str]:
    """Cut text into words that join to exactly the text, each led by the space before it.

    Scripts that are written without spaces give a piece for each character. A tag is never cut,
    and joins the word next to it.
    """
    words: list[str] = []
    for lead, word in compiled(_WORD).findall(text):
        if word or (lead and not words):
            words.append(lead + word)
        elif words:
            words[-1] += lead
    return words


def estimate_word_ends(words: Sequence[str], duration: float | None) -> list[float]:
    """Estimate the second at which each word ends, for speech that came without timings.

    The last word ends at `duration`. If that is not known yet, the pace is taken to be on the
    slow side, so that a word is seldom counted as heard before it has been.
    """
    if duration is not None and not 0 <= duration < float("inf"):
        raise ValueError(f"duration must be a number of seconds, zero or more, not {duration}")
    ends = []
    elapsed = pause = 0.0
    for word in words:
        said = compiled(_SILENT).sub("", word)
        if seconds := _seconds_to_say(said):
            elapsed += pause + seconds
            pause = 0.0
        pause = max(pause, _pause_after(said))
        ends.append(elapsed)
    if duration is None:
        return ends
    return [duration * (end / elapsed) if elapsed else duration for end in ends]


def _seconds_to_say(word: str) -> float:
    seconds = sum(each * len(compiled(pattern).findall(word)) for pattern, each in _PER_CHARACTER)
    is_whole_word = seconds and not compiled(_UNSPACED_LETTER).search(word)
    return seconds + _PER_WORD if is_whole_word else seconds


def _pause_after(word: str) -> float:
    ending = compiled(ALPHANUMERIC).split(word)[-1]
    return next((pause for pattern, pause in _PAUSES if compiled(pattern).search(ending)), 0.0)


def join_phrases(parts: Iterable[str]) -> str:
    """Join fragments of a transcript, with a space wherever the script would have one."""
    joined: list[str] = []
    for part in filter(None, map(str.strip, parts)):
        if joined and _needs_space(joined[-1], part):
            joined.append(" ")
        joined.append(part)
    return "".join(joined)


def _needs_space(left: str, right: str) -> bool:
    if compiled(_CLINGS).match(right):
        return False
    seam = left[-1] + right[0]
    return not compiled(_UNSPACED_SCRIPT).search(seam) or bool(re.search(f"[{HANGUL}]", seam))


_SYLLABLE = rf"(?=\w)[{UNSPACED}{HANGUL}]"
_UNIT = rf"{_SILENT}|(?P<unit>\d+|{_SYLLABLE}|(?:(?!{_SYLLABLE})[^\W\d_])+)"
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
        for token in filter(None, map(_fold, compiled(_SILENT).sub(" ", spoken).split())):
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
            attached = compiled(_ATTACHED).match(self._text, self._ends[cursor - 1])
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
