"""The base of services whose input survives an interruption, though their answer does not."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from pipeflow.frames import HangUpFrame, InterruptionFrame
from pipeflow.services.base import Service


class AnsweringService(Service):
    """The runtime cancels only the handlers of frames that it drops, so this cancels its own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._answering = trio.CancelScope()
        self._has_caller = True

    async def _answer(self, work: Callable[..., Awaitable[object]], *args: Any) -> None:
        if self._has_caller and not self.interruption_pending:
            with trio.CancelScope() as self._answering:
                await work(*args)

    def _stop_answering(self, frame: InterruptionFrame) -> None:
        self._answering.cancel()
        self._has_caller &= not isinstance(frame, HangUpFrame)
