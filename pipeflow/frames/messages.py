"""The provider-neutral message format that frames and contexts carry."""

from typing import Any

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")


def checked_message(message: Message) -> Message:
    if not isinstance(message, dict):
        raise TypeError(f"a message is a dict with a role, not {type(message).__name__}")
    if "role" not in message:
        raise ValueError(f"a message needs a 'role', but this one has only {list(message)}")
    if message["role"] not in ROLES:
        raise ValueError(f"unknown message role {message['role']!r}: use one of {ROLES}")
    return message


def checked_messages(messages: list[Message]) -> list[Message]:
    if not isinstance(messages, list):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    for message in messages:
        checked_message(message)
    return messages


def text_of(message: Message) -> str:
    """The text of a message, whether its content is a string, a list of parts or missing."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return " ".join(part["text"] for part in content if part.get("type") == "text")
