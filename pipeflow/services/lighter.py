"""What to leave out of a request that a provider has refused, so that the call can go on."""

from collections.abc import Iterator
from typing import Any

from pipeflow.frames.messages import Message

UNREADABLE = {"type": "text", "text": "(A picture that could not be read.)"}
# Text is cut to this many characters or, if that is not enough, a result to this few.
KEPT, LEAST_KEPT = 2000, 200
CUT = "\n(The rest was too long to show.)"

# Messages, each with the content to send in place of its own.
Changes = list[tuple[Message, Any]]


def lighter_contents(messages: list[Message]) -> Iterator[Changes]:
    """The likeliest cause first: the latest picture or long text, then all, then short results."""
    tried: Changes = []
    for kept, count in (KEPT, 1), (KEPT, len(messages)), (LEAST_KEPT, len(messages)):
        lighter = ((each, _lighter(each, kept)) for each in messages)
        changes = [(each, content) for each, content in lighter if content is not None][-count:]
        if changes != tried:
            yield (tried := changes)


def _lighter(message: Message, kept_of_result: int) -> Any:
    content = message.get("content")
    if message["role"] in ("user", "tool") and isinstance(content, str):
        kept = kept_of_result if message["role"] == "tool" else KEPT
        return content[:kept] + CUT if len(content) > kept + len(CUT) else None
    if message["role"] not in ("user", "tool") or not isinstance(content, list):
        return None
    parts = [dict(UNREADABLE) if part["type"] == "image_url" else part for part in content]
    return None if parts == content else parts
