"""The base class of language models."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, get_args

from pipeflow.conversation.assistant import LLMAssistantAggregator
from pipeflow.conversation.context import ContextChange, LLMContext
from pipeflow.conversation.tools.runner import RegisteredTool, ToolCall, ToolRunner
from pipeflow.frames import (
    Frame,
    FrameDirection,
    HangUpFrame,
    InterruptionFrame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMResumeFrame,
    LLMRunFrame,
    LLMTextFrame,
)
from pipeflow.frames.messages import Message
from pipeflow.runtime.errors import not_a
from pipeflow.runtime.timer import Timer
from pipeflow.services.base import Service
from pipeflow.services.requests import Request, Results, ServiceError, TokenUsage

__all__ = ["LLMService", "TokenUsage", "ToolCall"]


class LLMService(Service):
    """A provider writes `generate`. Streaming, interruption and tool rounds are done here."""

    operation = "chat"
    handles = (LLMContextFrame, LLMResumeFrame, LLMRunFrame, *get_args(ContextChange))
    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "on_request": ("context",),
        "on_tool_result": ("call", "result"),
    }

    def __init__(
        self, *, max_tool_rounds: int = 8, tool_time_after_hang_up: float = 10.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.max_tool_rounds = max_tool_rounds
        self.tool_time_after_hang_up = tool_time_after_hang_up
        self._runner = ToolRunner(self, self._schedule_follow_up)
        self._follow_up = Timer(self, self._reply, interruptible=True)
        self._rounds = 0
        self._context: LLMContext | None = None  # that of the latest request
        self._own_context: LLMContext | None = None
        # After an interruption the caller has the floor, and their turn's request will carry any
        # results that come in meanwhile.
        self._has_floor = False
        self._last_response: Message | None = None
        self._was_generated_whole = self._has_untold_results = False

    def generate(self, context: LLMContext) -> Results[str | ToolCall]:
        """Yield the response's text, piece by piece, its tool calls, and any count of tokens."""
        raise NotImplementedError(f"{self.name} must define generate()")

    def set_context(self, context: LLMContext) -> None:
        """Answer `LLMRunFrame`s from `context`, and apply to it any change that arrives undone."""
        if not isinstance(context, LLMContext):
            raise TypeError(not_a("an LLMContext", context))
        self._own_context = context

    async def complete(self, context: LLMContext) -> str:
        """One response as text, apart from the call: no frames and no tools. Trouble is raised."""
        without_tools = LLMContext(list(context.messages), settings=context.settings)
        request = Request(lambda: self.generate(without_tools))
        await self._carry_out(request, measures=False)
        if not (text := "".join(each for each in request.results if isinstance(each, str)).strip()):
            raise ServiceError("the response had no text")
        return text

    def register_function(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        timeout: float = 30.0,
        cancel_on_interruption: bool = False,
    ) -> None:
        """Run `function(**arguments)` when the model calls `name`; a sync one, in a thread."""
        if not callable(function):
            raise TypeError(f"the tool {name!r} must be a function, not {type(function).__name__}")
        self._runner.tools[name] = RegisteredTool(function, timeout, cancel_on_interruption)

    def take_over_from(self, other: "LLMService") -> None:
        """Take `other`'s context and limits; share its tools and handlers, even later ones."""
        self._own_context = other._own_context or self._own_context
        self._runner.tools = other._runner.tools
        self.max_tool_rounds = other.max_tool_rounds
        self.tool_time_after_hang_up = other.tool_time_after_hang_up
        for event in LLMService.event_signatures:
            self.add_event_handler(event, partial(_relay, other, event))

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, LLMContextFrame):
            self._context, self._rounds = frame.context, 0
            return await self._reply()
        if own := self._own_context:
            if isinstance(frame, LLMRunFrame) and direction is FrameDirection.DOWNSTREAM:
                self._context, self._rounds = own, 0
                return await self._reply()
            if isinstance(frame, ContextChange) and own.lacks(frame):
                frame = own.apply(frame)
                if getattr(frame, "run_llm", False):
                    # Not in this handler, which an interruption would spare.
                    self._context, self._rounds = own, 0
                    self._follow_up.set(0)
        if isinstance(frame, LLMResumeFrame):
            if frame.request_was_lost:  # ask again from the top, so that it passes every stage
                return await self.push_frame(LLMRunFrame(), FrameDirection.UPSTREAM)
            if self._owes_answer():
                await self._reply()
            self._has_floor = True
            return
        if isinstance(frame, InterruptionFrame):
            self._has_floor = False
            self._follow_up.cancel()
            self._runner.interrupt()
            if isinstance(frame, HangUpFrame):
                self._runner.finish_within(self.tool_time_after_hang_up)
        await self.push_frame(frame, direction)

    def _owes_answer(self) -> bool:
        if self._has_untold_results or self._runner.is_running:
            return self._has_untold_results
        if self._last_response is None or not self._last_response["content"]:
            return True  # none of it was heard
        # A reply that was partly heard stays cut, unless it may have been leading up to an action.
        return bool(self._runner.tools) and not self._was_generated_whole

    async def _reply(self) -> None:
        if (context := self._context) is None:
            return
        assistant = LLMAssistantAggregator.serving(context, self)
        was_speaking, self._has_floor, self._last_response = self._has_floor, True, None
        if assistant and self.pipeline:
            assistant.request_reached_llm = True
            if was_speaking:  # the model must know what has been heard, or it would say it again
                await assistant.wait_for_response(self.pipeline.processors_after(self))
        if self._has_floor and not self._runner.is_waiting_at_end_of(context):
            response: Message = {"role": "assistant", "content": None}
            if assistant:
                assistant.next_response = response
            await self._respond(context, response)

    async def _respond(self, context: LLMContext, response: Message) -> None:
        self._follow_up.cancel()  # this request holds every result so far
        self._last_response = response
        self._was_generated_whole = self._has_untold_results = False
        await self.emit_event("on_request", context)
        await self.push_frame(LLMFullResponseStartFrame(response))
        request = _Response(self, context)
        went_well = await self._consume(request)
        if went_well and request.calls and self._rounds >= self.max_tool_rounds:
            await self.push_error(f"gave up after {self._rounds} tool rounds in one turn")
            went_well = False
        elif went_well and request.calls and not self.interruption_pending:
            self._rounds += 1
            self._runner.start(context, response, request.calls)
        self._was_generated_whole = True
        await self.push_frame(LLMFullResponseEndFrame())
        if not went_well:
            await self._apologize()

    def _schedule_follow_up(self) -> None:
        self._has_untold_results = True
        if self._has_floor:
            self._follow_up.set(0)


class _Response(Request[str | ToolCall]):
    """Text goes out as it comes. Calls wait for the end, so a response that fails runs none."""

    def __init__(self, llm: LLMService, context: LLMContext) -> None:
        super().__init__(lambda: llm.generate(context))
        self.calls: list[ToolCall] = []
        self._llm, self._has_text = llm, False

    async def take(self, result: str | ToolCall) -> None:
        if isinstance(result, ToolCall):
            self.calls.append(result)
        elif result:
            self._has_text = self._has_text or not result.isspace()
            await self._llm.push_frame(LLMTextFrame(result))

    async def finish(self) -> None:
        if not (self.calls or self._has_text):
            raise ServiceError("the response had neither text nor a tool call", transient=True)

    def rewind(self) -> bool:
        self.calls.clear()
        return not self._has_text


async def _relay(to: LLMService, event: str, _emitter: LLMService, *args: Any) -> None:
    await to.emit_event(event, *args)
