"""Stores what the caller heard of each reply."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import ClassVar

import trio
from attrs import define

from pipeflow.conversation.aggregator import AggregatorParams, LLMContextAggregator
from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.hearing import Hearing
from pipeflow.frames import (
    Frame,
    FrameDirection,
    LLMContextFrame,
    LLMFullResponseStartFrame,
    ReplyEndFrame,
    TextFrame,
)
from pipeflow.frames.messages import Message
from pipeflow.runtime.processor import FrameProcessor


@define
class LLMAssistantAggregatorParams(AggregatorParams):
    """How the assistant aggregator joins and stores text."""


class LLMAssistantAggregator(LLMContextAggregator):
    """Goes after the output, or anywhere between the LLM and the output."""

    handles = (*LLMContextAggregator.handles, *Hearing.frame_types)
    role = "assistant"
    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "on_assistant_message": ("text", "interrupted")
    }

    def __init__(
        self,
        context: LLMContext | None = None,
        params: LLMAssistantAggregatorParams | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(context, params, name=name)
        self.replies_stored = 0
        self.request_reached_llm = False
        # The LLM's message for the response being heard, and for one whose turn has yet to come.
        self._response: Message | None = None
        self.next_response: Message | None = None
        self._was_interrupted = False
        self._events: list[tuple[str, bool]] = []
        self._closed_a_reply = trio.Event()

    @staticmethod
    def serving(context: LLMContext, neighbour: FrameProcessor) -> "LLMAssistantAggregator | None":
        """The one in `neighbour`'s pipeline that stores replies in `context`."""
        for each in neighbour.pipeline.processors if neighbour.pipeline else ():
            if isinstance(each, LLMAssistantAggregator) and each.context is context:
                return each
        return None

    @cached_property
    def _hearing(self) -> Hearing:
        return Hearing(self)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await self.hear(frame, direction)
        await super().process_frame(frame, direction)
        await self._announce()
        while self._events:
            await self.emit_event("on_assistant_message", *self._events.pop(0))

    async def hear(self, frame: Frame, direction: FrameDirection) -> None:
        """Store whatever `frame` tells of what the caller heard."""
        for heard in self._hearing.translate(frame, direction):
            self._was_interrupted = isinstance(heard, ReplyEndFrame) and heard.interrupted
            if isinstance(heard, TextFrame):
                await self._take_text(heard)
                continue
            await self._turn.flush()
            self._response = heard.message if isinstance(heard, LLMFullResponseStartFrame) else None
            if self._response is self.next_response:
                self.next_response = None
            self._closed_a_reply.set()
            self._closed_a_reply = trio.Event()

    async def wait_for_heard_words(self) -> None:
        """Wait until all that the caller has heard is in the context."""
        hearing = self._hearing
        await self._wait(lambda: hearing.is_up_to_date and not self._turn.items, hearing.path)

    async def wait_for_response(self, carriers: list[FrameProcessor]) -> None:
        """Wait until the latest response has been heard and stored."""
        await self._wait(lambda: not (self.next_response or self._response), carriers)

    async def _wait(self, is_done: Callable[[], bool], carriers: list[FrameProcessor]) -> None:
        """A stage may have swallowed the news, so also stop once its `carriers` are quiet."""
        if self.pipeline is None or is_done():
            return
        async with trio.open_nursery() as nursery:

            async def watch_replies() -> None:
                while not is_done():
                    await self._closed_a_reply.wait()
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch_replies)
            await self.pipeline.wait_until_quiet(carriers)
            nursery.cancel_scope.cancel()

    async def _store(self, parts: list[str]) -> None:
        if text := self._joined(parts):
            self.replies_stored += 1
            self._events.append((text, self._was_interrupted))
            if self._response and "tool_calls" not in self._response:
                self._response["content"] = text  # tells the LLM service that it was heard
        await super()._store(parts)

    def _add(self, text: str) -> Message:
        # A response that called tools is in the context already, ahead of their results.
        if self._response and "tool_calls" in self._response:
            earlier = self._response["content"] or ""
            self._response["content"] = f"{earlier} {text}".strip()
            return self._response
        messages, message = self._context.messages, super()._add(text)
        calls_at = len(messages) - 2
        while calls_at > 0 and messages[calls_at]["role"] == "tool":
            calls_at -= 1
        if calls_at >= 0 and messages[calls_at] is self.next_response:
            messages.insert(calls_at, messages.pop())  # this was heard before that response
        return message

    async def _request_reply(self) -> None:
        await self.push_frame(LLMContextFrame(self._context), FrameDirection.UPSTREAM)
