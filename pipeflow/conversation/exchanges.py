"""Divides a call into turns: what the caller said, and every reply heard until they spoke again.

No I/O and no clock: frames in, news out.

    the caller's words    begin a turn, dated from their sound, unless they carry on the last
                          ones and nothing has been heard in between
    a heard word          begins a turn only when none is open, as with a greeting
    a reply cut short     ends the turn, if any of that reply was heard

Words can arrive ahead of the news of what they interrupted, so they wait for that reply to end.
"""

from collections import deque
from collections.abc import Callable

from attrs import define, evolve, field, frozen

from pipeflow.conversation.turns import Turn
from pipeflow.frames import (
    Frame,
    InputTextRawFrame,
    ReplyEndFrame,
    TextFrame,
    TranscriptionMessage,
    UserStartedSpeakingFrame,
)
from pipeflow.text.words import join_phrases


@define(eq=False)
class Exchange:
    """One turn of the conversation."""

    number: int
    began: float
    is_callers: bool
    ended: float = 0.0
    was_interrupted: bool = False
    messages: list[TranscriptionMessage] = field(factory=list, repr=False)

    def text_of(self, role: str) -> str:
        return join_phrases(each.content for each in self.messages if each.role == role)


@frozen
class TurnStarted:
    turn: Exchange


@frozen
class TurnEnded:
    turn: Exchange


News = TurnStarted | TranscriptionMessage | TurnEnded


@frozen
class _Words:
    text: str
    began: float
    carry_on: bool
    after_reply: int


class Exchanges:
    """`floor` follows the caller's signals, with the settings of their aggregator."""

    def __init__(self, floor: Turn, tell: Callable[[News], None]) -> None:
        self._floor, self._tell = floor, tell
        self._turn: Exchange | None = None
        self._turns = self._replies_ended = 0
        self._last_end = float("-inf")
        self._sound_began: float | None = None
        self._had_words = self._in_reply = False
        self._typed_over_speech: list[_Words] = []
        self._waiting: deque[_Words] = deque()
        self._heard: list[str] = []

    def from_caller(self, frame: Frame, now: float, replies_pending: int) -> None:
        """Take words or a signal. `replies_pending` have begun, and their end is yet to come."""
        floor = self._floor
        self._catch_up(now)
        if isinstance(frame, UserStartedSpeakingFrame) and not floor.is_open:
            self._sound_began = now
        if not isinstance(frame, TextFrame):
            floor.note_signal(frame, now)
        elif text := frame.text.strip():
            is_typed = isinstance(frame, InputTextRawFrame)
            if is_typed:
                floor.got_typed_text()
            else:
                floor.got_words(now)
            words = _Words(
                text,
                now if self._sound_began is None else self._sound_began,
                self._had_words or floor.continues_last,
                self._replies_ended + replies_pending,
            )
            if is_typed and floor.awaits_transcript:
                self._typed_over_speech.append(words)
            else:
                self._had_words = True
                self._waiting.append(words)
        self._catch_up(now)

    def from_bot(self, heard: Frame, now: float) -> None:
        """Take one of the frames that `Hearing.translate` gives."""
        self._catch_up(now)
        if not isinstance(heard, TextFrame | ReplyEndFrame):
            self._store_reply()
            self._in_reply = True
        elif isinstance(heard, TextFrame):
            if heard.text.strip() and not self._turn:
                self._begin(now, is_callers=False)
            self._in_reply = True
            self._heard.append(heard.text)
        else:
            if self._turn and self._in_reply:
                self._turn.was_interrupted = heard.interrupted
            if self._store_reply() and heard.interrupted:
                self._end(now)
            self._in_reply = False
            self._replies_ended += 1
            self._catch_up(now)

    def close(self, now: float) -> None:
        for words in (*self._waiting, *self._typed_over_speech):
            self._store_words(words)
        self._waiting.clear()
        self._typed_over_speech.clear()
        self._end(now)

    def _catch_up(self, now: float) -> None:
        floor = self._floor
        is_over = floor.due is not None and floor.due <= now
        if self._typed_over_speech and (is_over or not floor.awaits_transcript):
            for words in self._typed_over_speech:
                self._waiting.append(evolve(words, carry_on=self._had_words))
                self._had_words = True
            self._typed_over_speech.clear()
        if is_over:
            floor.close(floor.due or now, had_words=self._had_words)
            self._had_words, self._sound_began = False, None
        while self._waiting and self._waiting[0].after_reply <= self._replies_ended:
            self._store_words(self._waiting.popleft())

    def _store_words(self, words: _Words) -> None:
        self._store_reply()
        if not (words.carry_on and self._turn and self._turn.messages[-1].role == "user"):
            self._end(words.began)
            self._begin(words.began, is_callers=True)
        self._store("user", words.text)

    def _store_reply(self) -> bool:
        text, self._heard = "".join(self._heard).strip(), []
        if text:
            self._store("assistant", text)
        return bool(text)

    def _store(self, role: str, text: str) -> None:
        assert self._turn is not None
        self._turn.messages.append(message := TranscriptionMessage(role, text))
        self._tell(message)

    def _begin(self, at: float, *, is_callers: bool) -> None:
        self._turns += 1
        self._turn = Exchange(self._turns, max(at, self._last_end), is_callers)
        self._tell(TurnStarted(self._turn))

    def _end(self, at: float) -> None:
        self._store_reply()
        if turn := self._turn:
            turn.ended = self._last_end = max(at, turn.began)
            self._turn = None
            self._tell(TurnEnded(turn))
