"""The conversation so far, in a form that suits any provider."""

from copy import copy
from typing import Any, TypeVar

from attrs import define, field

from pipeflow.frames.llm import (
    LLMMessagesAppendFrame,
    LLMMessagesUpdateFrame,
    LLMSetToolsFrame,
    LLMUpdateSettingsFrame,
)
from pipeflow.frames.messages import Message, checked_message, checked_messages

Tool = dict[str, Any]

ContextChange = (
    LLMMessagesAppendFrame | LLMMessagesUpdateFrame | LLMSetToolsFrame | LLMUpdateSettingsFrame
)
Change = TypeVar("Change", bound=ContextChange)


def _messages(messages: list[Message] | None) -> list[Message]:
    return [] if messages is None else checked_messages(messages)


def _tools(tools: list[Tool] | None) -> list[Tool]:
    return list(tools or ())


def _settings(settings: dict[str, Any] | None) -> dict[str, Any]:
    return dict(settings or {})


@define(eq=False, slots=False)
class LLMContext:
    """Messages, tools and settings. The list given as `messages` is used, not copied."""

    messages: list[Message] = field(
        default=None, converter=_messages, repr=lambda messages: f"<{len(messages)}>"
    )
    tools: list[Tool] = field(default=None, converter=_tools, repr=lambda tools: f"<{len(tools)}>")
    settings: dict[str, Any] = field(default=None, converter=_settings)

    def add_message(self, message: Message) -> None:
        self.messages.append(checked_message(message))

    def add_messages(self, messages: list[Message]) -> None:
        self.messages.extend(checked_messages(messages))

    def get_messages(self) -> list[Message]:
        return self.messages

    def set_messages(self, messages: list[Message]) -> None:
        self.messages[:] = checked_messages(messages)

    def get_tools(self) -> list[Tool]:
        return self.tools

    def set_tools(self, tools: list[Tool]) -> None:
        self.tools = tools

    def get_settings(self) -> dict[str, Any]:
        return self.settings

    def update_settings(self, settings: dict[str, Any]) -> None:
        self.settings.update(settings)

    def apply(self, frame: Change) -> Change:
        """Make the change that `frame` asks for, and return its copy marked as applied."""
        change: ContextChange = frame
        match change:
            case LLMMessagesAppendFrame():
                self.add_messages(change.messages)
            case LLMMessagesUpdateFrame():
                self.set_messages(change.messages)
            case LLMSetToolsFrame():
                self.set_tools(change.tools)
            case LLMUpdateSettingsFrame():
                self.update_settings(change.settings)
            case _:
                raise TypeError(f"{type(frame).__name__} is not a frame that changes a context")
        applied = copy(frame)
        applied.applied = True
        return applied
