"""P9: no word of the caller's is lost, and a turn gets one reply."""

import pytest
import trio
from stages import Probe, said

from pipeflow import (
    CancelFrame,
    EndFrame,
    FrameDirection,
    HangUpFrame,
    InputTextRawFrame,
    InterimTranscriptionFrame,
    InterruptionFrame,
    LLMContextAggregatorPair,
    LLMContextFrame,
    LLMMessagesAppendFrame,
    LLMRunFrame,
    LLMUserAggregator,
    LLMUserAggregatorParams,
    STTStartedFrame,
    STTStoppedFrame,
    TextFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.testing import At, Pause, ScriptedLLM, assert_frames, run_frames

START, STOP, Final = UserStartedSpeakingFrame(), UserStoppedSpeakingFrame(), TranscriptionFrame


async def converse(frames, before=(), **options):
    user, assistant = pair = LLMContextAggregatorPair()
    llm = ScriptedLLM(lambda _: "Sure.", **options)
    await run_frames([*before, user, llm, assistant], frames)
    return said(pair.context.messages), llm


def answered(text):
    return [("user", text), ("assistant", "Sure.")]


async def test_a_turn_interrupts_and_after_its_silence_is_stored_announced_and_requested():
    run = await run_frames(LLMUserAggregator(), [START, Final("Hi"), Pause(1), STOP])
    announcement = LLMMessagesAppendFrame([{"role": "user", "content": "Hi"}], applied=True)
    assert_frames(
        run.downstream,
        [InterruptionFrame, START, STOP, At(1.3, announcement), At(1.3, LLMContextFrame)],
    )


@pytest.mark.parametrize(
    "frames",
    [
        [START, Final("Move"), Final(" my booking. "), STOP],
        [START, Final("Move"), STOP, Pause(0.2), START, Pause(5), Final("my booking."), STOP],
        [START, STOP, Pause(0.8), Final("Move my booking.")],
        [START, Final("Move"), STOP, Pause(0.6), Final("my booking.")],
        [
            START,
            Final("Move"),
            InterimTranscriptionFrame("my"),
            STOP,
            Pause(0.9),
            Final("my booking."),
        ],
        [STOP, Pause(0.1), Final("Move"), Pause(0.05), Final("my booking.")],
        [Final("Move my booking.")],
        [START, TextFrame("Move"), TextFrame("my booking."), STOP],
        [InputTextRawFrame("Move my booking.")],
        [START, STOP, InputTextRawFrame("my booking."), Pause(0.5), Final("Move")],
        [START, InputTextRawFrame("Move my booking."), STOP],
    ],
)
async def test_however_the_words_arrive_there_is_one_message_and_one_reply(frames):
    messages, _ = await converse(frames, delay=1)
    assert messages == answered("Move my booking.")


def sound(seconds=0.5):
    return [START, Pause(seconds), STOP, Pause(0.05)]


def typed(text):
    return [InputTextRawFrame(text), Pause(0.05)]


def transcribed(text):
    """As a segmented STT does it."""
    return [*([Final(text)] if text else []), STTStoppedFrame(had_words=bool(text))]


SEGMENT = [START, Pause(0.5), STTStartedFrame(), STOP, Pause(0.05)]
ORDERS = {
    "two utterances first": [*sound(), *sound(0.2), *typed("3"), START, Final("1"), Final("2")],
    "typed twice": [*sound(), *typed("2"), *sound(0.2), *typed("4"), Final("1"), Final("3")],
    "one is slow": [*sound(), *sound(), *typed("3"), Final("1"), Pause(0.6), Final("2")],
    "both are slow": [*sound(), *typed("2"), *sound(1.5), Final("1"), Final("3")],
    "a cough first": [*sound(), *typed("1"), *sound(1.5), Final("2"), *typed("3")],
    "a segmented cough first": [
        *[*SEGMENT, *typed("1"), *SEGMENT],
        *[*transcribed(""), *transcribed("2"), *typed("3")],
    ],
    "a segmented cough last": [
        *[*SEGMENT, *typed("2"), *SEGMENT, *typed("3"), Pause(2)],
        *[*transcribed("1"), *transcribed("")],
    ],
}


@pytest.mark.parametrize("order", ORDERS)
async def test_typed_text_keeps_its_place_among_transcripts_that_come_later(order):
    messages, _ = await converse([*ORDERS[order], STOP, Pause(5)], delay=1)
    assert messages == answered("1 2 3 4" if order == "typed twice" else "1 2 3")


async def test_user_stopped_may_overtake_the_transcript():
    slow = Probe({TranscriptionFrame: 0.7})
    messages, llm = await converse([START, Final("Hello"), STOP], before=[slow])
    assert (messages, len(llm.requests)) == (answered("Hello"), 1)


async def test_transcripts_are_joined_as_their_script_spaces_them():
    messages, _ = await converse([START, Final("予約を"), Final("お願いします。"), STOP])
    assert messages == answered("予約をお願いします。")


async def test_a_cough_does_not_cost_the_caller_their_reply_or_earn_a_second():
    cough = [START, Pause(0.2), STOP, Pause(5)]
    messages, llm = await converse(
        [InputTextRawFrame("Hours?"), Pause(0.5), *cough, *cough], delay=1
    )
    assert (messages, len(llm.requests)) == (answered("Hours?"), 2)


@pytest.mark.parametrize("ending", [HangUpFrame(), CancelFrame(), EndFrame()])
async def test_words_of_an_unfinished_turn_are_stored_and_not_answered(ending):
    messages, llm = await converse([START, Final("Cancel my order"), Pause(0.2), ending])
    assert (messages, llm.requests) == ([("user", "Cancel my order")], [])


async def test_a_turn_after_the_request_to_end_is_only_stored():
    async def speak_late(stage, _):
        for frame in START, Final("One more thing"), STOP:
            await stage.push_frame(frame)

    frames = [START, Final("Bye"), STOP, EndFrame()]
    messages, _ = await converse(frames, before=[Probe({EndFrame: speak_late})])
    assert messages == [*answered("Bye"), ("user", "One more thing")]


@pytest.mark.parametrize("run_llm", [False, True])
async def test_queued_messages_are_applied_once_and_answered_only_if_asked(run_llm):
    frame = LLMMessagesAppendFrame([{"role": "user", "content": "Psst"}], run_llm=run_llm)
    messages, _ = await converse([frame])
    assert messages == answered("Psst")[: 1 + run_llm]


async def test_a_run_frame_asks_for_a_reply_but_not_over_the_caller():
    messages, llm = await converse(
        [LLMRunFrame(), Pause(1), START, Pause(1), LLMRunFrame(), Pause(1), STOP]
    )
    assert (messages, len(llm.requests)) == ([("assistant", "Sure.")] * 2, 2)


async def test_outside_a_pipeline_user_stopped_commits_at_once():
    user = LLMUserAggregator()
    for frame in START, Final("Hello world"), STOP:
        await user.process_frame(frame, FrameDirection.DOWNSTREAM)
    assert user.context.messages == [{"role": "user", "content": "Hello world"}]


async def test_callbacks_replace_how_text_is_kept_and_stored():
    async def mask(aggregator, frame):
        aggregator._accumulate_text(frame.text.replace("darn", "***"))

    def stamp(aggregator):
        message = {"role": "user", "content": aggregator._accumulated_text, "at": 1}
        aggregator._context.add_message(message)

    params = LLMUserAggregatorParams(custom_accumulate_callback=mask, custom_append_callback=stamp)
    user = LLMUserAggregator(params=params)
    run = await run_frames(user, [START, Final("darn"), Final("it"), STOP])
    assert user.context.messages == [{"role": "user", "content": "*** it", "at": 1}]
    assert len(run.downstream.of(LLMContextFrame)) == 1


async def test_no_reply_is_asked_for_if_the_caller_goes_on_while_their_words_are_being_stored():
    params = LLMUserAggregatorParams(custom_append_callback=lambda _: trio.sleep(0.5))
    frames = [START, Final("I need"), STOP, Pause(0.5), START, Pause(2), Final("help"), STOP]
    run = await run_frames(LLMUserAggregator(params=params), frames)
    assert run.downstream.times_of(LLMContextFrame) == [3.3]


async def test_a_request_that_a_cough_dropped_is_made_again_though_a_filler_was_heard():
    frames = [InputTextRawFrame("Hours?"), Pause(1), START, Pause(0.1), TTSSpeakFrame("Hmm."), STOP]
    user, assistant = pair = LLMContextAggregatorPair()
    await run_frames([user, Probe({LLMContextFrame: 2}), ScriptedLLM(["Nine."]), assistant], frames)
    assert [text for _, text in said(pair.context.messages)] == ["Hours?", "Hmm.", "Nine."]


async def test_the_end_of_transcription_may_overtake_its_words():
    first = [STTStartedFrame(), Final("Hello"), STTStoppedFrame(had_words=True)]
    stt = [STTStartedFrame(), STOP, Pause(3), Final("world"), STTStoppedFrame(had_words=True)]
    slow = Probe({TranscriptionFrame: 2})
    messages, llm = await converse([START, *first, *stt], before=[slow])
    assert (messages, len(llm.requests)) == (answered("Hello world"), 1)
