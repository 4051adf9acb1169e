"""How frames get from one place in a pipeline to the next.

`send` and `receive` deliver at once and never wait. If the pusher should then wait, they return
what to call for that. So an interruption always finds a frame in some queue, never in a hand.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from pipeflow.frames import Delivery, Frame, FrameDirection
from pipeflow.runtime.errors import PipelineError, not_a
from pipeflow.runtime.inbox import LIMIT
from pipeflow.runtime.work import AsyncCallback, current_work, give_way

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor
    from pipeflow.runtime.run import Run

DOWNSTREAM = FrameDirection.DOWNSTREAM
CONTROL = Delivery.CONTROL

FRAMES_PER_TURN = 256


class Link:
    """A place in the chain: a stage, or one of the two ends."""

    __slots__ = ("downstream", "processor", "run", "unseen_interruptions", "upstream")

    downstream: "Link"
    upstream: "Link"
    processor: "FrameProcessor | None"
    run: "Run"
    unseen_interruptions: int

    def send(self, frame: Frame, direction: FrameDirection) -> AsyncCallback | None:
        if not isinstance(frame, Frame):
            raise TypeError(not_a("a Frame", frame))
        run, delivery = self.run, frame.delivery
        if delivery is CONTROL:
            return run.control(frame, direction, self)
        if frame.interruptible is None:
            work = current_work.get()
            frame.interruptible = work is None or work.makes_reply
        if run.interruptions and frame.interruptible and self._reply_is_stale():
            return give_way
        if run.observers:
            run.observers.notify(self.processor, frame, direction)
        if direction is DOWNSTREAM:
            return self.downstream.receive(frame, direction, delivery)
        return self.upstream.receive(frame, direction, delivery)

    def _reply_is_stale(self) -> bool:
        work, run = current_work.get(), self.run
        if run.hung_up or (work and work.dropped):
            return True
        # Until a stage has seen the interruption, its buffers and tasks hold the old reply.
        fresh = work is not None and work.fresh_at == run.interruptions
        return bool(self.unseen_interruptions) and not fresh

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        raise NotImplementedError


class End(Link):
    """Where the application's frames enter, and where frames that pass every stage leave."""

    __slots__ = ("_count", "_readers", "listeners")

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.processor = None
        self.unseen_interruptions = 0
        self.listeners: list[Callable[[Frame], None]] = []
        self._readers: list[trio.MemorySendChannel[Frame]] = []
        self._count = 0

    def open_reader(self) -> trio.MemoryReceiveChannel[Frame]:
        sender, receiver = trio.open_memory_channel[Frame](LIMIT)

        def listen(frame: Frame) -> None:
            try:
                sender.send_nowait(frame)
            except trio.BrokenResourceError:
                self.listeners.remove(listen)
            except trio.WouldBlock:
                name = self.run.stages[-1 if self is self.run.tail else 0].processor.name
                problem = f"output() is {LIMIT:,} frames behind {name}: read it or close it"
                self.run.fail(PipelineError(problem, name))

        self.listeners.append(listen)
        self._readers.append(sender)
        if self.run.finished.is_set():
            sender.close()
        return receiver

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        if self.run.stopping:
            return give_way
        if self.listeners:
            self.emit(frame)
        if self.run.timed:
            self.run.note_handled(delivery)
        # A producer whose frames skip every stage would otherwise never yield.
        self._count += 1
        return None if self._count % FRAMES_PER_TURN else give_way

    def emit(self, frame: Frame) -> None:
        for listen in tuple(self.listeners):
            listen(frame)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
