"""P2: frames arrive in order, one at a time, except for system frames during a real wait."""

import random

import pytest
import trio
from stages import Note, Probe, audio

from pipeflow import (
    EndFrame,
    FrameDirection,
    FrameProcessor,
    StartFrame,
    SystemFrame,
    TextFrame,
    Timer,
    UserStoppedSpeakingFrame,
)
from pipeflow.testing import At, Pause, assert_frames, run_frames


class OnlyNotes(Probe):
    handles = (Note,)


async def yield_once(*_):
    await trio.lowlevel.checkpoint()


@pytest.mark.parametrize("seed", range(5))
async def test_frames_of_all_kinds_keep_their_order_when_no_handler_waits(seed):
    choices = random.Random(seed).choices([audio, Note, lambda: TextFrame("x")], k=50)
    frames = [make() for make in choices]
    stages = [Probe(), OnlyNotes(), Probe({TextFrame: yield_once}), FrameProcessor(), Probe()]
    run = await run_frames(stages, frames)
    assert list(map(id, run.downstream)) == list(map(id, frames))


async def test_system_frames_pass_a_waiting_handler_and_ordered_ones_do_not():
    frames = [Note(1), Note(2), UserStoppedSpeakingFrame(), Pause(0.5), audio()]
    run = await run_frames(Probe({Note: 1}), frames)
    assert_frames(
        run.downstream,
        [At(0, UserStoppedSpeakingFrame), At(0.5, audio()), At(1, Note(1)), At(2, Note(2))],
    )


async def test_nothing_is_handled_while_a_system_handler_waits():
    stage = Probe({SystemFrame: 1})
    await run_frames(stage, [audio(), Note(), audio()])
    assert stage.times[1:4] == [0, 1, 1]


async def test_the_next_frame_waits_for_a_system_handler_that_began_meanwhile():
    stage = Probe({Note: 1, SystemFrame: 3})
    await run_frames(stage, [Note(1), audio(), Note(2)])
    assert stage.times[stage.seen.index(Note(2))] == 3


async def test_a_stage_sees_only_the_types_it_handles_but_is_not_overtaken():
    stage = OnlyNotes({Note: 1})
    run = await run_frames(stage, [Note(), TextFrame("after"), Pause(2), TextFrame("later")])
    assert stage.seen == [StartFrame(), Note(), EndFrame("end of run_frames")]
    assert_frames(run.downstream, [At(1, Note), At(1, TextFrame("after")), At(2, TextFrame)])


async def test_overriding_process_frame_resets_what_a_stage_handles():
    class Everything(OnlyNotes):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)

    stage = Everything()
    await run_frames(stage, [TextFrame("x")])
    assert stage.texts == ["x"]


async def test_upstream_frames_travel_back_in_order():
    async def reflect(stage, frame):
        await stage.push_frame(Note(frame.text), FrameDirection.UPSTREAM)

    run = await run_frames([Probe(), Probe({TextFrame: reflect})], map(TextFrame, "abc"))
    assert run.upstream == [Note("a"), Note("b"), Note("c")]


async def test_a_timer_takes_its_turn_among_frames_and_can_be_moved():
    class Debounce(FrameProcessor):
        def __init__(self):
            self.timer = Timer(self, lambda: self.push_frame(Note("quiet")))

        async def process_frame(self, frame, direction):
            if isinstance(frame, TextFrame):
                await trio.sleep(float(frame.text))
                self.timer.set(1)

    # The first setting comes due during the second handler, which then replaces it.
    run = await run_frames(Debounce(), [TextFrame("0"), Pause(0.5), TextFrame("2")])
    assert_frames(run.downstream, [At(3.5, Note("quiet"))])
