"""Ends a pipeline in good order, or names the stage that won't let it."""

from functools import partial
from typing import TYPE_CHECKING

import trio

from pipeflow.frames import Delivery, EndFrame
from pipeflow.runtime.link import DOWNSTREAM
from pipeflow.runtime.work import Call

if TYPE_CHECKING:
    from pipeflow.runtime.run import Run
    from pipeflow.runtime.stage import Stage


class Drain:
    """Hands `EndFrame` to one stage after another, each time the whole pipeline is quiet."""

    def __init__(self, run: "Run", frame: EndFrame) -> None:
        self._run = run
        self._frame = frame
        self.asked_by = run.processor_at_work()
        self._remaining = iter(run.stages)
        # Only a stage that has had work since the pipeline was last quiet can be busy.
        self._stirred, self._is_stirred = list(run.stages), set(run.stages)

    def begin(self) -> None:
        run = self._run
        run.timed = True
        run.last_progress = trio.current_time()
        run.nursery.start_soon(self._watch, run.last_progress + run.drain_limit)
        self._mark_ending(0)
        run.watchers.when_quiet(self._stirred, self._advance)

    def note_work_for(self, stage: "Stage") -> None:
        if stage not in self._is_stirred:
            self._is_stirred.add(stage)
            self._stirred.append(stage)

    def _mark_ending(self, first: int) -> None:
        """Tell each stage that the pipeline is ending, behind the frames that came before."""
        for position in range(first, len(self._run.stages)):
            stage = self._run.stages[position]
            if stage.load:
                stage.receive(Call(partial(self._reached, stage)), DOWNSTREAM, Delivery.ORDERED)
                return
            stage.ending = True

    async def _reached(self, stage: "Stage") -> None:
        stage.ending = True
        self._mark_ending(stage.position + 1)

    def _advance(self) -> None:
        if self._run.stopping:
            return
        if stage := next(self._remaining, None):
            self._stirred, self._is_stirred = [], set()
            stage.receive(self._frame, DOWNSTREAM, Delivery.ORDERED)
            self._run.watchers.when_quiet(self._stirred, self._advance)
        else:
            self._run.stop(self._frame)

    async def _watch(self, limit: float) -> None:
        run = self._run
        while not run.stopping:
            now = trio.current_time()
            if run.timed_jobs:
                run.last_progress = now
            stalls_at = run.last_progress + run.drain_timeout
            if now >= stalls_at:
                self._give_up(f"made no progress for {run.drain_timeout:g} s")
            elif now >= limit:
                self._give_up(f"was still busy after {run.drain_limit:g} s")
            else:
                with trio.move_on_at(min(stalls_at, limit)):
                    await run.finished.wait()

    def _give_up(self, problem: str) -> None:
        # Stages before a stuck one may only be waiting for it, so blame the last.
        stage = next(stage for stage in reversed(self._run.stages) if stage.busy)
        stage.fail(f"{problem} {stage.activity} while the pipeline was ending")
