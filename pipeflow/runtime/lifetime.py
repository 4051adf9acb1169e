"""A processor's own task, from `setup` to `cleanup`."""

from functools import partial

import trio

from pipeflow.frames import CancelFrame
from pipeflow.runtime.errors import logger
from pipeflow.runtime.link import DOWNSTREAM
from pipeflow.runtime.stage import Stage
from pipeflow.runtime.work import AsyncCallback, current_work


async def live(stage: Stage) -> None:
    run, work = stage.run, stage.main
    current_work.set(work)
    try:
        with work.scope:
            if stage in run.setting_up:
                await stage.attempt("in setup()", stage.processor.setup)
                run.note_set_up(stage)
            while not (run.started or run.stopping):
                await stage.park()
            stage.begun = not run.stopping
            await stage.handle_frames(work)
        while not run.stopping:  # an interruption used up the scope
            work.dropped, work.scope = False, trio.CancelScope()
            with work.scope:
                await stage.handle_frames(work)
    finally:
        if not run.stopping:
            run.stop(CancelFrame())
        work.dropped = False
        try:
            if stage.others:
                await _shielded(stage, "in background work", partial(_join_others, stage))
            if isinstance(run.last_frame, CancelFrame) and run.started:
                await _shielded(stage, "on CancelFrame", partial(_deliver_cancel, stage))
            if stage.processor._defines("cleanup"):
                await _shielded(stage, "in cleanup()", stage.processor.cleanup)
        finally:
            stage.close()
            run.note_finished()


async def _join_others(stage: Stage) -> None:
    while stage.others:
        await stage.park()


async def _deliver_cancel(stage: Stage) -> None:
    run = stage.run
    assert run.last_frame is not None
    if not stage.begun:  # a processor may count on having seen its StartFrame
        await stage.processor.process_frame(run.start_frame, DOWNSTREAM)
    await stage.processor.process_frame(run.last_frame, DOWNSTREAM)


async def _shielded(stage: Stage, where: str, job: AsyncCallback) -> None:
    timeout = stage.run.cleanup_timeout
    with trio.move_on_after(timeout, shield=True) as limit:
        await stage.attempt(where, job)
    if limit.cancelled_caught:
        logger.error("%s was stopped after %g s %s", stage, timeout, where)
