"""The runtime's work, counted in lines run, grows no faster than the number of stages."""

import sys

import pytest
import trio
from stages import Note, Probe

from pipeflow import ParallelPipeline, open_pipeline


def in_a_row(count):
    return [Probe() for _ in range(count)]


def side_by_side(count):
    return [ParallelPipeline([[Probe()] for _ in range(count)])]


async def call(stages):
    async with open_pipeline(stages) as pipeline:
        for _ in range(5):
            await pipeline.queue_frame(Note())
            await pipeline.wait_until_quiet()
        await pipeline.interrupt()


def lines_run(stages):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_globals.get("__package__") == "pipeflow.runtime" else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        trio.run(call, stages)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("build", [in_a_row, side_by_side])
def test_ten_times_the_stages_is_ten_times_the_work(build):
    assert 7 < lines_run(build(300)) / lines_run(build(30)) < 12
