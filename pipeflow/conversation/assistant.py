"""Stores what the caller heard of each reply."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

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
        self.answers = 0
        self._response: Message | None = None

    @cached_property
    def hearing(self) -> Hearing:
        return Hearing(self)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        heard = self.hearing.translate(frame, direction)
        for event in heard:
            if isinstance(event, TextFrame):
                await self._take_text(event)
            else:
                await self.store_reply()
                if isinstance(event, LLMFullResponseStartFrame):
                    self._response = event.message
        await super().process_frame(frame, direction)
        interrupted = any(isinstance(each, ReplyEndFrame) and each.interrupted for each in heard)
        for text in await self._announce():
            await self.emit_event("on_assistant_message", text, interrupted)

    async def store_reply(self) -> None:
        """Close the reply with what has been heard of it so far."""
        await self._turn.flush()
        self._response = None

    async def _store(self, parts: list[str]) -> None:
        # Words that lead up to a tool call are not yet the answer.
        self.answers += "tool_calls" not in (self._response or ())
        await super()._store(parts)

    def _add(self, text: str) -> Message:
        # A response that called tools is in the context already, ahead of their results.
        if self._response and "tool_calls" in self._response:
            earlier = self._response["content"] or ""
            self._response["content"] = f"{earlier} {text}".strip()
            return self._response
        return super()._add(text)

    async def _request_reply(self) -> None:
        await self.push_frame(LLMContextFrame(self._context), FrameDirection.UPSTREAM)
