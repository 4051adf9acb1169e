"""P9: the context holds what the caller heard, in order."""

import pytest
from stages import Probe, Speaker, make_agent, said

from pipeflow import (
    CancelFrame,
    EndFrame,
    Frame,
    FrameProcessor,
    InputTextRawFrame,
    InterruptionFrame,
    LLMContextAggregatorPair,
    LLMMessagesAppendFrame,
    LLMRunFrame,
    TextFrame,
    TTSSpeakFrame,
    TTSTextFrame,
)
from pipeflow.testing import Pause, ScriptedLLM, ScriptedTTS, run_frames, simulate_call

BOOKED = "Your table is booked for Friday."
both_positions = pytest.mark.parametrize("assistant_first", [False, True])


@both_positions
@pytest.mark.parametrize(
    ("after", "heard"), [(0.3, None), (0.45, "Your"), (1.35, "Your table"), (1.45, "Your table is")]
)
async def test_a_barge_in_leaves_only_the_heard_words(assistant_first, after, heard):
    async def script(caller):
        await caller.say("Book it")
        await caller.barge_in("No wait", after=after)
        await caller.listen()

    llm = ScriptedLLM([BOOKED, "Okay."])
    call = await simulate_call(make_agent(llm, assistant_first=assistant_first), script)
    cut = [("assistant", heard)] if heard else []
    assert said(call.requests[1]) == [("user", "Book it"), *cut, ("user", "No wait")]
    assert call.heard == [*[heard][: bool(heard)], "Okay."]
    assert said(call.messages)[-1] == ("assistant", "Okay.")


@both_positions
async def test_a_hang_up_keeps_the_heard_words(assistant_first):
    async def script(caller):
        await caller.wait(0.95)

    agent = make_agent(ScriptedLLM([]), greeting=BOOKED, assistant_first=assistant_first)
    call = await simulate_call(agent, script)
    assert (call.heard, said(call.messages)) == (["Your table"], [("assistant", "Your table")])
    assert (call.end_reason, call.duration) == ("hang_up", 0.95)


async def test_the_order_holds_when_heard_words_reach_the_aggregator_late():
    async def script(caller):
        await caller.wait(1.45)
        await caller.type("Robin.")
        await caller.listen()

    llm, late = ScriptedLLM(["Thanks."]), Probe({TextFrame: 1})
    call = await simulate_call(
        make_agent(llm, greeting="What name shall I use?", extra=[late]), script
    )
    assert said(call.requests[0]) == [("assistant", "What name shall"), ("user", "Robin.")]


@pytest.mark.parametrize("text", ["はい、承知しました。", "내일 만나요", "One.  Two?\nThree."])
@pytest.mark.parametrize("word_timings", [False, True])
async def test_a_whole_reply_is_stored_with_its_own_spacing(text, word_timings):
    agent = make_agent(ScriptedLLM([text]), tts=ScriptedTTS(word_timings=word_timings))
    assert said((await simulate_call(agent, ["Hi"])).messages)[-1] == ("assistant", text)


class Redactor(FrameProcessor):
    async def process_frame(self, frame, direction):
        if isinstance(frame, TextFrame):
            frame = TextFrame(frame.text.replace("4242", "blank"))
        await self.push_frame(frame, direction)


@pytest.mark.parametrize("position", range(5))
async def test_a_stage_that_swaps_text_frames_for_plain_ones_works_anywhere(position):
    user, assistant = pair = LLMContextAggregatorPair()
    stages = [
        user,
        ScriptedLLM(["It is 4242 now."]),
        ScriptedTTS(),
        speaker := Speaker(),
        assistant,
    ]
    stages.insert(position, Redactor())
    await run_frames(stages, [InputTextRawFrame("PIN?")])
    stored = "It is 4242 now." if position < 2 else "It is blank now."
    assert said(pair.context.messages) == [("user", "PIN?"), ("assistant", stored)]
    assert speaker.words == (stored if position < 3 else "It is 4242 now.")


@pytest.mark.parametrize("with_tts", [False, True])
async def test_without_an_output_generated_text_counts_as_heard(with_tts):
    user, assistant = pair = LLMContextAggregatorPair()
    llm = ScriptedLLM(["One two. Three four five.", "Six."], token_delay=1)
    frames = [TTSSpeakFrame("Hi."), Pause(1), InputTextRawFrame("Go"), Pause(2.5)]
    await run_frames(
        [user, llm, *[ScriptedTTS()][:with_tts], assistant], [*frames, InputTextRawFrame("Stop")]
    )
    cut = "One two." if with_tts else "One two. Three"
    assert [text for _, text in said(pair.context.messages)] == ["Hi.", "Go", cut, "Stop", "Six."]


@both_positions
@pytest.mark.parametrize("ending", [CancelFrame, InterruptionFrame])
async def test_a_cut_reply_is_reported_as_interrupted(assistant_first, ending):
    assistant, events = LLMContextAggregatorPair().assistant, []
    assistant.add_event_handler("on_assistant_message", lambda *args: events.append(args[1:]))
    speaking = [ScriptedTTS(), Speaker()]
    stages = [assistant, *speaking] if assistant_first else [*speaking, assistant]
    await run_frames(stages, [TTSSpeakFrame("Hi."), TTSSpeakFrame(BOOKED), Pause(1.45), ending()])
    assert events == [("Hi.", False), ("Your table", True)]


@both_positions
async def test_a_stage_that_saves_on_the_end_has_the_last_reply(assistant_first):
    user, assistant = pair = LLMContextAggregatorPair()
    saved = []

    async def save(*_):
        saved.extend(said(pair.context.messages))

    speaking = [ScriptedTTS(), Speaker()]
    rest = [assistant, *speaking] if assistant_first else [*speaking, assistant]
    stages = [user, Probe({EndFrame: save}), ScriptedLLM([BOOKED], delay=1), *rest]
    run = await run_frames(stages, [InputTextRawFrame("Book it"), EndFrame()])
    assert saved == [("user", "Book it"), ("assistant", BOOKED)]
    assert [f.messages[0]["role"] for f in run.downstream.of(LLMMessagesAppendFrame)] == [
        "user",
        "assistant",
    ]
    assert run.downstream.times_of(Frame)[-1] == 4


class Shout(FrameProcessor):
    async def process_frame(self, frame, direction):
        if isinstance(frame, TTSTextFrame):
            frame = TTSTextFrame(frame.text.upper())
        await self.push_frame(frame, direction)


@pytest.mark.parametrize(
    ("ending", "rewrites", "stored"),
    [
        (InterruptionFrame, False, "Your table is"),
        (InterruptionFrame, True, "YOUR TABLE IS"),
        (CancelFrame, False, "Your table is"),
        (CancelFrame, True, "YOUR TABLE"),  # the last word must not get around the rewriter
    ],
)
async def test_heard_words_still_on_their_way_are_stored(ending, rewrites, stored):
    assistant = LLMContextAggregatorPair().assistant
    stages = [ScriptedTTS(), Speaker(), *[Shout()][:rewrites], Probe({TextFrame: 0.2}), assistant]
    await run_frames(stages, [TTSSpeakFrame(BOOKED), Pause(1.45), ending()])
    assert said(assistant.context.messages) == [("assistant", stored)]


async def test_a_request_made_during_a_reply_waits_to_include_it():
    user, assistant = LLMContextAggregatorPair()
    llm = ScriptedLLM([BOOKED, "Anything else?"])
    frames = [InputTextRawFrame("Book it"), Pause(1), LLMRunFrame()]
    await run_frames([user, llm, ScriptedTTS(), Speaker(), assistant], frames)
    assert said(llm.requests[1]) == [("user", "Book it"), ("assistant", BOOKED)]
