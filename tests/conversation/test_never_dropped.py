"""No word is dropped for what it says, and no call goes dead."""

import pytest
import trio
from stages import Probe, make_agent, said

from pipeflow import (
    InterimTranscriptionFrame,
    LLMContextAggregatorPair,
    LLMContextFrame,
    LLMUserAggregatorParams,
    ToolContext,
    TranscriptionFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.testing import (
    Echo,
    Pause,
    ScriptedLLM,
    ScriptedSTT,
    ToolCall,
    run_frames,
    simulate_call,
)

START, STOP = UserStartedSpeakingFrame, UserStoppedSpeakingFrame
FILLER = "The room is on the first floor and it looks out over the old harbour."
on_any_line = pytest.mark.parametrize("echo", [None, Echo(0.4)], ids=["clean", "echoing"])


def over_the_reply(words, after):
    async def script(caller):
        await caller.say("Hello.")
        await caller.barge_in(words, after=after)
        await caller.wait(30)

    return script


@on_any_line
@pytest.mark.parametrize(
    ("announcement", "objection"),
    [
        ("I will cancel the order for the red lamp and refund you.",
         "Don't cancel the order for the red lamp."),
        ("I will ring two two four one nine nine six three eight now.",
         "Two two four one nine nine six three five."),
        ("If this is an emergency, hang up and dial for help instead.", "This is an emergency."),
    ],
)  # fmt: skip
async def test_the_bots_own_words_from_the_caller_stop_a_tool(announcement, objection, echo):
    async def act(ctx: ToolContext):
        return "done" if await ctx.say(announcement) else "stopped"

    agent = make_agent(ScriptedLLM([ToolCall("act"), "Sorry."]), tools=[act])
    call = await simulate_call(agent, over_the_reply(objection, 4.6), echo=echo)
    assert [each.result for each in call.tool_calls] == ["stopped"]
    assert said(call.messages)[-2:] == [("user", objection), ("assistant", "Sorry.")]


@on_any_line
@pytest.mark.parametrize("minimum", [1, 3])
@pytest.mark.parametrize(
    ("prompt", "words", "after"),
    [
        (f"Say yes to confirm the payment. {FILLER}", "Yes.", 1.2),
        (f"To go ahead just say okay. {FILLER}", "Okay.", 4.2),
        (f"Please confirm that you want to cancel. {FILLER}", "Sure.", 3),
        (f"Let me know if Friday suits. {FILLER}", "Yeah.", 4.2),
        (f"I need your approval for this. {FILLER}", "Yes.", 3.2),
        (f"Shall I book it? It is forty dollars. We take cards. {FILLER}", "Yes.", 6.2),
        (f"For invoices say billing, and for faults say repairs. {FILLER}", "Billing.", 2.1),
        (f"Which would you like? Speak to a person. {FILLER}", "Speak to a person.", 3.8),
        (FILLER, "Okay.", 7.3),
        (FILLER, "Hmm.", 6.8),
    ],
)  # fmt: skip
async def test_an_answer_to_a_prompt_or_over_the_last_words_is_a_turn(
    prompt, words, after, minimum, echo
):
    agent = make_agent(ScriptedLLM([prompt, "Done."]), min_words_to_interrupt=minimum)
    call = await simulate_call(agent, over_the_reply(words, after), echo=echo)
    assert said(call.messages)[2:] == [("user", words), ("assistant", "Done.")]


@on_any_line
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (FILLER, "Yeah."),
        (f"I can confirm your booking. {FILLER}", "Okay."),
        (f"They say it is lovely. {FILLER}", "Right."),
        (f"Please hold on a moment. {FILLER}", "Sure."),
        (f"Is it for two? {FILLER}", "Hmm."),
    ],
)
async def test_a_murmur_in_the_middle_lets_the_reply_go_on(reply, words, echo):
    agent = make_agent(ScriptedLLM([reply]))
    call = await simulate_call(agent, over_the_reply(words, 3.2), echo=echo)
    assert (call.heard, len(call.requests)) == ([reply], 1)


async def test_a_question_still_stands_after_more_speech_but_not_after_its_answer():
    async def look(ctx: ToolContext):
        await ctx.say(FILLER)

    async def script(caller):
        await caller.type("Hello.")
        await caller.wait(4)
        await caller.say("Yes.")
        await caller.wait(2)
        await caller.say("Yes.")
        await caller.listen()

    llm = ScriptedLLM([["Is Friday good?", ToolCall("look")], FILLER])
    call = await simulate_call(make_agent(llm, tools=[look]), script)
    assert said(call.messages)[-2:] == [("user", "Yes."), ("assistant", FILLER)]


async def goodbye(ctx: ToolContext, says: bool = False):
    if says:
        await ctx.say("Thanks for calling, and have a good day.")
        ctx.skip_follow_up()
    ctx.end_call("done")


@on_any_line
@pytest.mark.parametrize("after", [1, 3.9])
@pytest.mark.parametrize("says", [False, True])
async def test_words_over_the_goodbye_are_answered_and_ending_must_be_asked_again(
    says, after, echo
):
    async def script(caller):
        await caller.say("That is all.")
        await caller.barge_in("Wait, one more thing.", after=after)
        assert (await caller.listen()).endswith("Go ahead.")
        await caller.wait(120)
        await caller.say("Never mind.")
        await caller.wait(9)

    first = [ToolCall("goodbye", {"says": says})]
    first += [] if says else ["Thanks for calling, and have a good day."]
    llm = ScriptedLLM([*first, "Go ahead.", ToolCall("goodbye"), "Bye."])
    call = await simulate_call(make_agent(llm, tools=[goodbye]), script, echo=echo)
    assert (call.heard[-1], call.end_reason) == ("Bye.", "done")


@pytest.mark.parametrize("before_end", [0.05, 0.15])
async def test_the_end_waits_for_a_sound_that_is_still_being_told_from_the_echo(before_end):
    async def script(caller):
        await caller.type("That is all.")
        await caller.wait(7.5 - before_end)
        await caller.say("Wait.")
        await caller.wait(5)

    llm = ScriptedLLM([ToolCall("goodbye"), FILLER, "Go ahead."])
    call = await simulate_call(make_agent(llm, tools=[goodbye]), script, echo=Echo())
    assert (call.heard[-1], call.end_reason) == ("Go ahead.", "hang_up")


@on_any_line
@pytest.mark.parametrize("seconds", [0.3, 200])
async def test_a_noise_over_the_goodbye_does_not_keep_the_call_open(seconds, echo):
    async def script(caller):
        await caller.type("That is all.")
        await caller.wait(1)
        with trio.move_on_after(100):
            await caller.cough(seconds)
        await caller.wait(10)

    llm = ScriptedLLM([ToolCall("goodbye"), FILLER])
    call = await simulate_call(make_agent(llm, tools=[goodbye]), script, echo=echo)
    assert call.end_reason == "done"


async def asked_at(frames, **params):
    user = LLMContextAggregatorPair(user_params=LLMUserAggregatorParams(**params)).user
    run = await run_frames([user], frames)
    return run.downstream.times_of(LLMContextFrame), [
        text for _, text in said(user.context.messages)
    ]


@pytest.mark.parametrize(("params", "times"), [({}, [60, 123]), ({"longest_turn": 90}, [90])])
async def test_speech_with_no_pause_is_answered_at_the_longest_turn_and_none_is_lost(params, times):
    words = [f"Part {number}." for number in range(20)]
    frames = [each for text in words for each in (Pause(7), TranscriptionFrame(text))]
    asked, turns = await asked_at([START(), *frames], **params)
    assert (asked, " ".join(turns)) == (times, " ".join(words))


@pytest.mark.parametrize(("guess", "wait"), [([], 12), ([InterimTranscriptionFrame("I")], 5)])
@pytest.mark.parametrize("noise", [[Pause(1)], [STOP(), Pause(0.1), START(), Pause(0.9)]])
async def test_each_sentence_is_answered_though_the_noise_never_stops(guess, wait, noise):
    first, second = TranscriptionFrame("I need a taxi."), TranscriptionFrame("To the station.")
    frames = [START(), *guess, Pause(2), first, *noise * 30, second, *noise * 30]
    asked, turns = await asked_at(frames)
    assert asked == pytest.approx([2 + wait, 32 + wait], abs=0.11)
    assert turns == [first.text, second.text]


async def test_noise_after_a_sentence_is_given_up_once_a_piece_of_it_has_no_words():
    async def script(caller):
        await caller.say("I need a taxi.")
        with trio.move_on_after(30):
            await caller.cough(600)

    call = await simulate_call(make_agent(ScriptedLLM(["On its way."])), script)
    assert call.heard == ["On its way."]


async def test_a_long_story_within_the_limit_gets_one_answer():
    story = " ".join(f"word{number}" for number in range(110))
    call = await simulate_call(make_agent(ScriptedLLM(["I see."])), [story])
    assert said(call.messages) == [("user", story), ("assistant", "I see.")]


@pytest.mark.parametrize(
    "note",
    [
        *("[inaudible]", "(applause)", "[Musik]", "(咳)", "（拍手）", "【音楽】"),
        *("*tousse*", "<unk>", "{noise}"),
        *("[ruido] (risas).", "[BLANK_AUDIO]", "♪ la la la ♪", "♪", ".", "…", "¿?", "。", "- -"),
    ],
)  # fmt: skip
async def test_a_note_or_bare_punctuation_is_no_turn(note):
    async def script(caller):
        await caller.cough()
        await caller.wait(10)

    call = await simulate_call(make_agent(ScriptedLLM([]), stt=ScriptedSTT([note])), script)
    assert (call.messages, call.requests) == ([], [])


@pytest.mark.parametrize("text", ["(555) 0100", "[music] Hello", "[REDACTED]", "####", "5", "好"])
async def test_words_among_notes_or_hidden_by_the_transcriber_are_a_turn(text):
    call = await simulate_call(make_agent(ScriptedLLM(["Ok."]), stt=ScriptedSTT([text])), ["Hi"])
    assert said(call.messages) == [("user", text), ("assistant", "Ok.")]


@pytest.mark.parametrize("hidden", ["[card number]", "(removed)", "**** ****"])
async def test_what_a_redactor_leaves_is_a_turn(hidden):
    async def redact(stage, frame):
        frame.text = hidden

    async def run():
        user = LLMContextAggregatorPair().user
        await run_frames([Probe({TranscriptionFrame: redact}), user], [TranscriptionFrame("4242")])
        return said(user.context.messages)

    assert await run() == [("user", hidden)]
