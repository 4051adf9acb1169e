"""Cutting streamed text into sentences."""

import re

import attrs

from pipeflow.text.patterns import STOPS, TAG, UNFINISHED_TAG, compiled
from pipeflow.text.stops import Stop
from pipeflow.text.tags import ends_inside_pair

MAX_PIECE_LENGTH = 500

# Thai and Lao have no stop. A space parts sentences, but also phrases and names, so it counts
# only after a polite ending or a long stretch. The letter after it is what shows it.
_THAI_INITIALS = "".join(
    chr(base + at) for base in (0xE00, 0xE80) for at in (*range(0x01, 0x2F), *range(0x40, 0x45))
)
_POLITE_ENDINGS = ("ค่ะ", "คะ", "ครับ", "จ้ะ", "จ้า", "ເຈົ້າ", "ເດີ")
_LONG_STRETCH = 60

_BOUNDARY_MARKS = frozenset(STOPS + "\n" + _THAI_INITIALS)
_BOUNDARY_MARK = f"[{STOPS}\n{_THAI_INITIALS}](?:(?<![{_THAI_INITIALS}])|(?<=[\u0e01-\u0ecd] .))"
# Where to break text that has gone on too long, best first.
_FORCED_BREAKS = (r"[,;:،؛](?=\s)|[，、；：—]", r"\S(?=\s)", r"[^\d.,](?=[\w<])")


@attrs.define(eq=False, repr=False)
class SentenceSplitter:
    """Takes text in chunks of any size and gives it back in sentences.

    The pieces join to exactly the input, and are the same however it was chunked. Whitespace
    between sentences leads the next piece. A line break ends a piece too, and none is longer
    than `MAX_PIECE_LENGTH`. Short of that, a pair of tags such as `<spell>` is not cut.
    """

    _held: str = attrs.field(default="", init=False)
    _scanned: int = attrs.field(default=0, init=False)  # no piece ends before this index
    _is_undecided: bool = attrs.field(default=False, init=False)  # about a stop at that index

    @property
    def at_possible_end(self) -> bool:
        """Whether the text ends in a stop that may well end a sentence, if nothing follows."""
        return self._is_undecided and Stop(self._held, self._scanned).could_end_text

    @property
    def may_go_on(self) -> bool:
        """Whether a cut at that stop could change what is said, as it would in "0.5"."""
        if not self._is_undecided:
            return False
        return Stop(self._held, self._scanned).may_be_inside_phrase or ends_inside_pair(self._held)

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
                if (end := len(held[:index].rstrip())) and not ends_inside_pair(held[:end]):
                    return end
                self._scanned = len(held) - len(held[index:].lstrip())
            elif mark[0] not in STOPS:
                before = held[: index - 1]
                is_over = before.endswith(_POLITE_ENDINGS) or index > _LONG_STRETCH
                if is_over and not ends_inside_pair(before):
                    return len(before)
                self._scanned = index + 1
            else:
                # A stop can't be judged until something follows it.
                stop = Stop(held, index) if index + 1 < len(held) else None
                if stop is None or (ends_sentence := stop.ends_sentence()) is None:
                    self._scanned, self._is_undecided = index, True
                    break
                if ends_sentence and not ends_inside_pair(held[: stop.end]):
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
