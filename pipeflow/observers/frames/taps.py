"""Follows what frames don't show: each attempt at a request, each tool's run, and holds.

Methods are wrapped on this call's own stages, so a call that isn't recorded pays nothing.
Services are known by what they offer, since observers and services don't import each other.
"""

import itertools
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio

from pipeflow.conversation.floor import Draft, Floor
from pipeflow.conversation.hearing import ReplyOutput
from pipeflow.conversation.summaries import ContextSummarizer
from pipeflow.conversation.tools.calls import ToolCall, as_content
from pipeflow.frames.messages import Message, text_of
from pipeflow.observers.frames.lines import (
    Began,
    Called,
    Ended,
    Gave,
    Line,
    Noted,
    Returned,
    Role,
    Stage,
    Trouble,
    as_json,
)
from pipeflow.runtime.processor import FrameProcessor

_ROLES: dict[str, Role] = {
    "push_audio": "input",
    "push_transcript": "stt",
    "wasted_requests": "user",
    "synthesize": "tts",
    "take_over_from": "llm",
}


def stage_of(processor: FrameProcessor) -> Stage:
    roles = (role for method, role in _ROLES.items() if hasattr(processor, method))
    role: Role = next(roles, "other")
    if isinstance(processor, ReplyOutput | ContextSummarizer):
        role = "output" if isinstance(processor, ReplyOutput) else "summarizer"
    if role == "llm" and not processor.allows_pauses:
        role = "realtime"
    if role == "tts" and (by_word := getattr(processor, "by_word", None)) is not None:
        return Stage(processor.name, role, "words" if by_word else "stream")
    return Stage(processor.name, role)


def question_in(messages: list[Message]) -> str:
    """The caller's latest words, and how many messages have come since."""
    for since, message in enumerate(reversed(messages)):
        if message["role"] == "user":
            return text_of(message)[-200:] + (f" (+{since})" if since else "")
    return ""


def signature_of(call: ToolCall) -> str:
    return f"{call.name}({json.dumps(as_json(call.arguments), ensure_ascii=False)[1:-1]})"


class Taps:
    def __init__(self, write: Callable[[Line], None], now: Callable[[], float]) -> None:
        self._write, self._now = write, now
        self._ids = itertools.count(1)
        self._requests: dict[trio.lowlevel.Task, int] = {}
        self._tools: dict[object, int] = {}

    @property
    def current_request(self) -> int | None:
        if self._requests and trio.lowlevel.in_trio_task():
            return self._requests.get(trio.lowlevel.current_task())
        return None

    def attach(self, number: int, processor: Any, role: Role) -> None:
        if role == "llm":
            _wrap(processor, "_attempt", self._llm_attempt, number, processor)
        if role in ("llm", "realtime"):
            _wrap(processor._runner, "_result_of", self._tool, number)
            _wrap(processor._runner, "_say", self._tool_says)
        elif role == "tts":
            _wrap(processor, "_attempt", self._tts_attempt, number, processor)
        elif role == "user":
            _wrap(processor._judge, "_ask", self._verdict, number)
            _wrap(processor._judge, "_tell", self._judged)
        elif role == "summarizer":
            _wrap(processor, "_summarize_oldest", self._summary, number)
            _wrap(processor, "_replace", self._summarized)

    def attach_floor(self, floor: Floor) -> None:
        _wrap(floor, "hold", self._holding, "hold")
        _wrap(floor, "release", self._holding, "release")

    def follow_draft(self, draft: Draft) -> None:
        draft.on_confirm.append(lambda: self._write(Noted(self._now(), "draft_confirmed")))
        draft.on_discard.append(lambda: self._write(Noted(self._now(), "draft_discarded")))

    def _holding(self, what: Any, change: Callable[[object], None], holder: object) -> None:
        if not isinstance(holder, Draft):
            self._write(Noted(self._now(), what))
        change(holder)

    @contextmanager
    def _request(self, stage: int, operation: Any, asked: Callable[[], str]) -> Iterator[int]:
        task, first = trio.lowlevel.current_task(), asked()
        id = self._requests[task] = next(self._ids)
        self._write(Began(self._now(), id, stage, operation, first))
        was_cut, trouble = True, None
        try:
            yield id
            was_cut = False
        except Exception as error:
            was_cut, trouble = False, _trouble_of(error)
            raise
        finally:
            del self._requests[task]
            grown = asked() if asked() != first else None
            self._write(Ended(self._now(), id, was_cut, trouble, grown))

    async def _llm_attempt(
        self, stage: int, llm: Any, attempt: Any, request: Any, call: object, measures: bool
    ) -> Any:
        if not measures:  # no part of the conversation
            return await attempt(request, call, measures)
        question = question_in(llm._context.messages)
        with self._request(stage, "llm", lambda: question) as id:
            return await attempt(_Overheard(request, partial(self._wrote, id)), call, measures)

    def _wrote(self, id: int, piece: object) -> None:
        if isinstance(piece, ToolCall):
            arguments, extra = as_json(piece.arguments), as_json(piece.extra)
            call = Called(piece.name, arguments, piece.id, piece.is_garbled, extra)
            self._write(Gave(self._now(), id, call=call))
        elif isinstance(piece, str):
            self._write(Gave(self._now(), id, text=piece))

    async def _tts_attempt(
        self, stage: int, tts: Any, attempt: Any, request: Any, call: object, measures: bool
    ) -> Any:
        if not measures:  # it only fills the cache
            return await attempt(request, call, measures)
        with self._request(stage, "tts", lambda: request._utterance.text) as id:
            return await attempt(_Overheard(request, partial(self._spoke, id, tts)), call, measures)

    def _spoke(self, id: int, tts: Any, sound: Any) -> None:
        if isinstance(sound, bytes | bytearray | memoryview):
            self._write(Gave(self._now(), id, audio=len(sound) / 2 / tts.sample_rate))
        else:
            self._write(Gave(self._now(), id, word=(sound.word, float(sound.end))))

    async def _tool(self, stage: int, run: Callable[[Any], Awaitable[Any]], running: Any) -> Any:
        signature = signature_of(running.call)
        with self._request(stage, "tool", lambda: signature) as self._tools[running]:
            try:
                result = await run(running)
            finally:
                id = self._tools.pop(running)
            wishes, tools = running.wishes, running.wishes.tools
            names = tools and [t["function"]["name"] for t in tools if t["type"] == "function"]
            returned = Returned(
                as_json(json.loads(as_content([result]))[0]),
                *(wishes.skips_follow_up, wishes.end_reason, wishes.instructions, names),
            )
            self._write(Gave(self._now(), id, returned=returned))
            return result

    async def _tool_says(self, say: Any, running: object, text: str) -> Any:
        if id := self._tools.get(running):
            self._write(Gave(self._now(), id, text=text))
        return await say(running, text)

    async def _verdict(self, stage: int, ask: Any, text: str, audio: bytes) -> None:
        with self._request(stage, "verdict", lambda: text):
            await ask(text, audio)

    def _judged(self, tell: Callable[[str, bool], None], text: str, is_finished: bool) -> None:
        if id := self.current_request:
            self._write(Gave(self._now(), id, is_finished=is_finished))
        tell(text, is_finished)

    async def _summary(self, stage: int, summarize: Callable[[], Awaitable[bool]]) -> bool:
        with self._request(stage, "summary", str):
            return await summarize()

    def _summarized(self, replace: Any, earlier: str, old: object, summary: str) -> Any:
        self._wrote(self._requests[trio.lowlevel.current_task()], summary)
        return replace(earlier, old, summary)


class _Overheard:
    """A service's request, with a listener to its results."""

    def __init__(self, request: Any, listener: Callable[[Any], None]) -> None:
        self._request, self._listener = request, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    async def take(self, result: object) -> None:
        self._listener(result)
        await self._request.take(result)


def _wrap(owner: object, method: str, wrapper: Callable[..., Any], *arguments: Any) -> None:
    setattr(owner, method, partial(wrapper, *arguments, getattr(owner, method)))


def _trouble_of(error: Any) -> Trouble:
    """Only a `ServiceError` has had keys taken out of its text."""
    if any(each.__module__ == "pipeflow.services.requests" for each in type(error).__mro__):
        return Trouble(str(error), bool(error.fatal), bool(error.transient), error.retry_after)
    return Trouble(f"the provider raised {type(error).__name__}")
