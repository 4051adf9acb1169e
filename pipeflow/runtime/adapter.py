"""Turns a composition of `pipeflow.channels` into a processor."""

from collections.abc import Callable
from contextlib import suppress

import trio
from trio.abc import SendChannel

from pipeflow.channels import FanOut, Sink
from pipeflow.frames import (
    ControlFrame,
    EndFrame,
    Frame,
    FrameDirection,
    InterruptionFrame,
    SystemFrame,
)
from pipeflow.runtime.processor import FrameProcessor, FrameTypes


class ChannelProcessor(FrameProcessor):
    """Sends downstream frames through `compose(out)`, where `out` leads to the next stage.

    Only frames of the types in `handles` go in: by default, all ordered frames. An interruption
    discards what is held of the reply, and `EndFrame` flushes.
    """

    def __init__(
        self,
        compose: Callable[[SendChannel[Frame]], SendChannel[Frame]],
        *,
        handles: FrameTypes | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._takes: FrameTypes = handles or (Frame,)
        self._leaves: FrameTypes = () if handles else (SystemFrame,)
        if type(self).process_frame is ChannelProcessor.process_frame:
            self.handles, self.ignores = self._takes, self._leaves
        self.channel: FanOut[Frame] = FanOut(compose(Sink(self._push_out)))
        self._last_was_reply = False

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, InterruptionFrame):
            self.channel.reset(keep=self._survives)
        elif isinstance(frame, EndFrame):
            await self.channel.flush()
        elif (
            direction is FrameDirection.DOWNSTREAM
            and isinstance(frame, self._takes)
            and not isinstance(frame, (ControlFrame, self._leaves))
        ):
            if not isinstance(frame, SystemFrame):
                self._last_was_reply = bool(frame.interruptible)
            await self.channel.send(frame)
        else:
            await self.push_frame(frame, direction)

    def _survives(self, item: object) -> bool:
        known = item.interruptible if isinstance(item, Frame) else None
        return not (self._last_was_reply if known is None else known)

    async def _push_out(self, frame: Frame) -> None:
        if isinstance(frame, Frame) and frame.interruptible is None:
            frame.interruptible = self._last_was_reply
        # A push delivers before it waits, but a channel takes a cancelled send for one that did
        # not happen and would repeat it. The cancellation still stops the next checkpoint.
        with suppress(trio.Cancelled):
            await self.push_frame(frame)
