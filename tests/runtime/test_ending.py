"""P6 and P7: ending drains, and nothing hangs."""

import pytest
import trio
from stages import Note, Probe, audio, pushing

from pipeflow import (
    EndFrame,
    FrameDirection,
    HangUpFrame,
    InputAudioRawFrame,
    InterruptionFrame,
    LLMTextFrame,
    PipelineError,
    StartFrame,
    TextFrame,
    open_pipeline,
)
from pipeflow.testing import At, Pause, assert_frames, run_frames


async def test_end_reaches_each_stage_once_and_only_when_all_are_quiet():
    flushing = Probe({EndFrame: pushing(Note("flushed"))})
    stages = [Probe(), flushing, Probe(), Probe({Note: 2})]
    run = await run_frames(stages, [Note("queued"), EndFrame(), Note("too late")])
    assert_frames(run.downstream, [At(2, Note("queued")), At(4, Note("flushed")), At(4, EndFrame)])
    assert [stage.seen.count(EndFrame()) for stage in stages] == [1, 1, 1, 1]
    assert [stage.times[-1] for stage in stages] == [2, 2, 4, 4]


async def test_ending_waits_for_background_work_but_not_for_daemons(autojump_clock):
    async def start(stage, _):
        stage.start_task(trio.sleep, 3)
        stage.start_task(trio.sleep_forever, daemon=True)

    assert (await run_frames(Probe({Note: start}), [Note()])).duration == 3


async def test_ending_waits_for_work_that_a_stage_takes_up_after_its_own_end(autojump_clock):
    async def work_later(stage):
        await trio.sleep(1)
        with stage.working():
            await trio.sleep(3)

    async def start(stage, _):
        stage.start_task(work_later, stage, daemon=True)

    stages = [Probe({EndFrame: start}), Probe({EndFrame: 2}), last := Probe()]
    await run_frames(stages, [])
    assert last.times[-1] == 4


async def test_ending_waits_for_an_interruption_that_comes_midway(autojump_clock):
    stages = [Probe({InterruptionFrame: 3}), Probe({EndFrame: 2}), last := Probe()]
    async with open_pipeline(stages) as pipeline:
        await pipeline.queue_frame(EndFrame())
        await trio.sleep(1)
        await pipeline.interrupt()
    assert (last.seen[-1], last.times[-1]) == (EndFrame(), 4)


async def test_a_stage_that_forwards_nothing_stalls_nothing():
    last = Probe()
    await run_frames([Probe(forwards=False), last], [Note(), InterruptionFrame(), EndFrame()])
    assert last.seen == [StartFrame(), InterruptionFrame(), EndFrame()]


@pytest.mark.parametrize("direction", FrameDirection)
async def test_any_stage_can_end_the_call_and_say_why(direction, autojump_clock):
    async def end(stage, _):
        await stage.push_frame(EndFrame("transferred"), direction)

    async with open_pipeline([Probe(), Probe({Note: end})]) as pipeline:
        await pipeline.queue_frame(Note())
        await pipeline.wait()
    assert pipeline.end_reason == "transferred"


async def test_an_interruption_shortens_the_drain():
    frames = [*[LLMTextFrame("x")] * 9, Note(), EndFrame(), Pause(1.5), InterruptionFrame()]
    run = await run_frames(Probe({TextFrame: 1}), frames)
    assert_frames(run.downstream, [TextFrame, InterruptionFrame, Note, At(1.5, EndFrame)])


async def test_a_hang_up_interrupts_and_drains_with_no_further_reply():
    stages = [Probe({LLMTextFrame: 9, Note: pushing(LLMTextFrame("again"))}), Probe()]
    run = await run_frames(stages, [LLMTextFrame("x"), Note(), Pause(1), HangUpFrame()])
    assert_frames(run.downstream, [HangUpFrame, Note, At(1, EndFrame("hang_up"))])


async def test_a_stuck_drain_names_the_stuck_stage_not_those_waiting_for_it(autojump_clock):
    stages = [Probe(), Probe({Note: 999}, name="Stuck"), Probe()]
    with pytest.raises(PipelineError, match=r"Stuck .* no progress for 5 s on Note") as caught:
        await run_frames(stages, [*[Note()] * 100, Pause(1)], drain_timeout=5)
    assert (caught.value.stage, trio.current_time()) == ("Stuck", 6)
    assert [stage.cleanups for stage in stages] == [1, 1, 1]


async def test_a_slow_drain_that_makes_progress_finishes():
    run = await run_frames(Probe({Note: 4}), [Note()] * 10, drain_timeout=5)
    assert (len(run.downstream), run.duration) == (10, 40)


async def test_progress_for_ever_meets_the_overall_limit(autojump_clock):
    async def again(stage, frame):
        await trio.sleep(1)
        await stage.push_frame(frame, FrameDirection.UPSTREAM)

    stages = [Probe({Note: pushing(Note())}, forwards=False), Probe({Note: again}, forwards=False)]
    with pytest.raises(PipelineError, match="still busy after 100 s"):
        await run_frames(stages, [Note()], drain_limit=100)


class Microphone(Probe):
    async def setup(self):
        self.start_task(self.listen, daemon=True)

    async def listen(self):
        while True:
            await self.push_frame(audio())
            await trio.sleep(0.02)


async def test_input_audio_is_not_busy():
    run = await run_frames([Microphone(), Probe({InputAudioRawFrame: 0.03})], [Pause(1)])
    assert run.duration < 3  # though the stage never catches up


async def test_input_audio_is_not_progress(autojump_clock):
    with pytest.raises(PipelineError, match="no progress"):
        await run_frames([Microphone(), Probe({Note: 99})], [Note()], drain_timeout=5)
    assert trio.current_time() == 5


async def test_work_with_its_own_timeout_is_progress(autojump_clock):
    async def tool(stage, _):
        with stage.working(has_own_timeout=True):
            await trio.sleep(20)

    assert (await run_frames(Probe({Note: tool}), [Note()], drain_timeout=5)).duration == 20


async def test_a_stage_that_waits_for_its_own_pipeline_gets_an_error_not_a_hang():
    with pytest.raises(PipelineError) as caught:
        await run_frames(Probe({Note: lambda stage, _: stage.pipeline.wait()}), [Note()])
    assert "own stages" in str(caught.value.__cause__)
