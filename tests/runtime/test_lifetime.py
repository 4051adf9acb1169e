"""P1: when the block has ended, nothing of it runs, and everything was cleaned up once."""

import gc
import weakref

import pytest
import trio
from stages import Note, Probe, boom

from pipeflow import CancelFrame, EndFrame, PipelineError, StartFrame, open_pipeline


class WithTask(Probe):
    running = False

    async def setup(self):
        self.start_task(self.loop, daemon=True)

    async def loop(self):
        self.running = True
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            self.running = False

    async def cleanup(self):
        assert not self.running, "cleanup must come after the stage's tasks"
        await super().cleanup()


@pytest.mark.parametrize("ending", ["leave", "cancel", "timeout", "body raises", "stage raises"])
async def test_every_ending_stops_all_tasks_and_cleans_up_once(ending, autojump_clock):
    stages = [WithTask(), WithTask({Note: boom}), WithTask()]
    tasks_before = trio.lowlevel.current_statistics().tasks_living
    try:
        with trio.move_on_after(5):
            async with open_pipeline(stages) as pipeline:
                await trio.sleep(1)
                assert all(stage.running for stage in stages)
                if ending == "cancel":
                    await pipeline.cancel()
                elif ending == "body raises":
                    raise LookupError
                elif ending == "stage raises":
                    await pipeline.queue_frame(Note())
                elif ending == "timeout":
                    await trio.sleep_forever()
    except (LookupError, PipelineError):
        assert "raises" in ending
    assert [stage.cleanups for stage in stages] == [1, 1, 1]
    assert trio.lowlevel.current_statistics().tasks_living == tasks_before
    last = EndFrame if ending == "leave" else CancelFrame
    assert all(isinstance(stage.seen[-1], last) for stage in stages)


async def test_each_processor_has_a_task_of_its_own(autojump_clock):
    tasks = []

    async def note_task(*_):
        tasks.append(trio.lowlevel.current_task())

    async with open_pipeline([Probe({Note: note_task}) for _ in range(3)]) as pipeline:
        await pipeline.queue_frame(Note())
    assert len({*tasks, trio.lowlevel.current_task()}) == 4


async def test_no_frame_is_handled_until_every_setup_has_returned(autojump_clock):
    class Slow(Probe):
        async def setup(self):
            await trio.sleep(3)

    first = Probe()
    async with open_pipeline([first, Slow()]):
        assert trio.current_time() == 3
    assert (first.seen[0], first.times[0]) == (StartFrame(), 3)


async def test_a_failed_setup_cancels_the_others_and_all_are_cleaned_up(autojump_clock):
    class Broken(Probe):
        setup = boom

    class Stuck(Probe):
        async def setup(self):
            await trio.sleep_forever()

    stages = [Stuck(), Broken()]
    with pytest.raises(PipelineError, match=r"Broken .* in setup"):
        async with open_pipeline(stages):
            pytest.fail("the body must not run")
    assert [stage.cleanups for stage in stages] == [1, 1]


async def test_cancel_handlers_and_cleanup_are_shielded_but_limited(caplog, autojump_clock):
    class Hangs(Probe):
        async def cleanup(self):
            self.cleanups += 1
            await trio.sleep_forever()

    stages = [Hangs({CancelFrame: 999}), Probe({CancelFrame: 1})]
    with trio.move_on_after(1):
        async with open_pipeline(stages, cleanup_timeout=2):
            await trio.sleep_forever()
    assert trio.current_time() == 5
    assert [stage.cleanups for stage in stages] == [1, 1]
    assert "Hangs (stage 1) was stopped after 2 s in cleanup()" in caplog.text


async def test_cancel_leaves_the_body_running_and_cuts_a_stuck_end_short(autojump_clock):
    stage = Probe({EndFrame: 60})
    async with open_pipeline([stage]) as pipeline:
        await pipeline.queue_frame(EndFrame())
        await trio.sleep(1)
        await pipeline.cancel()
        assert (trio.current_time(), stage.cleanups) == (1, 1)
        await trio.sleep(1)
    assert (trio.current_time(), pipeline.end_reason) == (2, "cancelled")


async def test_a_stage_sees_its_start_even_when_cancelled_at_once(autojump_clock):
    stage = Probe()
    async with open_pipeline([stage]) as pipeline:
        await pipeline.cancel()
    assert stage.seen == [StartFrame(), CancelFrame()]


async def test_nothing_keeps_a_finished_pipeline_alive(autojump_clock):
    async def call():
        stage = WithTask()
        async with open_pipeline([stage]) as pipeline:
            await pipeline.queue_frame(Note())
        return weakref.ref(stage)

    reference = await call()
    await trio.sleep(1)
    gc.collect()
    assert reference() is None
