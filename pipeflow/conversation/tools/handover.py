"""Replaces a context's instructions, and keeps the records that other stages put among them."""

import re

from pipeflow.conversation.cutting import count_instructions
from pipeflow.conversation.summaries import HEADING
from pipeflow.frames.messages import Message, text_of

_SUMMARY = re.compile(rf'^{re.escape(HEADING)}\n".*"$', re.MULTILINE)
_MEMORY = re.compile(r"<caller_memory>\n[^<]*\n</caller_memory>")


def replace_instructions(messages: list[Message], instructions: str) -> None:
    count = count_instructions(messages)
    old = "\n".join(map(text_of, messages[:count]))
    first = "\n\n".join([instructions, *_MEMORY.findall(old)])
    role = messages[0]["role"] if count else "system"
    summaries = ({"role": "system", "content": each} for each in _SUMMARY.findall(old))
    messages[:count] = [{"role": role, "content": first}, *summaries]
