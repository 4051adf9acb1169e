import signal
from contextlib import suppress

import pytest
import trio
from stages import Note, Probe, audio, boom

from pipeflow import (
    CancelFrame,
    EndFrame,
    Pipeline,
    PipelineError,
    PipelineWorker,
    StartFrame,
    TextFrame,
    WorkerRunner,
)


async def test_frames_queued_before_the_run_are_processed(autojump_clock):
    worker = PipelineWorker(Pipeline([stage := Probe()]), name="demo")
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    words = [str(number) for number in range(200)]
    await worker.queue_frames([*map(TextFrame, words), EndFrame()])
    await runner.run()
    assert stage.texts == words


@pytest.mark.parametrize(
    ("frame", "last"),
    [
        (EndFrame(), EndFrame()),
        (CancelFrame(), CancelFrame()),
        (Note(), CancelFrame("error")),
        (TextFrame("and then the scope is cancelled"), CancelFrame()),
    ],
)
async def test_started_and_finished_fire_once_for_every_ending(frame, last, autojump_clock):
    worker, events = PipelineWorker([stage := Probe({Note: boom})]), []

    @worker.event_handler("on_pipeline_started")
    async def started(worker, start):
        events.append(start)
        await worker.queue_frame(frame)

    @worker.event_handler("on_pipeline_finished")
    async def finished(frame):
        await trio.sleep(1)
        events.append((frame, stage.cleanups))

    with trio.move_on_after(10), suppress(PipelineError):
        await worker.run()
    assert events == [StartFrame(), (last, 1)]


async def test_idle_time_counts_from_the_last_work_and_ignores_input_audio(autojump_clock):
    worker, fired = PipelineWorker([Probe({Note: 12})], idle_timeout_secs=5), []
    worker.add_event_handler("on_idle_timeout", lambda: fired.append(trio.current_time()))
    await worker.queue_frame(Note())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(worker.run)
        await trio.sleep(16)
        await worker.queue_frame(audio())
    assert (fired, worker.pipeline.end_reason) == ([17], "idle")


async def test_a_failing_worker_is_raised_only_after_the_others_have_finished(autojump_clock):
    bad, good = PipelineWorker([Probe({Note: boom})]), PipelineWorker([Probe({Note: 5})])
    for worker in bad, good:
        await worker.queue_frames([Note(), EndFrame()])
    with pytest.raises(PipelineError):
        await WorkerRunner().run(bad, good)
    assert (good.pipeline.end_reason, trio.current_time()) == ("ended", 5)


@pytest.mark.parametrize(("signals", "reason"), [(1, "ended"), (2, "cancelled")])
async def test_the_first_signal_drains_and_the_second_cancels(signals, reason, autojump_clock):
    worker = PipelineWorker([Probe({Note: 10})])
    await worker.queue_frame(Note())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(WorkerRunner().run, worker)
        for _ in range(signals):
            await trio.sleep(1)
            signal.raise_signal(signal.SIGINT)
    assert worker.pipeline.end_reason == reason


def test_an_unknown_option_fails_where_it_is_given():
    with pytest.raises(TypeError, match="drain_timout"):
        PipelineWorker([Probe()], drain_timout=1)


async def test_a_worker_can_join_a_running_runner_and_idle_need_not_cancel(autojump_clock):
    runner, late = WorkerRunner(), PipelineWorker([stage := Probe()])
    first = PipelineWorker([Probe()], idle_timeout_secs=5, cancel_on_idle_timeout=False)

    @first.event_handler("on_idle_timeout")
    async def hand_over():
        await runner.add_workers(late)
        await late.queue_frame(Note())
        await runner.stop_when_done()

    await runner.run(first)
    assert (first.pipeline.end_reason, stage.seen[1:]) == ("ended", [Note(), EndFrame()])
