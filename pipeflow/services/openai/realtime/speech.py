"""Sends a response's speech on, and keeps its tool calls."""

from collections.abc import Awaitable, Callable

from pipeflow.conversation.tools.calls import ToolCall
from pipeflow.frames import Frame, TTSSentenceEndFrame, TTSStartedFrame, TTSStoppedFrame
from pipeflow.services.requests import Request, Results, ServiceError

Part = Frame | str | ToolCall


class Speech(Request[Part]):
    def __init__(
        self, attempt: Callable[[], Results[Part]], push: Callable[[Frame], Awaitable[None]]
    ) -> None:
        super().__init__(attempt)
        self.calls: list[ToolCall] = []
        self._push, self._has_begun = push, False

    async def take(self, result: Part) -> None:
        if isinstance(result, ToolCall):
            self.calls.append(result)
        elif isinstance(result, Frame):
            if not self._has_begun:
                self._has_begun = True
                await self._push(TTSStartedFrame())
            await self._push(result)

    async def finish(self) -> None:
        if not (self.calls or self._has_begun):
            raise ServiceError("the response had neither audio nor a tool call", transient=True)

    def rewind(self) -> bool:
        self.calls.clear()
        return not self._has_begun

    async def close(self, *, went_well: bool) -> None:
        if self._has_begun:
            if not went_well:
                await self._push(TTSSentenceEndFrame(complete=False))
            await self._push(TTSStoppedFrame())
