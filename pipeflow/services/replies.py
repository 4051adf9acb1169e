"""Where a model's response goes, as it arrives."""

from collections.abc import Callable
from itertools import takewhile
from typing import ClassVar, TypeVar

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.tools.calls import ToolCall
from pipeflow.frames import LLMTextFrame
from pipeflow.frames.messages import Message, text_of
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.services.lighter import Changes, lighter_contents
from pipeflow.services.requests import Request, Results, ServiceError
from pipeflow.text.intent import asks

T = TypeVar("T")

GO_ON: Message = {"role": "user", "content": "(Please continue.)"}


class Reply(Request[T]):
    """Words go out at once. Calls wait for the end, so a response that fails runs none."""

    medium: ClassVar[str]

    def __init__(self, attempt: Callable[[], Results[T]], host: FrameProcessor) -> None:
        super().__init__(attempt)
        self.calls: list[ToolCall] = []
        self._host, self._has_begun = host, False

    @property
    def is_answer(self) -> bool:
        return not self.calls

    async def finish(self) -> None:
        if not (self.calls or self._has_begun):
            problem = f"the response had neither {self.medium} nor a tool call"
            raise ServiceError(problem, transient=True)

    def rewind(self) -> bool:
        self.calls.clear()
        return not self._has_begun


class TextReply(Reply[str | ToolCall]):
    """Another attempt may differ, since the same request can fail in the same way for ever."""

    medium = "text"

    def __init__(
        self,
        generate: Callable[[LLMContext], Results[str | ToolCall]],
        context: LLMContext,
        host: FrameProcessor,
    ) -> None:
        super().__init__(lambda: generate(self._to_ask()), host)
        self._context, self._is_prompted = context, False
        self._lighter, self._changes = lighter_contents(context.messages), Changes()

    def _to_ask(self) -> LLMContext:
        if not (self._changes or self._is_prompted):
            return self._context
        context, contents = self._context, {id(each): new for each, new in self._changes}
        messages = [
            each | {"content": contents[id(each)]} if id(each) in contents else each
            for each in context.messages
        ] + [GO_ON] * self._is_prompted
        return LLMContext(messages, context.tools, context.settings, state=context.state)

    def lighten(self) -> bool:
        self._changes = next(self._lighter, [])
        return bool(self._changes)

    async def finish(self) -> None:
        messages = self._context.messages
        if not (self.calls or self._has_begun) and follows_tools(messages):
            # Models do end a turn so. After "Let me check", though, the caller is still waiting.
            said = _said_this_turn(messages)
            if said and (self._is_prompted or asks(said)):
                return
            self._is_prompted = True
        await super().finish()
        for message, content in self._changes:  # only now are they known to have been the cause
            message["content"] = content
        if self._changes:
            problem = "the provider refused a picture or a long text, which has been left out"
            await self._host.push_error(problem)

    async def take(self, result: str | ToolCall) -> None:
        if isinstance(result, ToolCall):
            self.calls.append(result)
        elif result:
            self._has_begun = self._has_begun or self._is_something(result)
            await self._host.push_frame(LLMTextFrame(result))

    def _is_something(self, text: str) -> bool:
        """A reply of "..." or an emoji can be read, but would leave a listener in silence."""
        if any(map(str.isalnum, text)):
            return True
        stages = self._host.pipeline.processors if self._host.pipeline else ()
        return not (text.isspace() or any(each.speaks for each in stages))


def follows_tools(messages: list[Message]) -> bool:
    return bool(messages) and (messages[-1]["role"] == "tool" or messages[-1] == GO_ON)


def _said_this_turn(messages: list[Message]) -> str:
    """The last thing, since the caller's latest message."""
    turn = takewhile(lambda each: each["role"] != "user", reversed(messages))
    texts = (text_of(each).strip() for each in turn if each["role"] == "assistant")
    return next(filter(None, texts), "")
