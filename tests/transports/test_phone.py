"""A phone's stream on the virtual clock. Each word is 0.4 s of sound and 0.1 s of silence."""

import base64
import json
from contextlib import asynccontextmanager

import pytest
import trio
from carrier import CALL, Carrier, start
from lines import FakeLine

from pipeflow import (
    InputAudioRawFrame,
    InputDTMFFrame,
    LLMContext,
    LLMContextAggregatorPair,
    TTSSpeakFrame,
    open_pipeline,
)
from pipeflow.testing import ScriptedTTS
from pipeflow.transports.base import CallInfo
from pipeflow.transports.twilio import TwilioTransport

GOODBYE = "Thanks for calling, goodbye."
WORDS = ["One", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten."]
COUNT = " ".join(WORDS)


@asynccontextmanager
async def calling(**behaviour):
    async with trio.open_nursery() as nursery:
        carrier, context = Carrier(nursery, **behaviour), LLMContext()
        transport, (user, assistant) = carrier.transport, LLMContextAggregatorPair(context)
        stages = [transport.input(), user, ScriptedTTS(), transport.output(), assistant]
        async with open_pipeline(stages) as pipeline:
            yield carrier, pipeline
        await transport.finish("ended")
        carrier.stored = [each["content"] for each in context.messages]
        nursery.cancel_scope.cancel()


def heard_of_count(carrier):
    """By the carrier's account of what it played, not the pipeline's."""
    words = WORDS[: int((carrier.seconds_played + 0.1 + 1e-6) / 0.5)]
    return [" ".join(words)] if words else []


async def test_audio_goes_only_a_little_ahead(autojump_clock):
    async with calling() as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(COUNT))
    assert carrier.times_of("media") == pytest.approx([0, *(0.2 * n for n in range(24))])


@pytest.mark.parametrize("behind", [0, 0.3, 1.1])
async def test_the_context_is_exact_whenever_the_caller_interrupts(autojump_clock, behind):
    for step in range(50):
        async with calling(behind=behind) as (carrier, pipeline):
            await pipeline.queue_frame(TTSSpeakFrame(COUNT))
            await trio.sleep(0.013 + step * 0.13)
            await pipeline.interrupt()
            await trio.sleep(3)
        assert carrier.stored == heard_of_count(carrier), step


async def test_marks_returned_by_clear_say_nothing_of_the_next_reply(autojump_clock):
    async with calling(behind=1.5) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(COUNT))
        await trio.sleep(1.4)
        returned = len(carrier.times_of("mark"))
        await pipeline.interrupt()
        await pipeline.queue_frame(TTSSpeakFrame(GOODBYE))
    assert returned >= 3
    assert carrier.stored == [GOODBYE]
    assert carrier.line.closed_at == pytest.approx(1.4 + 1.5 + 2)


async def test_a_stall_does_not_cut_off_the_goodbye(autojump_clock):
    async with calling(stall=(0.9, 5.9)) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(GOODBYE))
    assert carrier.seconds_played == pytest.approx(2)
    assert carrier.line.closed_at == pytest.approx(7.3)


@pytest.mark.parametrize("at", [2, 4.5, 6.25, 7.5])
async def test_words_held_up_by_a_stall_were_not_heard(autojump_clock, at):
    async with calling(stall=(1.5, 5.5)) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(COUNT))
        await trio.sleep(at)
        await pipeline.interrupt()
    assert carrier.stored == heard_of_count(carrier) != [COUNT]


async def test_a_stall_between_two_marks_costs_at_most_the_audio_between_them(autojump_clock):
    async with calling(stall=(1.1, 5)) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(COUNT))
        await trio.sleep(4)
        await pipeline.interrupt()
    assert carrier.seconds_played == pytest.approx(0.8)
    assert (heard_of_count(carrier), carrier.stored) == (["One"], ["One two"])


async def test_a_carrier_that_stalls_for_good_is_given_up_on(autojump_clock):
    async with calling(stall=(0.9, 1000)) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(GOODBYE))
    assert carrier.line.closed_at == pytest.approx(2.3 + 8)


async def test_a_carrier_that_never_echoes_is_followed_by_the_clock(autojump_clock):
    async with calling(behind=0, echoes=lambda n: False) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(COUNT))
        await trio.sleep(3.2)
        await pipeline.interrupt()
        await pipeline.queue_frame(TTSSpeakFrame(GOODBYE))
    assert carrier.stored == [" ".join(WORDS[:6]), GOODBYE]
    assert carrier.line.closed_at == pytest.approx(3.2 + 2 + 2)


async def test_foreign_marks_confirm_nothing(autojump_clock):
    async with calling(behind=1) as (carrier, pipeline):
        await pipeline.queue_frame(TTSSpeakFrame(GOODBYE))
        await trio.sleep(1.9)
        for name in ["", "5", "intro", "²", "pipeflow-", "pipeflow-99", "pipeflow-" + "9" * 5000]:
            carrier.send({"event": "mark", "mark": {"name": name}})
    assert (carrier.line.closed_at, carrier.line.reason) == (pytest.approx(3), "ended")


async def test_audio_keys_and_the_hang_up_reach_the_pipeline(autojump_clock):
    async with trio.open_nursery() as nursery:
        carrier = Carrier(nursery)
        async with open_pipeline([carrier.transport.input()]) as pipeline:
            output = pipeline.output()
            await trio.sleep(1)
            carrier.send({"event": "dtmf", "dtmf": {"digit": "#"}})
            carrier.send({"event": "something-new"})
            payload = base64.b64encode(b"\xff\x80").decode()
            carrier.send({"event": "media", "media": {"payload": payload}})
            await trio.sleep(1)
            carrier.send({"event": "stop"})
            frames = [each async for each in output]
    assert InputDTMFFrame("#") in frames
    assert InputAudioRawFrame(b"\0\0" + (32124).to_bytes(2, "little"), 8000) in frames
    assert carrier.transport.end_reason == "hang_up"


async def test_keys_faster_than_a_keypad_can_send_them_end_the_call(autojump_clock):
    async with calling() as (carrier, _):
        for seconds_apart, reason in (0.08, None), (0.004, "too_fast"):
            for _ in range(500):
                carrier.send({"event": "dtmf", "dtmf": {"digit": "1"}})
                await trio.sleep(seconds_apart)
            assert carrier.line.reason == reason


@pytest.mark.parametrize(
    "messages",
    [
        [start(), start()],
        [start(mediaFormat={"encoding": "audio/l16", "sampleRate": 8000, "channels": 1})],
        [start({"pipeflow0": "bm90IGpzb24"})],
        [start(), {"event": "dtmf", "dtmf": {"digit": "12"}}],
        [start(), {"event": "media"}],
    ],
)
async def test_a_malformed_stream_is_closed(autojump_clock, messages):
    line = FakeLine()
    TwilioTransport(line, CallInfo(), None)
    for message in messages:
        assert line.reason is None
        line.on_message(json.dumps(message))
    assert line.reason == "bad_message"


@pytest.mark.parametrize("padding", [[[]] * 50_000, "x" * 2_000_000], ids=["values", "length"])
@pytest.mark.parametrize("kind", [str, str.encode])
async def test_a_huge_message_ends_its_call_without_being_parsed(padding, kind):
    TwilioTransport(line := FakeLine(), CallInfo(), None)
    line.on_message(kind(json.dumps({"event": "media", "media": {"payload": "A" * 200_000}})))
    assert line.reason is None
    line.on_message(kind(json.dumps({"event": "connected", "padding": padding})))
    assert line.reason == "message_too_big"


async def test_an_applications_own_twiml_gives_its_parameters(autojump_clock):
    transport = TwilioTransport(FakeLine(), CallInfo(), None)
    transport.line.on_message(json.dumps(start({"team": "sales"})))
    assert transport.call == CallInfo(parameters={"team": "sales"}, carrier_id=CALL)
