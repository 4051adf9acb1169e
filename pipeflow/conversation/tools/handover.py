"""Replaces a context's instructions, and keeps the records that other stages put among them."""

import re

from pipeflow.conversation.cutting import count_instructions
from pipeflow.conversation.summaries import SUMMARY
from pipeflow.frames.messages import Message, text_of

# As `pipeflow.memory` writes it, with any gap before it.
MEMORY_BLOCK = re.compile(r"(?:\n\n)?<caller_memory>\n[^<]*\n</caller_memory>")


def replace_instructions(messages: list[Message], instructions: str) -> None:
    count = count_instructions(messages)
    old = "\n".join(map(text_of, messages[:count]))
    first = "\n\n".join([instructions, *map(str.strip, MEMORY_BLOCK.findall(old))])
    role = messages[0]["role"] if count else "system"
    summaries = ({"role": "system", "content": each[0]} for each in SUMMARY.finditer(old))
    messages[:count] = [{"role": role, "content": first}, *summaries]
