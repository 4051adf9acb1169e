"""Input audio goes no further than the last stage that wants it, and misses none that does."""

import pytest
import trio.testing
from stages import Probe, audio

from pipeflow import FrameProcessor, InputAudioRawFrame, ParallelPipeline, open_pipeline

PLACES = {
    "after stages that don't want it": lambda ear: [FrameProcessor(), FrameProcessor(), ear],
    "in the first branch": lambda ear: [ParallelPipeline([ear], [FrameProcessor()])],
    "in the last branch": lambda ear: [ParallelPipeline([FrameProcessor()], [ear])],
    "after branches": lambda ear: [ParallelPipeline([FrameProcessor()], [Probe()]), ear],
}


@pytest.mark.parametrize("place", PLACES)
async def test_it_reaches_a_stage_that_wants_it_once(place):
    ear, sound = Probe(), audio()
    async with open_pipeline([*PLACES[place](ear), FrameProcessor()]) as pipeline:
        await pipeline.queue_frame(sound)
    assert [each for each in ear.seen if isinstance(each, InputAudioRawFrame)] == [sound]


async def test_it_reaches_an_output_that_is_opened_in_mid_call():
    async with open_pipeline([Probe(), FrameProcessor()]) as pipeline:
        await pipeline.queue_frame(audio())
        await trio.testing.wait_all_tasks_blocked()
        output = pipeline.output()
        await pipeline.queue_frame(later := audio())
        assert await output.receive() is later
