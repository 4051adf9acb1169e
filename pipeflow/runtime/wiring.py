"""Checks a list of processors, and joins their stages up, branches included."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol, TypeVar, cast

from pipeflow.runtime.branches import Exit, Split
from pipeflow.runtime.errors import not_a
from pipeflow.runtime.link import Link
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.stage import Stage


class StandIns(Protocol):
    """Lets the test kit swap the services of an agent that builds its own pipeline."""

    def covers(self, processor: FrameProcessor) -> bool: ...

    def replace(self, processor: FrameProcessor) -> FrameProcessor:
        """The stage that takes its place in a pipeline."""

    def answerer_for(self, processor: FrameProcessor) -> FrameProcessor:
        """What takes the requests that are made of it directly."""


stand_in_for: ContextVar[StandIns | None] = ContextVar("pipeflow_stand_in_for", default=None)

T = TypeVar("T")


def has_stand_in(service: FrameProcessor) -> bool:
    return (stand_ins := stand_in_for.get()) is not None and stand_ins.covers(service)


def in_place_of(service: T) -> T:
    """`service` itself, unless the test kit has one of its kind to answer for it."""
    if (stand_ins := stand_in_for.get()) and isinstance(service, FrameProcessor):
        return cast(T, stand_ins.answerer_for(service))
    return service


class Chain:
    """Processors in a row. A chain given as one of them is spliced in."""

    def __init__(self, stages: Iterable["FrameProcessor | Chain"]) -> None:
        if not isinstance(stages, Iterable):
            raise TypeError(not_a("a list of processors", stages))
        stand_ins = stand_in_for.get()
        self._row: list[FrameProcessor] = []
        self._nested: list[Chain] = []
        for position, stage in enumerate(stages, 1):
            if isinstance(stage, FrameProcessor):
                self._row.append(stand_ins.replace(stage) if stand_ins else stage)
                self._nested += (each for branch in stage._branches for each in branch._nested)
            elif isinstance(stage, Chain):
                self._row += stage._row
                self._nested += (stage, *stage._nested)
            else:
                raise TypeError(f"stage {position}: {not_a('a FrameProcessor', stage)}")
        if not self._row:
            raise ValueError("a pipeline needs at least one processor")
        # Each parallel pipeline is followed by the processors of its branches.
        self.processors = list(self._each_processor())
        seen: set[int] = set()
        for position, processor in enumerate(self.processors, 1):
            if id(processor) in seen:
                problem = f"this {processor.name} is in the pipeline twice"
                raise ValueError(f"stage {position}: {problem}")
            seen.add(id(processor))

    def _each_processor(self) -> Iterator[FrameProcessor]:
        for processor in self._row:
            yield processor
            for branch in processor._branches:
                yield from branch.processors

    def _connect(self, before: Link, after: Link) -> None:
        for processor in self._row:
            stage = _stage_of(processor)
            before.downstream, stage.upstream = stage, before
            before = _connect_branches(stage) if processor._branches else stage
        before.downstream, after.upstream = after, before


def _connect_branches(fork: Stage) -> Link:
    """Returns the link that the next stage has for its upstream neighbour."""
    branches = fork.processor._branches
    stages = [_stage_of(processor) for branch in branches for processor in branch.processors]
    going_down, going_up = Split(stages), Split(stages)
    fork.downstream = going_down
    for number, branch in enumerate(branches):
        top, bottom = Exit(going_up, number, fork), Exit(going_down, number, going_up)
        branch._connect(top, bottom)
        going_down.entrances.append(top.downstream)
        going_up.entrances.append(bottom.upstream)
    return going_up


def _stage_of(processor: FrameProcessor) -> Stage:
    assert processor._runtime_stage is not None
    return processor._runtime_stage
