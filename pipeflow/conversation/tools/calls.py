"""How tool calls are kept in a context: a message with the calls, then a result for each."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterator, Set, ValuesView
from contextlib import suppress
from datetime import date, time
from enum import Enum
from types import NoneType
from typing import Any, Self

from attrs import field, fields, frozen, has

from pipeflow.frames.messages import Message
from pipeflow.text.json_text import parse_json

RUNNING = {"status": "running", "note": "No result yet. Do not call it again."}


@frozen
class ToolCall:
    """An LLM's request to run a tool. Without an `id`, it is given one."""

    name: str
    arguments: dict[str, Any] = field(factory=dict)
    id: str = field(default="", eq=False)
    # The model's arguments were not a JSON object, so the tool must not run.
    is_garbled: bool = field(default=False, kw_only=True)
    # Stored with the call, for a provider that must be shown it again.
    extra: dict[str, Any] = field(factory=dict, eq=False, kw_only=True)

    @classmethod
    def from_json(cls, name: str, arguments: str, id: str = "") -> Self:
        with suppress(ValueError):
            if isinstance(parsed := parse_json(arguments.strip() or "{}"), dict):
                return cls(name, parsed, id)
        return cls(name, {}, id, is_garbled=True)


_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_SCALARS = {str, int, bool, NoneType}


def as_content(result: Any) -> str:
    plain = result if type(result) is str else _plain(result)
    return plain if isinstance(plain, str) else _as_json(plain)


def _plain(value: Any) -> Any:
    """A result in JSON's own types. What a class hides from its repr, it hides from the model."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if hasattr(type(value), "keys") and hasattr(value, "__getitem__"):  # database rows too
        return {as_content(key): _plain(item) for key, item in dict(value).items()}
    if isinstance(value, Iterator):  # reading it here could block every call, or never end
        raise TypeError(f"a tool's result can't hold a {type(value).__name__}: make a list of it")
    if isinstance(value, list | tuple | deque | ValuesView):
        return [_plain(each) for each in value]
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=str)  # so that a test repeats exactly
    kind: Any = type(value)
    if has(kind) or dataclasses.is_dataclass(kind):
        parts = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else fields(kind)
        shown = (each.name for each in parts if each.repr and not each.name.startswith("_"))
        return {name: _plain(getattr(value, name)) for name in shown}
    return value.isoformat() if isinstance(value, date | time) else str(value)


RUNNING_CONTENT = as_content(RUNNING)


def as_message_part(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": _as_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function, **call.extra}


def result_message(call: ToolCall, result: Any) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": as_content(result)}


def is_running(message: Message) -> bool:
    return message["role"] == "tool" and message.get("content") == RUNNING_CONTENT


def answer_call(messages: list[Message], call: ToolCall, result: Any) -> bool:
    """Make `result` the one result of `call`, or return False if `messages` lack that call.

    It goes by id, since the messages may have been replaced with copies since the call was made.
    """
    for position in reversed(range(len(messages))):
        for part in messages[position].get("tool_calls") or ():
            if part["id"] == call.id:
                return _answer(messages, position + 1, call, result, part == as_message_part(call))
    return False


def _answer(messages: list[Message], at: int, call: ToolCall, result: Any, is_same: bool) -> bool:
    while at < len(messages) and messages[at]["role"] == "tool":
        if messages[at]["tool_call_id"] == call.id:
            if not (is_same or is_running(messages[at])):
                return False  # an earlier call, whose id the model has used again
            messages[at]["content"] = as_content(result)
            return True
        at += 1
    messages.insert(at, result_message(call, result))
    return True
