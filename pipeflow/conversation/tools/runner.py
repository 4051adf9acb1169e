"""Runs the tools that an LLM calls, and gives every call exactly one result."""

import inspect
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from attrs import define, evolve, field, frozen

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.tools.calls import (
    RUNNING,
    ToolCall,
    answer_call,
    as_content,
    as_message_part,
    result_message,
)
from pipeflow.frames import FunctionCallInProgressFrame, FunctionCallResultFrame
from pipeflow.frames.messages import Message
from pipeflow.runtime.processor import FrameProcessor

__all__ = ["RegisteredTool", "ToolCall", "ToolRunner"]

CANCELLED = {"status": "cancelled", "note": "It was stopped, and may have had some effect."}
TIMED_OUT = {"error": "It timed out, so whether it took effect is unknown."}


@frozen
class RegisteredTool:
    function: Callable[..., Any]
    timeout: float
    cancel_on_interruption: bool

    def check(self, arguments: dict[str, Any]) -> None:
        with suppress(ValueError):  # some built-in functions have no signature to check against
            inspect.signature(self.function).bind(**arguments)


@define(eq=False)
class _Running:
    call: ToolCall
    tool: RegisteredTool | None
    context: LLMContext
    message: Message
    scope: trio.CancelScope = field(factory=trio.CancelScope)

    def store(self, result: Any) -> None:
        self.message["content"] = as_content(result)
        if not any(each is self.message for each in reversed(self.context.messages)):
            answer_call(self.context.messages, self.call, result)  # the messages were replaced


class ToolRunner:
    """A call and its result message enter the context together, and the result is filled in
    later. So the context is valid for a request at any moment, however the call ends.
    """

    def __init__(self, host: FrameProcessor, on_all_finished: Callable[[], None]) -> None:
        self.tools: dict[str, RegisteredTool] = {}
        self._host = host
        self._on_all_finished = on_all_finished
        self._running: list[_Running] = []
        self._ids = map("call_{}".format, itertools.count(1))

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def is_waiting_at_end_of(self, context: LLMContext) -> bool:
        """Whether the last thing to happen in `context` is a round that is still running."""
        for message in reversed(context.messages):
            if message["role"] != "tool":
                break
            if any(each.message == message for each in self._running):
                return True
        return False

    def start(self, context: LLMContext, response: Message, calls: list[ToolCall]) -> None:
        calls = [self._with_id(call, context) for call in calls]
        round_ = [
            _Running(call, self.tools.get(call.name), context, result_message(call, RUNNING))
            for call in calls
        ]
        response["tool_calls"] = [as_message_part(call) for call in calls]
        context.add_messages([response, *(each.message for each in round_)])
        self._running += round_
        unfinished = set(round_)
        for each in round_:
            self._host.start_task(self._run, each, unfinished)

    def _with_id(self, call: ToolCall, context: LLMContext) -> ToolCall:
        if call.id:
            return call
        # Counted rather than random, so that a test repeats exactly.
        used = {message.get("tool_call_id") for message in context.messages}
        return evolve(call, id=next(each for each in self._ids if each not in used))

    def interrupt(self) -> None:
        for each in self._running:
            if each.tool and each.tool.cancel_on_interruption:
                each.scope.cancel()

    def finish_within(self, seconds: float) -> None:
        for each in self._running:
            each.scope.deadline = min(each.scope.deadline, trio.current_time() + seconds)

    async def _run(self, running: _Running, unfinished: set[_Running]) -> None:
        call, host = running.call, self._host
        result: Any = CANCELLED
        try:
            with running.scope:
                await host.push_frame(
                    FunctionCallInProgressFrame(call.name, call.id, call.arguments)
                )
                result = await self._result_of(call, running.tool)
        finally:
            running.store(result)
            self._running.remove(running)
            unfinished.remove(running)
        if not unfinished:
            self._on_all_finished()
        await host.push_frame(
            FunctionCallResultFrame(call.name, call.id, call.arguments, result, applied=True)
        )
        await host.emit_event("on_tool_result", call, result)

    async def _result_of(self, call: ToolCall, tool: RegisteredTool | None) -> Any:
        if tool is None:
            return {"error": f"There is no tool named {call.name!r}."}
        try:
            tool.check(call.arguments)
        except TypeError as error:
            return {"error": f"Bad arguments: {error}."}
        try:
            with (
                self._host.working(has_own_timeout=math.isfinite(tool.timeout)),
                trio.move_on_after(tool.timeout),
            ):
                result = await _call(partial(tool.function, **call.arguments))
                as_content(result)  # a result that can't be stored is the tool's failure
                return result
        except Exception as error:
            # Its text may hold secrets, so it goes to the log and not to the model.
            await self._host.push_error(
                f"the tool {call.name} raised {type(error).__name__}", error
            )
            return {"error": "The tool failed."}
        return TIMED_OUT


async def _call(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function()
    result = await trio.to_thread.run_sync(lambda: [function()], abandon_on_cancel=True)
    return await result[0] if inspect.isawaitable(result[0]) else result[0]
