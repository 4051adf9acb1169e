"""What to leave out of a request that a provider has refused, so that the call can go on."""

from collections.abc import Iterator
from typing import Any

from pipeflow.frames.messages import Message

UNREADABLE = {"type": "text", "text": "(A picture that could not be read.)"}
# A result is cut to this many characters.
KEPT = 2000
CUT = "\n(The rest was too long to show.)"

# Messages, each with the content to send in place of its own.
Changes = list[tuple[Message, Any]]


def lighter_contents(messages: list[Message]) -> Iterator[Changes]:
    """The likeliest cause first: the latest picture or long result, and then every one."""
    changes = [(each, content) for each in messages if (content := _lighter(each)) is not None]
    if changes:
        yield changes[-1:]
    if len(changes) > 1:
        yield changes


def _lighter(message: Message) -> Any:
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, str) and len(content) > KEPT + len(CUT):
        return content[:KEPT] + CUT
    if message["role"] not in ("user", "tool") or not isinstance(content, list):
        return None
    parts = [dict(UNREADABLE) if part["type"] == "image_url" else part for part in content]
    return None if parts == content else parts
