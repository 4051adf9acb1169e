"""Tells a transcript that was sent twice from words that were said twice. No I/O and no clock."""

from collections import OrderedDict

from pipeflow.text.intent import is_short_answer, plain_words

# Seconds for which a transcript may come again. After a sound, saying it again would make another.
WITHIN, WITHIN_OF_A_SOUND = 2.0, 5.0
# Nobody says a word in less.
QUICKEST_WORD = 0.2


class Repeats:
    """In doubt, words were said twice: a doubled phrase does less harm than a lost one."""

    def __init__(self) -> None:
        self._came_at: OrderedDict[str, float] = OrderedDict()  # oldest first
        # Most sounds have one transcript, so the first is not read until there is another.
        self._first: tuple[str, float] | None = None
        self._sounds_untold = 0
        self._within = WITHIN

    def note_sound(self, *, begins_turn: bool) -> None:
        self._came_at.clear()
        self._first = None
        self._sounds_untold = 1 if begins_turn else self._sounds_untold + 1
        self._within = WITHIN_OF_A_SOUND

    def is_repeat(self, text: str, now: float, *, sounded_until: float, in_turn: bool) -> bool:
        was_due = self._sounds_untold > 0
        self._sounds_untold -= was_due
        if self._first is None:
            self._first = text, now
            return False
        if not self._came_at:
            self._came_at[" ".join(plain_words(self._first[0]))] = self._first[1]
        words = plain_words(text)
        phrase = " ".join(words)
        # A single word can be too faint for voice detection, and digits do come in pairs.
        is_single = len(words) == 1 or "".join(words).isdigit()
        while self._came_at and now > next(iter(self._came_at.values())) + self._within:
            self._came_at.popitem(last=False)
        earlier, self._came_at[phrase] = self._came_at.pop(phrase, None), now
        if earlier is None or was_due or sounded_until >= earlier + QUICKEST_WORD * len(words):
            return False
        if is_single:
            return now <= earlier + WITHIN and (not in_turn or is_short_answer(text))
        return True
