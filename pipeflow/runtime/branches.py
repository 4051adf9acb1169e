"""Where a frame splits into a parallel pipeline's branches, and where they join again."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pipeflow.frames import Delivery, Frame, FrameDirection
from pipeflow.runtime.link import DOWNSTREAM, Link
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.work import AsyncCallback


class Split(Link):
    """Gives each frame to every branch, and lets it out of them once for each time it came in."""

    __slots__ = ("_exits", "_stages", "entrances", "held_back", "leave_later")

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.entrances: list[Link] = []
        self._stages = stages
        # A frame that must not leave before the slowest branch is done, and how it then leaves.
        self.held_back: Frame | None = None
        self.leave_later: Callable[[], AsyncCallback | None] | None = None
        # How often each frame has left each branch and, last, been let out. A branch may swallow
        # a frame, so an entry lasts as long as the frame does.
        self._exits: dict[int, tuple[weakref.ref[Frame], list[int]]] = {}

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        frame = frame.for_branches()
        key = id(frame)
        if key not in self._exits or not any(stage.load for stage in self._stages):
            forget = partial(_forget, self._exits, key)
            self._exits[key] = (weakref.ref(frame, forget), [0] * (len(self.entrances) + 1))
        waits = [entrance.receive(frame, direction, delivery) for entrance in self.entrances]
        return partial(_wait_for_each, waits) if any(waits) else None

    def is_first_to_leave(self, frame: Frame, branch: int) -> bool:
        if (entry := self._exits.get(id(frame))) is None:
            return True  # made inside the branch
        counts = entry[1]
        is_first = counts[branch] == counts[-1]
        counts[branch] += 1
        counts[-1] += is_first
        return is_first


def _forget(exits: dict[int, Any], key: int, _: object) -> None:
    exits.pop(key, None)


async def _wait_for_each(waits: list[AsyncCallback | None]) -> None:
    for wait in filter(None, waits):
        await wait()


class Exit(Link):
    """One end of one branch. Frames leave it for whatever lies `beyond` the parallel pipeline."""

    __slots__ = ("_beyond", "_branch", "_split")

    def __init__(self, split: Split, branch: int, beyond: Link) -> None:
        self._split, self._branch, self._beyond = split, branch, beyond

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        if not self._split.is_first_to_leave(frame, self._branch):
            return None
        edge = self._beyond
        neighbour = edge.downstream if direction is DOWNSTREAM else edge.upstream
        if frame is self._split.held_back:
            self._split.leave_later = partial(neighbour.receive, frame, direction, delivery)
            return None
        return neighbour.receive(frame, direction, delivery)
