"""Several pipelines side by side, as one stage."""

from collections.abc import Iterable
from typing import Any

from pipeflow.frames import (
    ControlFrame,
    Frame,
    FrameDirection,
    LLMFullResponseEndFrame,
    SystemFrame,
)
from pipeflow.runtime.branches import Split
from pipeflow.runtime.pipeline import Pipeline
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.wiring import Chain

Branch = Iterable[FrameProcessor | Pipeline] | Pipeline
_SIGNALS = SystemFrame | ControlFrame


class ParallelPipeline(FrameProcessor):
    """Gives each frame to every branch. One that passes through several comes out once.

    Takes `[[...], [...]]` or `[...], [...]`. In `lockstep`, the next ordered frame goes in only
    when every branch has gone quiet.
    """

    handles = (Frame,)
    ignores = (SystemFrame,)

    def __init__(
        self, *branches: Branch | Iterable[Branch], lockstep: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        given = list(branches)
        if len(given) == 1 and isinstance(given[0], list | tuple):
            listed = given[0]
            if not any(isinstance(each, FrameProcessor) for each in listed):
                given = list(listed)
        if not given:
            raise ValueError("a ParallelPipeline needs at least one branch, but the list is empty")
        self._branches = tuple(_branch(each, number) for number, each in enumerate(given, 1))
        self._members = Chain(self._branches).processors  # which also finds any used twice
        self._lockstep = lockstep

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        stage = self._runtime_stage
        if not (self._lockstep and stage and self.pipeline) or isinstance(frame, _SIGNALS):
            return await self.push_frame(frame, direction)
        split = stage.downstream
        assert isinstance(split, Split)
        # A response's end makes a branch flush, so it must not leave ahead of that by another.
        is_end = isinstance(frame, LLMFullResponseEndFrame)
        split.held_back, split.leave_later = frame if is_end else None, None
        await self.push_frame(frame, direction)
        await self.pipeline.wait_until_quiet(self._members, until_input=True)
        leave, split.held_back, split.leave_later = split.leave_later, None, None
        if leave and (wait := leave()):
            await wait()


def _branch(stages: Any, number: int) -> Chain:
    try:
        return Chain([stages] if isinstance(stages, Pipeline) else stages)
    except (TypeError, ValueError) as error:
        raise type(error)(f"branch {number}: {error}") from None
