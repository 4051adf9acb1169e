from pipeflow import (
    InterruptionFrame,
    LLMFullResponseEndFrame,
    LLMTextFrame,
    SentenceAggregator,
    TextFrame,
    TranscriptionFrame,
)
from pipeflow.testing import At, Pause, assert_frames, run_frames


async def test_a_sentence_leaves_as_soon_as_the_next_begins():
    frames = [TextFrame("Dr. Vale is"), TextFrame(" in."), Pause(0.1), TextFrame(" Go"), Pause(1)]
    run = await run_frames(SentenceAggregator(), frames)
    assert_frames(
        run.downstream, [At(0.1, TextFrame("Dr. Vale is in.")), At(1.1, TextFrame(" Go"))]
    )


async def test_a_doubtful_stop_waits_for_more_text_or_a_short_pause():
    frames = [TextFrame("It is $4."), Pause(0.1), TextFrame("50."), Pause(5)]
    run = await run_frames(SentenceAggregator(), frames)
    assert_frames(run.downstream, [At(1.6, TextFrame("It is $4.50."))])
    run = await run_frames(SentenceAggregator(), [TextFrame("It is open."), Pause(5)])
    assert_frames(run.downstream, [At(0.3, TextFrame("It is open."))])


async def test_the_end_of_a_response_flushes_ahead_of_itself():
    frames = [LLMTextFrame("No stop"), TranscriptionFrame("Hi"), LLMFullResponseEndFrame()]
    run = await run_frames(SentenceAggregator(), frames)
    assert run.downstream == [frames[1], TextFrame("No stop"), frames[2]]


async def test_an_interruption_drops_half_a_reply_but_not_text_that_survives():
    kept = TextFrame("The caller said")
    kept.interruptible = False
    cut = [Pause(1), InterruptionFrame()]
    run = await run_frames(SentenceAggregator(), [LLMTextFrame("Half a"), *cut, kept, *cut])
    assert run.downstream.texts == ["The caller said"]
