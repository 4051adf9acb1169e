import pytest
import trio
from stages import Note, Probe, Speaker

from pipeflow import (
    BaseNotifier,
    EndFrame,
    FrameDirection,
    GatedAggregator,
    GatedLLMContextAggregator,
    InputTextRawFrame,
    InterruptionFrame,
    LLMContext,
    LLMContextAggregatorPair,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    PipelineError,
    TextFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    open_pipeline,
)
from pipeflow.testing import At, Pause, ScriptedLLM, ScriptedTTS, assert_frames, run_frames

OPEN, SHUT = Note("open"), Note("shut")


def gate(**options):
    return GatedAggregator(lambda frame: frame == OPEN, lambda frame: frame == SHUT, **options)


async def test_the_opening_frame_goes_first_and_the_closing_one_is_held():
    a, b, c = map(TextFrame, "abc")
    run = await run_frames(gate(start_open=True), [a, SHUT, b, Pause(1), OPEN, c])
    assert_frames(run.downstream, [At(0, a), At(1, OPEN), At(1, SHUT), At(1, b), At(1, c)])


async def test_signals_pass_a_closed_gate_and_can_work_it():
    speaking = GatedAggregator(UserStoppedSpeakingFrame, UserStartedSpeakingFrame, start_open=True)
    frames = [UserStartedSpeakingFrame(), Note(), Pause(2), UserStoppedSpeakingFrame()]
    run = await run_frames(speaking, frames)
    assert_frames(run.downstream, [At(0, frames[0]), At(2, frames[-1]), At(2, Note)])


async def test_an_interruption_drops_the_held_reply_and_keeps_the_rest():
    frames = [
        LLMTextFrame("bot"),
        TranscriptionFrame("caller"),
        Pause(1),
        InterruptionFrame(),
        OPEN,
    ]
    assert (await run_frames(gate(), frames)).downstream.texts == ["caller"]


async def test_a_closed_gate_lets_the_call_end_and_plays_nothing_but_loses_no_words():
    async def end_soon(stage, _):
        await trio.sleep(1)
        await stage.push_frame(EndFrame(), FrameDirection.UPSTREAM)

    stages = [
        gate(timeout=9),
        ScriptedTTS(),
        speaker := Speaker(),
        Probe({UserStartedSpeakingFrame: end_soon}),
    ]
    frames = [
        TTSSpeakFrame("Held."),
        TranscriptionFrame("Mine"),
        UserStartedSpeakingFrame(),
        Pause(5),
    ]
    run = await run_frames(stages, frames)
    assert_frames(run.downstream, [..., At(1, TranscriptionFrame("Mine")), At(1, EndFrame)])
    assert speaker.played == b""


async def test_a_gate_times_out_from_when_it_began_to_hold():
    frames = [Pause(1), TTSSpeakFrame("Hello there."), Pause(2), Note(), Pause(9)]
    await run_frames([gate(timeout=3), ScriptedTTS(), speaker := Speaker()], frames)
    assert (speaker.words, speaker.writes[0] - speaker.writes[-1]) == (
        "Hello there.",
        pytest.approx(-0.8),
    )
    assert speaker.writes[0] == 4


async def test_a_gate_that_overflows_is_named():
    with pytest.raises(PipelineError, match="GatedAggregator") as caught:
        await run_frames(gate(limit=3), [Note()] * 4)
    assert "limit of 3" in str(caught.value.__cause__)


async def approvals(script, **options):
    """Plays a script of request numbers, "!" to approve, "x" to interrupt and "." to wait."""
    notifier = BaseNotifier()

    async def notify(*_):
        await notifier.notify()

    steps = {"!": Note(), "x": InterruptionFrame(), ".": Pause(2)}
    frames = [
        each
        for step in script
        for each in (steps.get(step) or LLMContextFrame(LLMContext(settings={"n": step})), Pause(0))
    ]
    gated = GatedLLMContextAggregator(notifier=notifier, **options)
    run = await run_frames([Probe({Note: notify}), gated], frames)
    return "".join(frame.context.settings["n"] for frame in run.downstream.of(LLMContextFrame))


@pytest.mark.parametrize(
    ("script", "options", "released"),
    [
        ("1.", {}, ""),
        ("1!2", {}, "1"),
        ("12!", {}, "2"),
        ("!x1x2", {}, "1"),
        ("!!12", {}, "1"),
        ("1x!2", {}, ""),
        ("1x!!2!", {}, "2"),
        ("x1x2", {"start_open": True}, "1"),
        ("1.2", {"timeout": 1}, "1"),
        ("1.!2", {"timeout": 1}, "1"),
        ("1.!2", {"timeout": 1, "drop_on_timeout": True}, ""),
    ],
)
async def test_an_approval_releases_one_request_and_never_passes_to_another(
    script, options, released
):
    assert await approvals(script, **options) == released


async def test_an_approval_just_before_the_end_still_counts():
    notifier, last = BaseNotifier(), Probe()
    async with open_pipeline([GatedLLMContextAggregator(notifier=notifier), last]) as pipeline:
        await pipeline.queue_frame(request := LLMContextFrame(LLMContext()))
        await pipeline.wait_until_quiet()
        await notifier.notify()
    assert last.seen[1:] == [request, EndFrame()]


async def test_a_notifier_wakes_all_who_wait_or_else_the_next(autojump_clock):
    notifier = BaseNotifier()
    await notifier.notify()
    with trio.fail_after(5):
        await notifier.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(notifier.wait)
            nursery.start_soon(notifier.wait)
            await trio.sleep(1)
            assert len(nursery.child_tasks) == 2
            await notifier.notify()


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="timeout"):
        gate(timeout=0)
    with pytest.raises(TypeError, match="BaseNotifier"):
        GatedLLMContextAggregator(notifier=BaseNotifier)


async def test_a_gate_that_opens_on_a_responses_end_keeps_it_in_order():
    start, end = LLMFullResponseStartFrame, LLMFullResponseEndFrame
    frames = [start(), LLMTextFrame("Hi"), Pause(1), end()]
    run = await run_frames(GatedAggregator(end, start, True), frames)
    assert_frames(run.downstream, [At(1, start), LLMTextFrame, end])


async def test_an_early_approval_dies_with_a_request_that_never_reached_the_gate():
    notifier = BaseNotifier()
    await notifier.notify()
    stages = [Probe({LLMContextFrame: 2}), GatedLLMContextAggregator(notifier=notifier)]
    ask = LLMContextFrame(LLMContext())
    run = await run_frames(stages, [ask, Pause(1), InterruptionFrame(), ask, Pause(5)])
    assert run.downstream == [InterruptionFrame()]


@pytest.mark.parametrize(("words", "replies"), [("", 1), ("And more", 0)])
async def test_an_approval_outlasts_a_cough_but_not_more_words(words, replies):
    user, assistant = pair = LLMContextAggregatorPair()
    gated = GatedLLMContextAggregator(notifier=BaseNotifier(), start_open=True)
    sound = [UserStartedSpeakingFrame(), TranscriptionFrame(words), UserStoppedSpeakingFrame()]
    stages = [user, gated, ScriptedLLM(["Done."] * 2, delay=2), assistant]
    await run_frames(stages, [InputTextRawFrame("Pay"), Pause(1), *sound])
    assert [each["role"] for each in pair.context.messages].count("assistant") == replies
