"""Turns what the caller says into one message and one request for each turn."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import trio
from attrs import define, field
from attrs.validators import ge

from pipeflow.channels import Gate, Sink
from pipeflow.conversation.aggregator import AggregatorParams, LLMContextAggregator
from pipeflow.conversation.assistant import LLMAssistantAggregator
from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.pictures import forget_old_pictures
from pipeflow.conversation.turns import SIGNALS, Turn
from pipeflow.frames import (
    CancelFrame,
    EndFrame,
    Frame,
    FrameDirection,
    InputImageRawFrame,
    InputTextRawFrame,
    InterruptionFrame,
    LLMContextFrame,
    LLMResumeFrame,
    LLMTextFrame,
    TextFrame,
    TTSTextFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    UserTextFrame,
)
from pipeflow.frames.messages import Message, image_message, image_type
from pipeflow.runtime.timer import Timer
from pipeflow.text.words import join_phrases

# The longest that a turn waits for the interrupted reply before it to be stored.
SETTLE_LIMIT = 10.0


@define
class LLMUserAggregatorParams(AggregatorParams):
    """How the user aggregator stores text, and when it takes a turn to be over."""

    # Seconds from user-stopped, which itself comes after the voice detector's own pause.
    end_of_turn_silence: float = field(default=0.3, validator=ge(0))
    # How long speech that has had no final transcript may keep the turn waiting for one.
    transcript_timeout: float = field(default=1.0, validator=ge(0))
    # How many of the latest pictures the context keeps. A note takes the place of each older one.
    recent_pictures: int = field(default=3, validator=ge(1))


class LLMUserAggregator(LLMContextAggregator):
    """Interrupts the bot when a turn begins; stores the turn and asks for a reply when it ends."""

    handles = (
        *(*LLMContextAggregator.handles, *SIGNALS),
        *(TextFrame, LLMContextFrame, InputImageRawFrame),
    )
    takes_text_as_input = True
    params_type = LLMUserAggregatorParams
    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {"on_user_message": ("text",)}

    def __init__(
        self,
        context: LLMContext | None = None,
        params: LLMUserAggregatorParams | None = None,
        *,
        name: str | None = None,
    ) -> None:
        params = params or LLMUserAggregatorParams()
        super().__init__(context, params, name=name)
        self._state = Turn(params.end_of_turn_silence, params.transcript_timeout)
        self._timer = Timer(self, self._end_turn, awaits_input=True)
        self._may_answer = True
        self._was_sent = False
        self._interrupted_for: tuple[Frame, set[int]] | None = None
        self._had_words = self._has_whole_phrases = False
        self._typed_over_speech: Gate[TextFrame] = Gate(Sink(self._take_text))
        self._last_message: Message | None = None
        self._replies_when_asked: int | None = None
        self._recent_pictures = params.recent_pictures
        # They wait for a turn, to follow the reply under way. With each: whether it came in one.
        self._pictures: deque[tuple[bytes, bool]] = deque(maxlen=params.recent_pictures)

    @cached_property
    def _assistant(self) -> LLMAssistantAggregator | None:
        return LLMAssistantAggregator.serving(self._context, self)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        for listener in self.listeners:
            listener(frame, direction)
        if isinstance(frame, EndFrame | CancelFrame):
            await self._store_unfinished_turn(frame)
        elif direction is FrameDirection.UPSTREAM or isinstance(frame, LLMTextFrame | TTSTextFrame):
            await super().process_frame(frame, direction)
        elif isinstance(frame, TextFrame):
            await self._take_words(frame)
        elif self._state.note_signal(frame, self._now()):
            await self._act_on_signal(frame)
        else:
            if isinstance(frame, LLMContextFrame):
                self._note_request()
            elif isinstance(frame, InputImageRawFrame) and image_type(frame.image):
                self._pictures.append((frame.image, self._state.is_open))
            await super().process_frame(frame, direction)

    async def _act_on_signal(self, frame: Frame) -> None:
        if isinstance(frame, UserStartedSpeakingFrame):
            await self._interrupt(frame)
        elif isinstance(frame, UserStoppedSpeakingFrame):
            self._may_answer = not self.is_ending
        self._schedule_end()
        await self._take_typed_over_speech()
        await self.push_frame(frame)
        if self.pipeline is None and isinstance(frame, UserStoppedSpeakingFrame):
            await self._end_turn()  # no timer fires outside a pipeline

    async def _interrupt(self, cause: Frame) -> None:
        """Once for each cause: a second, from another branch, would drop the first's request."""
        for each in self.pipeline.processors if self.pipeline else ():
            if isinstance(each, LLMUserAggregator) and each._interrupted_for:
                frame, served = each._interrupted_for
                if frame is cause and id(self) not in served:
                    return served.add(id(self))
        self._interrupted_for = (cause, {id(self)})
        await self.push_frame(InterruptionFrame())

    async def _take_words(self, frame: TextFrame) -> None:
        if not frame.text.strip():
            if self._turn.items:
                self._accumulate_text(frame.text)
            return
        self._has_whole_phrases |= isinstance(frame, UserTextFrame)
        was_open = self._state.is_open
        if isinstance(frame, InputTextRawFrame):
            if self._state.awaits_transcript:
                return await self._typed_over_speech.send(frame)
            self._state.got_typed_text()
        else:
            self._state.got_words(self._now())
        if not was_open:
            if not self._state.continues_last:
                self._may_answer = not self.is_ending
            await self._interrupt(frame)
        if not self._params.accumulate_text_parts:
            await self._let_reply_settle()
        await self._take_text(frame)
        await self._take_typed_over_speech()
        if isinstance(frame, InputTextRawFrame) and not was_open:
            await self._end_turn()
        else:
            self._schedule_end()

    async def _take_typed_over_speech(self, *, at_once: bool = False) -> None:
        """Typed text arrives at once, so it waits for the words that were spoken before it."""
        if at_once or not self._state.awaits_transcript:
            await self._typed_over_speech.flush()

    def _schedule_end(self) -> None:
        if (due := self._state.due) is None:
            self._timer.cancel()
        else:
            self._timer.set(due - self._now())

    async def _end_turn(self) -> None:
        await self._let_reply_settle()
        if self._is_due():
            await self._take_typed_over_speech(at_once=True)
            await self._turn.flush()
        if not self._is_due():
            return  # the caller went on during one of those two waits
        had_words, self._had_words = self._had_words, False
        self._has_whole_phrases = False
        self._store_pictures()
        self._state.close(self._now(), had_words=had_words)
        texts = await self._announce()
        if self._may_answer:
            await (self._request_reply() if had_words else self._recover_reply())
        for text in texts:
            await self.emit_event("on_user_message", text)

    def _is_due(self) -> bool:
        due = self._state.due
        return self.pipeline is None or (due is not None and due <= self._now() + 1e-9)

    async def _let_reply_settle(self) -> None:
        if self._assistant:
            with trio.move_on_after(SETTLE_LIMIT):
                await self._assistant.wait_for_heard_words()

    async def _store_unfinished_turn(self, ending: Frame) -> None:
        if self._assistant:  # it goes first, and on cancellation stages stop in no fixed order
            await self._assistant.hear(ending, FrameDirection.DOWNSTREAM)
        await self._take_typed_over_speech(at_once=True)
        await self._turn.flush()
        self._store_pictures()
        for text in await self._announce():
            await self.emit_event("on_user_message", text)

    async def _request_reply(self, *, is_repeat: bool = False) -> None:
        if self._pictures and not self._state.is_open:
            self._store_pictures()
            await self._announce()
        self._note_request()
        self._was_sent = not self._state.is_open  # otherwise the end of the turn will ask
        if self._was_sent:
            self._forget_old_pictures(spare_unanswered=True)
            await self.push_frame(LLMContextFrame(self._context, is_repeat=is_repeat))

    def _note_request(self) -> None:
        if self._assistant:
            self._replies_when_asked = self._assistant.replies_stored
            self._assistant.request_reached_llm = False

    async def _recover_reply(self) -> None:
        """A cough makes no turn, but it must not cost the caller the answer that it held up."""
        if self._assistant and self._assistant.replies_stored == self._replies_when_asked:
            await self._request_reply(is_repeat=self._was_sent)
        elif self._assistant and self._replies_when_asked is not None:
            await self.push_frame(LLMResumeFrame(not self._assistant.request_reached_llm))

    def _joined(self, parts: list[str]) -> str:
        # A stage may have made plain text of transcripts, which bring no spaces between them.
        if self._has_whole_phrases or all(part == part.strip() for part in parts):
            return join_phrases(parts)
        return super()._joined(parts)

    async def _store(self, parts: list[str]) -> None:
        self._had_words = self._had_words or bool(self._joined(parts))
        self._store_pictures(before_words=True)
        await super()._store(parts)

    def _store_pictures(self, *, before_words: bool = False) -> None:
        while self._pictures and not (before_words and self._pictures[0][1]):
            message = image_message(self._pictures.popleft()[0])
            self._context.add_message(message)
            self._stored.append(("", [message]))
            self._forget_old_pictures(spare_unanswered=False)

    def _forget_old_pictures(self, *, spare_unanswered: bool) -> None:
        messages, keep = self._context.messages, self._recent_pictures
        forget_old_pictures(messages, keep, spare_unanswered=spare_unanswered)

    async def _announce(self) -> list[str]:
        return [text for text in await super()._announce() if text]

    def _add(self, text: str) -> Message:
        if self._state.continues_last and self._context.messages[-1:] == [self._last_message]:
            last = self._last_message = self._context.messages[-1]  # by now it may be a copy
            last["content"] = join_phrases([last["content"], text])
            return {"role": self.role, "content": text}
        self._last_message = super()._add(text)
        return self._last_message

    def _now(self) -> float:
        return trio.current_time() if self.pipeline else 0.0  # there may be no trio run
