"""Where a model's response goes, as it arrives."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from pipeflow.conversation.tools.calls import ToolCall
from pipeflow.frames import LLMTextFrame
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.services.requests import Request, Results, ServiceError

T = TypeVar("T")


class Reply(Request[T]):
    """Words go out at once. Calls wait for the end, so a response that fails runs none."""

    medium: ClassVar[str]

    def __init__(self, attempt: Callable[[], Results[T]], host: FrameProcessor) -> None:
        super().__init__(attempt)
        self.calls: list[ToolCall] = []
        self._host, self._has_begun = host, False

    async def finish(self) -> None:
        if not (self.calls or self._has_begun):
            problem = f"the response had neither {self.medium} nor a tool call"
            raise ServiceError(problem, transient=True)

    def rewind(self) -> bool:
        self.calls.clear()
        return not self._has_begun


class TextReply(Reply[str | ToolCall]):
    medium = "text"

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
