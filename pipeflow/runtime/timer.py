"""A delayed callback that runs in a processor's own task, in turn with its frames."""

from typing import TYPE_CHECKING

import trio

from pipeflow.frames import Delivery
from pipeflow.runtime.link import DOWNSTREAM
from pipeflow.runtime.work import AsyncCallback, Call, Work

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor


class Timer:
    """While it is set, its stage counts as busy. Outside a pipeline it never fires.

    An `interruptible` timer is part of the bot's reply: an interruption unsets it, and cancels
    its callback.
    """

    def __init__(
        self, processor: "FrameProcessor", callback: AsyncCallback, *, interruptible: bool = False
    ) -> None:
        self._processor = processor
        self._callback = callback
        self._interruptible = interruptible
        self._sleeper: Work | None = None

    def set(self, delay: float) -> None:
        """Fire `delay` seconds from now, in place of any earlier setting."""
        self.cancel()
        stage = self._processor._runtime_stage
        if stage and not (self._interruptible and stage.run.hung_up):
            sleeper = self._sleeper = Work(stage.run)
            sleeper.on_reply = self._interruptible
            due = trio.current_time() + delay

            async def fire() -> None:
                # Frames that were queued ahead of the call may have reset the timer.
                if self._sleeper is sleeper:
                    self._sleeper = None
                    await self._callback()

            async def sleep() -> None:
                await trio.sleep_until(due)
                if not sleeper.scope.cancel_called:
                    stage.receive(Call(fire, self._interruptible), DOWNSTREAM, Delivery.ORDERED)

            stage.spawn(sleeper, sleep, busy=True)

    def cancel(self) -> None:
        if self._sleeper:
            self._sleeper.scope.cancel()
            self._sleeper = None
