"""Keeps a long call from storing, and resending, every picture that it has had."""

from pipeflow.frames.messages import Message

FORGOTTEN = "(An earlier picture, which is no longer shown.)"


def forget_old_pictures(messages: list[Message], keep: int, *, spare_unanswered: bool) -> None:
    """Put a note in place of all but the last `keep`. Pictures in instructions stay."""
    is_spared = spare_unanswered
    for message in reversed(messages):
        role, content = message["role"], message.get("content")
        is_spared &= role != "assistant"
        if role not in ("user", "tool") or not isinstance(content, list):
            continue
        parts = list(content)  # a request under way may hold the old list
        for index in reversed(range(len(parts))):
            if parts[index]["type"] == "image_url":
                keep -= 1
                if keep < 0 and not is_spared:
                    parts[index] = {"type": "text", "text": FORGOTTEN}
                    message["content"] = parts
