"""Lets the runtime tell which piece of a stage's work a call comes from."""

import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

import trio

from pipeflow.frames import Frame, StartFrame

if TYPE_CHECKING:
    from pipeflow.runtime.run import Run

AsyncCallback = Callable[[], Awaitable[None]]


class Work:
    """The state of one task of a pipeline, shared with any tasks that it starts itself."""

    __slots__ = ("dropped", "frame", "fresh_at", "in_background", "on_reply", "run", "scope")

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.scope = trio.CancelScope()
        # The frame being handled or, in a background task, the one that started it.
        self.frame: Frame | None = None
        self.in_background = False
        # Set for a background task that is at work on the bot's reply.
        self.on_reply = False
        self.dropped = False
        # The number of the interruption that this work is known to come after.
        self.fresh_at = -1

    @property
    def is_interruptible(self) -> bool:
        """Whether an interruption cancels it and marks it dropped."""
        in_hand = None if self.in_background else self.frame
        return self.on_reply or (in_hand is not None and bool(in_hand.interruptible))

    @property
    def makes_reply(self) -> bool:
        """Whether plain text made here is the bot's, rather than a survivor in a new form."""
        source = self.frame
        return bool(
            self.on_reply
            or source is None
            or source.interruptible
            or isinstance(source, StartFrame)
        )


current_work: ContextVar[Work | None] = ContextVar("pipeflow_work", default=None)


class Call(Frame):
    """A callback that takes its turn among a stage's frames. `process_frame` never sees it."""

    def __init__(self, callback: AsyncCallback, interruptible: bool = False) -> None:
        self.callback = callback
        self.interruptible = interruptible


def unwinding() -> bool:
    """Whether a `finally:` is running for a cancellation, and should get to push all it has."""
    return isinstance(sys.exception(), trio.Cancelled)


async def give_way() -> None:
    """Let other tasks run, and let a cancelled pusher find out that it is."""
    if unwinding():
        await trio.lowlevel.cancel_shielded_checkpoint()
    else:
        await trio.lowlevel.checkpoint()
