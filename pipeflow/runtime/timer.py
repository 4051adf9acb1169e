"""A delayed callback that runs in a processor's own task, in turn with its frames."""

from functools import partial
from typing import TYPE_CHECKING

import trio

from pipeflow.frames import Delivery
from pipeflow.runtime.link import DOWNSTREAM
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.work import AsyncCallback, Call, Work

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor


class Timer:
    """While it is set, its stage counts as busy. Outside a pipeline it never fires.

    An `interruptible` timer is part of the bot's reply: an interruption unsets it, and cancels
    its callback. A `daemon` timer does not count as busy, so ending doesn't wait for it.
    One that `awaits_input` does, but never keeps the next frame out of a lock-step branch.
    """

    def __init__(
        self,
        processor: "FrameProcessor",
        callback: AsyncCallback,
        *,
        interruptible: bool = False,
        daemon: bool = False,
        awaits_input: bool = False,
    ) -> None:
        self._processor = processor
        self._callback = callback
        self._interruptible = interruptible
        self._daemon = daemon
        self._awaits_input = awaits_input and not daemon
        self._due: float | None = None
        self._settings = 0
        # One task serves however many settings follow each other, as they do in streamed text.
        self._sleeper: Work | None = None
        self._nap: trio.CancelScope | None = None

    def set(self, delay: float) -> None:
        """Fire `delay` seconds from now, in place of any earlier setting."""
        stage = self._processor._runtime_stage
        if stage is None or (self._interruptible and stage.run.hung_up):
            return self.cancel()
        if delay <= 0 and not self._daemon:
            self.cancel()
            return self._queue_call(stage)
        self._due = trio.current_time() + delay
        self._settings += 1
        if self._nap:
            self._nap.deadline = self._due  # which spares the sleeper a waking
        if self._sleeper is None or self._sleeper.dropped:
            sleeper = self._sleeper = Work(stage.run)
            sleeper.on_reply = self._interruptible
            stage.expectant += self._awaits_input
            stage.spawn(sleeper, partial(self._sleep, stage, sleeper), busy=not self._daemon)

    def cancel(self) -> None:
        self._due = None
        self._settings += 1
        if self._nap:
            self._nap.cancel()
            self._nap = None

    async def _sleep(self, stage: Stage, sleeper: Work) -> None:
        try:
            while self._due is not None and not sleeper.dropped:
                with trio.CancelScope(deadline=self._due) as self._nap:
                    await trio.sleep_forever()
                is_due = self._due is not None and self._due <= trio.current_time()
                if is_due and not sleeper.dropped:
                    self._due = self._nap = None
                    self._queue_call(stage)
        finally:
            stage.expectant -= self._awaits_input
        if self._sleeper is sleeper:
            self._sleeper = None

    def _queue_call(self, stage: Stage) -> None:
        call = Call(partial(self._fire, self._settings), self._interruptible)
        stage.receive(call, DOWNSTREAM, Delivery.ORDERED)

    async def _fire(self, setting: int) -> None:
        if setting == self._settings:  # frames queued ahead of this call may have reset the timer
            await self._callback()
