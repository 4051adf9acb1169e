import math

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from stages import Note

from pipeflow import (
    ChannelProcessor,
    InterruptionFrame,
    LLMTextFrame,
    TextFrame,
    TranscriptionFrame,
    UserStartedSpeakingFrame,
)
from pipeflow.channels import (
    ChannelFullError,
    Collect,
    FanOut,
    Filter,
    Gate,
    KeepLatest,
    Map,
    Regroup,
    Route,
)
from pipeflow.testing import At, Pause, assert_frames, run_frames
from pipeflow.text.sentences import SentenceSplitter


async def through(compose, items):
    sender, receiver = trio.open_memory_channel(math.inf)
    async with compose(sender) as channel:
        for item in items:
            await channel.send(item)
    return [item async for item in receiver]


def is_even(number):
    return number % 2 == 0


@given(st.lists(st.integers()))
async def test_map_and_filter_compose_on_bare_channels(numbers):
    async def halve(number):
        return number // 2

    result = await through(lambda out: Filter(is_even, Map(halve, Map(str, out))), numbers)
    assert result == [str(number // 2) for number in numbers if is_even(number)]


async def test_collect_groups_between_markers_and_closing_flushes():
    def brackets(out):
        return Collect(Map("".join, out), start="[".__eq__, end="]".__eq__)

    assert await through(brackets, "x[ab]y[][cd[ef") == ["ab", "cd", "ef"]


async def test_collect_sends_early_at_its_limit():
    assert await through(lambda out: Collect(out, limit=2), range(5)) == [[0, 1], [2, 3], [4]]


async def test_branches_that_share_a_target_are_all_flushed_before_it_closes():
    def by_parity(out):
        return Route(is_even, Collect(out), Collect(out))

    assert await through(by_parity, range(4)) == [[0, 2], [1, 3]]
    assert await through(lambda out: FanOut(out, KeepLatest(out)), "ab") == ["a", "b", "b"]


async def test_regroup_cuts_a_stream_in_new_places():
    pieces = ["One. Tw", "o. Three"]
    result = await through(lambda out: Regroup(SentenceSplitter(), out), pieces)
    assert result == ["One.", " Two.", " Three"]


async def test_a_gate_holds_while_shut_and_is_bounded():
    sender, receiver = trio.open_memory_channel(9)
    gate = Gate(sender, limit=2)
    await gate.send(1)
    await gate.send(2)
    with pytest.raises(ChannelFullError, match="limit of 2"):
        await gate.send(3)
    assert receiver.statistics().current_buffer_used == 0
    await gate.open()
    await gate.send(4)
    gate.shut()
    await gate.send(5)
    gate.reset()
    await gate.aclose()
    assert [item async for item in receiver] == [1, 2, 4]
    with pytest.raises(trio.ClosedResourceError):
        await gate.send(6)


@pytest.mark.parametrize(
    ("holder", "expected"), [(Gate, [1, 2, 3]), (Collect, [[1, 2, 3]]), (KeepLatest, [3])]
)
async def test_a_cancelled_flush_loses_nothing(holder, expected, autojump_clock):
    sender, receiver = trio.open_memory_channel(0)
    channel = holder(sender)
    for item in 1, 2, 3:
        await channel.send(item)
    with trio.move_on_after(1):
        await channel.flush()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(channel.aclose)
        assert [item async for item in receiver] == expected


async def test_reset_reaches_through_a_composition_and_can_keep_some():
    sender, receiver = trio.open_memory_channel(9)
    async with Map(abs, Gate(sender)) as channel:
        for number in range(4):
            await channel.send(number)
        channel.reset(keep=is_even)
    assert [item async for item in receiver] == [0, 2]


def test_a_target_must_be_a_channel():
    with pytest.raises(TypeError, match="SendChannel, got list"):
        Map(str, [])


async def test_as_a_processor_an_interruption_discards_the_reply_and_the_end_flushes():
    frames = [LLMTextFrame("a"), Note(), UserStartedSpeakingFrame(), Pause(1), InterruptionFrame()]
    run = await run_frames(ChannelProcessor(Gate), [*frames, Pause(1)])
    assert_frames(run.downstream, [At(0, UserStartedSpeakingFrame), InterruptionFrame, At(2, Note)])


@pytest.mark.parametrize(("kind", "left"), [(TranscriptionFrame, ["ab"]), (LLMTextFrame, [])])
async def test_items_that_are_no_longer_frames_keep_the_fate_of_their_source(kind, left):
    def join(out):
        return Map(
            lambda frame: frame.text, Collect(Map(lambda parts: TextFrame("".join(parts)), out))
        )

    frames = [kind("a"), kind("b"), Pause(1), InterruptionFrame()]
    run = await run_frames(ChannelProcessor(join, handles=(TextFrame,)), frames)
    assert run.downstream.texts == left


async def test_an_unlatched_gate_sends_its_first_items_ahead_of_those_it_held():
    sender, receiver = trio.open_memory_channel(9)
    async with Gate(sender) as gate:
        await gate.send(3)
        gate.unlatch(1, 2)
        assert receiver.statistics().current_buffer_used == 0
        await gate.send(4)
        assert [receiver.receive_nowait() for _ in range(4)] == [1, 2, 3, 4]
