"""Work, counted in lines of pipeflow that run, grows no faster than its input."""

import sys
from contextlib import contextmanager
from itertools import count

import pytest
import trio
from stages import Speaker, make_agent
from trio.testing import MockClock

from pipeflow import (
    InputTextRawFrame,
    LLMAssistantAggregator,
    LLMContext,
    LLMUserAggregator,
    StatelessTextTransformer,
    TextFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.testing import (
    Pause,
    ScriptedLLM,
    ScriptedTTS,
    assert_frames,
    run_frames,
    simulate_call,
)


@contextmanager
def lines_run():
    """Yields a counter, whose next value is how many there have been."""
    lines, earlier = count(), sys.gettrace()

    def trace(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("pipeflow."):
            next(lines)
            return trace
        return None

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


def work(stages, frames):
    with lines_run() as lines:
        trio.run(run_frames, stages, frames, clock=MockClock())  # on this thread, to be traced
    return next(lines)


def test_a_turn_does_not_read_the_whole_context_again():
    def typing(messages):
        context = LLMContext([{"role": "user", "content": str(n)} for n in range(messages)])
        return work(LLMUserAggregator(context), [InputTextRawFrame("Hi"), Pause(1)] * 50)

    assert typing(1000) < 1.5 * typing(10)


@pytest.mark.parametrize("pauses", [False, True])
def test_a_turn_of_many_transcripts(pauses):
    def speaking(phrases):
        start, stop = UserStartedSpeakingFrame(), UserStoppedSpeakingFrame()
        between = [stop, Pause(0.1), start] if pauses else []
        said = [each for n in range(phrases) for each in (TranscriptionFrame(f"a {n}"), *between)]
        return work(LLMUserAggregator(), [start, *said, stop])

    assert speaking(400) < 11 * speaking(40)


def test_a_long_reply_that_is_rewritten_after_it_is_heard():
    def hearing(words):
        voice, redactor = ScriptedTTS(seconds_per_word=0.01), StatelessTextTransformer(str.upper)
        stages = [voice, Speaker(), redactor, LLMAssistantAggregator()]
        return work(stages, [TTSSpeakFrame("word " * words)])

    assert hearing(500) < 11 * hearing(50)


def test_explaining_one_wrong_frame_among_many():
    def explaining(size):
        frames = [TextFrame(str(n)) for n in range(size)]
        with lines_run() as lines, pytest.raises(AssertionError, match=r"\n\+ +TextFrame.*'20'"):
            assert_frames(frames, frames[:20] + frames[21:])
        return next(lines)

    assert explaining(400) < 11 * explaining(40)


def test_a_turn_of_a_long_call_costs_what_one_of_a_short_call_does():
    def talking(turns):
        agent = make_agent(ScriptedLLM(lambda _: "It is."))
        with lines_run() as lines:
            trio.run(simulate_call, agent, ["Open?"] * turns, clock=MockClock())
        return next(lines)

    assert talking(100) < 10.2 * talking(10)
