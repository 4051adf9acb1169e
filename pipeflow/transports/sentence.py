"""Which words of one spoken sentence lie before a given point of its audio."""

from collections import deque
from collections.abc import Iterator

from pipeflow.text.alignment import WordAligner
from pipeflow.text.words import estimate_word_ends, split_words


class SpokenSentence:
    """Times are seconds on the output's timeline. A word counts once all of it has played."""

    def __init__(self, text: str, start: float) -> None:
        self.is_open = True
        self._text = text
        self._taken = 0  # characters
        self._start = self.heard_until = start
        self._aligner: WordAligner | None = None
        self._words: deque[tuple[float, str]] = deque()

    @property
    def next_end(self) -> float | None:
        return self._words[0][0] if self._words else None

    @property
    def rest(self) -> str:
        """The text that has not been taken."""
        return self._text[self._taken :]

    def extend(self, text: str) -> None:
        self._text += text
        if self._aligner:
            self._aligner.extend(text)

    def add_timing(self, word: str, end: float) -> None:
        self._aligner = self._aligner or WordAligner(self._text)
        if text := self._aligner.advance(word):
            self._words.append((self._start + end, text))

    def close(self, end: float, *, complete: bool) -> None:
        """Its audio ends at `end`. If that is not `complete`, the last words have none."""
        self.is_open, length = False, end - self._start
        if self._aligner is None:
            self._words = self._estimated(length, complete)
        elif complete:
            rest = [(end, self._aligner.rest)] if self._aligner.rest else []
            self._words = deque([*((min(at, end), text) for at, text in self._words), *rest])
        self._words = deque(word for word in self._words if length and word[0] <= end + 1e-6)

    def take_words_before(self, position: float) -> Iterator[str]:
        while self._words and self._words[0][0] <= position:
            self.heard_until, word = self._words.popleft()
            self._taken += len(word)
            yield word

    def _estimated(self, length: float, complete: bool) -> deque[tuple[float, str]]:
        words = split_words(self._text)
        ends = estimate_word_ends(words, length if complete else None)
        if words and not complete and ends[-1] <= length:
            # Slower than usual, and still not finished: at least the last word is to come.
            words, ends = words[:-1], estimate_word_ends(words, length)[:-1]
        return deque((self._start + end, word) for end, word in zip(ends, words, strict=True))
