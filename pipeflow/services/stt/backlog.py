"""The audio that has no final transcript yet, which a new connection must be given again."""

from collections import deque
from enum import Enum, auto
from itertools import islice


class Signal(Enum):
    """Among the audio: where the caller began to speak, and where they paused."""

    SPEAKING = auto()
    PAUSED = auto()


class Backlog:
    """Positions are bytes from the start of the current connection's audio."""

    def __init__(self) -> None:
        self._items: deque[bytes | Signal] = deque()
        self._begins_in_speech = False
        self.start = self.end = self.last_pause = 0

    def add(self, item: bytes | Signal) -> None:
        self._items.append(item)
        self.end += len(item) if isinstance(item, bytes) else 0
        if item is Signal.PAUSED:
            self.last_pause = self.end

    def drop_before(self, position: int) -> None:
        items = self._items
        while items and self.start < position:
            item = items.popleft()
            if isinstance(item, Signal):
                self._begins_in_speech = item is Signal.SPEAKING
                continue
            if rest := item[position - self.start :]:
                items.appendleft(rest)
            self.start += len(item) - len(rest)

    def drop_all_but(self, count: int) -> None:
        """Keep the newest `count` chunks."""
        chunks = (each for each in reversed(self._items) if isinstance(each, bytes))
        self.drop_before(self.end - sum(map(len, islice(chunks, count))))

    def contents(self) -> list[bytes | Signal]:
        return [*[Signal.SPEAKING] * self._begins_in_speech, *self._items]
