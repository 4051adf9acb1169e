import pytest
from stages import Speaker, boom

from pipeflow import (
    CancelFrame,
    EndFrame,
    FrameProcessor,
    HangUpFrame,
    InputTextRawFrame,
    LLMContextAggregatorPair,
    Pipeline,
    TranscriptionFrame,
    TurnAwareTranscriptProcessor,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.observers.turns import TurnTrackingObserver
from pipeflow.testing import Pause, ScriptedLLM, ScriptedTTS, run_frames


def tracking():
    tracker, events = TurnTrackingObserver(), []
    tracker.add_event_handler("on_turn_started", events.append)

    @tracker.event_handler("on_turn_ended")
    async def ended(observer, number, duration, interrupted):
        events.append((number, round(duration, 6), interrupted))

    return tracker, events


@pytest.mark.parametrize("first", [FrameProcessor, TurnAwareTranscriptProcessor])
@pytest.mark.parametrize(
    ("ending", "last"),
    [(EndFrame(), (2, 2.8, False)), (HangUpFrame(), (2, 2, True)), (CancelFrame(), (2, 2, True))],
)
async def test_a_turn_lasts_from_its_first_sound_to_the_next_turn(first, ending, last):
    tracker, events = tracking()
    user, assistant = LLMContextAggregatorPair()
    stages = [first(), user, ScriptedLLM(["Hi.", "One two three."]), ScriptedTTS(), Speaker()]
    speech = [UserStartedSpeakingFrame(), Pause(1), TranscriptionFrame("Count")]
    frames = [InputTextRawFrame("Hi"), Pause(3), *speech, UserStoppedSpeakingFrame(), Pause(1)]
    await run_frames([*stages, assistant], [*frames, ending], observers=[tracker, tracker])
    assert events == [1, (1, 3, False), 2, last]


async def test_it_needs_no_aggregator_and_no_output():
    tracker, events = tracking()
    frames = [TranscriptionFrame("x"), Pause(1), TranscriptionFrame("b"), Pause(2)]
    await run_frames(FrameProcessor(), frames, observers=[tracker])
    assert events == [1, (1, 1, False), 2, (2, 2, False)]


async def test_a_handlers_trouble_is_reported():
    tracker, pipeline, errors = TurnTrackingObserver(), Pipeline([FrameProcessor()]), []
    tracker.add_event_handler("on_turn_ended", boom)
    pipeline.add_event_handler("on_error", errors.append)
    await run_frames(pipeline, [InputTextRawFrame("Hi")], observers=[tracker])
    assert [each.stage for each in errors] == ["TurnTrackingObserver"]


async def test_one_tracker_follows_one_call():
    await run_frames(FrameProcessor(), [], observers=[tracker := TurnTrackingObserver()])
    with pytest.raises(ValueError, match="TurnTrackingObserver has already been used"):
        await run_frames(FrameProcessor(), [], observers=[tracker])
