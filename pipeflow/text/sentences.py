"""Cutting streamed text into sentences."""

import re

import attrs

from pipeflow.text.patterns import TAG, UNFINISHED_TAG, compiled
from pipeflow.text.stops import STOPS, Stop

MAX_PIECE_LENGTH = 500

_BOUNDARY_MARKS = frozenset(STOPS + "\n")
_BOUNDARY_MARK = f"[{STOPS}\n]"
# Where to break text that has gone on too long, best first.
_FORCED_BREAKS = (r"[,;:،؛](?=\s)|[，、；：—]", r"\S(?=\s)", r"[\s\S](?=[\w<])")


@attrs.define(eq=False, repr=False)
class SentenceSplitter:
    """Takes text in chunks of any size and gives it back in sentences.

    The pieces join to exactly the input, and are the same however it was chunked. Whitespace
    between sentences leads the next piece. A line break ends a piece too, and none is longer
    than `MAX_PIECE_LENGTH`.
    """

    _held: str = attrs.field(default="", init=False)
    _scanned: int = attrs.field(default=0, init=False)  # no piece ends before this index
    _is_undecided: bool = attrs.field(default=False, init=False)  # about a stop at that index

    @property
    def at_possible_end(self) -> bool:
        """Whether the text ends in a stop that may well end a sentence, if nothing follows."""
        return self._is_undecided and Stop(self._held, self._scanned).could_end_text

    def feed(self, text: str) -> list[str]:
        """Add text, and return the sentences that it completes."""
        if not self._is_undecided:
            held = self._held + text
            if len(held) < MAX_PIECE_LENGTH and _BOUNDARY_MARKS.isdisjoint(text):
                self._held = held
                return []
            self._scanned = len(self._held)
        pieces = []
        taken = 0
        while taken < len(text):
            room = MAX_PIECE_LENGTH - len(self._held)
            self._held += text[taken : taken + room]
            taken += room
            while end := self._find_end():
                pieces.append(self._held[:end])
                self._held, self._scanned = self._held[end:], 0
        return pieces

    def flush(self) -> list[str]:
        """Return whatever is held, even if it is only whitespace, and start afresh."""
        held = self._held
        self.reset()
        return [held] if held else []

    def reset(self) -> None:
        """Discard whatever is held."""
        self._held, self._scanned, self._is_undecided = "", 0, False

    def _find_end(self) -> int:
        """Return the length of the first complete piece, or 0 if there is none yet."""
        held = self._held
        self._is_undecided = False
        while mark := compiled(_BOUNDARY_MARK).search(held, self._scanned):
            index = mark.start()
            if _inside_tag(held, index):
                self._scanned = index + 1
            elif mark[0] == "\n":
                if end := len(held[:index].rstrip()):
                    return end
                self._scanned = len(held) - len(held.lstrip())
            else:
                # A stop can't be judged until something follows it.
                stop = Stop(held, index) if index + 1 < len(held) else None
                if stop is None or (ends_sentence := stop.ends_sentence()) is None:
                    self._scanned, self._is_undecided = index, True
                    break
                if ends_sentence:
                    return stop.end
                self._scanned = stop.end
        if len(held) < MAX_PIECE_LENGTH:
            return 0
        return _forced_end(held)


def _inside_tag(text: str, index: int) -> bool:
    start = text.rfind("<", 0, index)
    return start >= 0 and bool(re.match(UNFINISHED_TAG, text[start:index]))


def _forced_end(text: str) -> int:
    # Only the later part is searched, so that each break makes real progress.
    masked = re.sub(rf"{TAG}|<[^<>]{{0,80}}\Z", lambda tag: "<".ljust(len(tag[0]), "/"), text)
    for pattern in _FORCED_BREAKS:
        if found := re.compile(rf"[\s\S]*(?:{pattern})").match(masked, len(text) // 3):
            return found.end()
    return len(text)
