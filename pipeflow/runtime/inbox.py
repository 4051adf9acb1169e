"""The queue in front of one stage."""

from collections import deque

import trio

from pipeflow.frames import Delivery, Frame, FrameDirection, InterruptionFrame, StartFrame

# A producer of ordered frames waits while this many are ahead of it.
CAPACITY = 64
# Frames that never wait for room fail the pipeline at this many: minutes of input audio.
LIMIT = 20_000

Item = tuple[Frame, FrameDirection, Delivery]


class Inbox:
    """One memory channel, so that frames of every kind keep the order they were pushed in.

    The next item is the first of `overtaken` if there is one, and otherwise `receive()`.
    """

    __slots__ = ("_receiver", "overtaken", "put", "receive")

    def __init__(self) -> None:
        # The stage enforces LIMIT; the margin is for the runtime's own frames.
        sender: trio.MemorySendChannel[Item]
        self._receiver: trio.MemoryReceiveChannel[Item]
        sender, self._receiver = trio.open_memory_channel(2 * LIMIT)
        self.put = sender.send_nowait
        self.receive = self._receiver.receive_nowait
        self.overtaken: deque[Item] = deque()

    def receive_system(self) -> Item:
        """Take the first system frame. The ordered frames ahead of it keep their order."""
        while (item := self.receive())[2] is Delivery.ORDERED:
            self.overtaken.append(item)
        return item

    def interrupt(self, interruption: Item) -> list[Item]:
        """Put `interruption` at the head, and take out and return the reply."""
        queued = self._receiver.statistics().current_buffer_used
        items = [*self.overtaken, *(self.receive() for _ in range(queued))]
        self.overtaken.clear()
        ahead: list[Item] = []
        survivors: list[Item] = []
        dropped = []
        for item in items:
            if item[0].interruptible:
                dropped.append(item)
            else:
                leads = isinstance(item[0], StartFrame | InterruptionFrame)
                (ahead if leads else survivors).append(item)
        for item in (*ahead, interruption, *survivors):
            self.put(item)
        return dropped
