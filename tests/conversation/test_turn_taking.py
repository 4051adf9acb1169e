"""Holding for a sound, answering early, notices, muting, keys and idleness, in whole calls."""

import pytest
import trio
from stages import Probe, make_agent, said

from pipeflow import (
    BaseNotifier,
    EndFrame,
    GatedLLMContextAggregator,
    InputDTMFFrame,
    InterimTranscriptionFrame,
    LLMContext,
    LLMContextAggregatorPair,
    LLMContextFrame,
    LLMUserAggregatorParams,
    MetricsFrame,
    PipelineParams,
    TranscriptionFrame,
    TTSSpeakFrame,
    TurnAwareTranscriptProcessor,
    TurnDetector,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    open_pipeline,
    tool,
)
from pipeflow.testing import (
    ScriptedLLM,
    ScriptedStreamingTTS,
    ScriptedSTT,
    ScriptedTTS,
    ToolCall,
    simulate_call,
)

LONG = "Your table is booked for Friday at nine, by the window."


class Agent:
    def __init__(self, *responses, opening=(), tools=(), before=(), tts=None, delay=0, **params):
        self.llm, self.tts = ScriptedLLM(responses, delay=delay), tts or ScriptedTTS()
        self.pair = LLMContextAggregatorPair(
            LLMContext(tools=list(tools)), LLMUserAggregatorParams(**params)
        )
        self.opening, self.before, self.last = opening, before, Probe()
        self.transcript, self.stored = [], []
        self.pair.user.add_event_handler("on_user_message", self.stored.append)

    async def __call__(self, transport):
        transcript = TurnAwareTranscriptProcessor()
        transcript.add_event_handler(
            "on_transcript_update",
            lambda frame: self.transcript.extend((m.role, m.content) for m in frame.messages),
        )
        hearing = [transport.input(), ScriptedSTT(), transcript, self.pair.user, *self.before]
        stages = [*hearing, self.llm, self.tts, transport.output(), self.pair.assistant, self.last]
        async with open_pipeline(stages, params=PipelineParams(enable_metrics=True)) as pipeline:
            await pipeline.queue_frames(self.opening)
            await pipeline.wait()


def over_the_reply(words, after=1.3):
    async def script(caller):
        await caller.type("Hi")
        if words:
            await caller.barge_in(words, after=after)
        else:
            await caller.wait(after)
            await caller.cough()
        await caller.wait(30)

    return script


@pytest.mark.parametrize("tts", [ScriptedTTS, ScriptedStreamingTTS])
@pytest.mark.parametrize("after", [0.15, 1.3, 1.45, 4.2])
@pytest.mark.parametrize("sound", [None, "mm-hm", "Yeah, okay.", "[cough]"])
async def test_a_sound_that_is_no_turn_holds_the_reply_which_then_goes_on_whole(sound, after, tts):
    call = await simulate_call(agent := Agent(LONG, tts=tts()), over_the_reply(sound, after))
    assert (call.heard, len(call.requests)) == ([LONG], 1)
    assert said(call.messages) == [("user", "Hi"), ("assistant", LONG)]
    aside = [("user", sound)] if sound and sound != "[cough]" else []
    assert agent.transcript == said(call.messages) + aside


async def test_playback_stops_at_the_sound_and_not_at_its_words():
    call = await simulate_call(
        Agent(LONG, "Fine."), over_the_reply("I would rather come later", 1.45)
    )
    assert call.heard == ["Your table is", "Fine."]
    assert said(call.messages)[1] == ("assistant", "Your table is")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("No tables are free, so stop by or wait until nine.", "No."),
        ("No tables are free, so stop by or wait until nine.", "stop"),
        ("Wait here for one of our people to come.", "Wait!"),
        ("Is Friday good? I can also look at the weekend.", "Yes."),
        ("Would Friday at nine be good for you?", "mm-hm"),
        ("Monday at ten or Friday at nine? Both are free.", "Friday at nine"),
        (LONG, "Your table is not booked"),
    ],
)
async def test_an_objection_or_an_answer_always_interrupts(reply, words):
    agent = Agent(reply, "Fine.", min_words_to_interrupt=2)
    call = await simulate_call(agent, over_the_reply(words, 1.6))
    assert said(call.messages)[2:] == [("user", words), ("assistant", "Fine.")]
    assert agent.transcript == said(call.messages)


async def test_feedback_that_leads_on_to_more_is_all_one_turn():
    async def script(caller):
        await caller.type("Hi")
        await caller.barge_in("Okay", after=1)
        await caller.say("but not Friday")
        await caller.listen()

    call = await simulate_call(Agent(LONG, "Fine."), script)
    assert said(call.messages)[2] == ("user", "Okay but not Friday")


async def test_endless_little_sounds_or_one_endless_noise_do_not_stall_a_reply():
    async def rattles(caller):
        await caller.type("Hi")
        for _ in range(40):
            await caller.cough()
            await caller.wait(0.3)

    assert (await simulate_call(Agent(LONG), rattles)).heard == [LONG]

    async def drones(caller):
        await caller.type("Hi")
        await caller.cough(60)

    assert (await simulate_call(Agent(LONG, LONG), drones)).heard == [LONG]


async def test_no_tool_starts_while_the_caller_may_be_taking_it_back():
    async def script(caller):
        await caller.type("Book it")
        await caller.say("Wait, do not book it")
        await caller.listen()

    def book():
        pytest.fail("it ran")

    call = await simulate_call(Agent(ToolCall("book"), "Fine.", tools=[book], delay=1), script)
    assert (call.tool_calls, call.heard) == ([], ["Fine."])


def replies_after(words):
    async def script(caller):
        await caller.say(words)
        stopped = trio.current_time()
        await caller.barge_in("", after=0.1)
        script.delay = round(caller._output.replying_since - stopped, 3)

    return script


@pytest.mark.parametrize(
    ("words", "options", "delay"),
    [
        ("Hello", {"delay": 0.1}, 0.3),
        ("Hello", {"delay": 0.5}, 0.5),
        ("Hello", {"delay": 0.5, "early_answers": 0}, 0.8),
        ("My number is.", {"delay": 0.5}, 2.3),
        ("Friday and, um", {}, 1.8),
        ("Yes it is.", {}, 0.3),
    ],
)
async def test_the_answer_starts_at_the_pause_and_is_heard_once_the_turn_is_over(
    words, options, delay
):
    await simulate_call(Agent("Sure.", **options), script := replies_after(words))
    assert script.delay == delay


async def test_if_the_caller_goes_on_nothing_came_of_the_draft():
    async def script(caller):
        await caller.say("Book Friday")
        await caller.wait(0.1)
        await caller.say("no, Saturday")
        await caller.listen()

    ran = []

    def book(day: str):
        ran.append(day)

    def answer(messages):
        day = messages[0]["content"].split()[-1]
        return "Done." if len(messages) > 1 else [f"{day} it is.", ToolCall("book", {"day": day})]

    agent = Agent(tools=[book])
    agent.llm = ScriptedLLM(answer)
    call = await simulate_call(agent, script)
    assert (ran, call.heard) == (["Saturday"], ["Saturday it is.", "Done."])
    assert agent.stored == ["Book Friday no, Saturday"] == [call.requests[0][0]["content"]]
    assert "Friday it is" not in repr([agent.transcript, agent.last.seen, call.messages])
    assert MetricsFrame("LLMUserAggregator", "wasted_requests", 1) in agent.last.seen


async def test_drafts_are_capped_and_use_up_no_scripted_reply():
    async def script(caller):
        for word in "abcdefgh":
            await caller.say(f"word {word}x")
        await caller.listen()

    call = await simulate_call(agent := Agent("Only."), script)
    assert (call.heard, len(agent.llm.requests), agent.pair.user.wasted_requests) == (
        ["Only."],
        1,
        3,
    )


async def test_a_draft_is_asked_again_if_a_handler_changes_the_context():
    agent = Agent("Sure.")
    note = {"role": "system", "content": "They are a member."}
    agent.pair.user.add_event_handler(
        "on_user_message", lambda _: agent.pair.context.add_message(note)
    )
    call = await simulate_call(agent, ["Hello"])
    assert (call.requests[0][-1], call.heard) == (note, ["Sure."])


@pytest.mark.parametrize("reason", ["gate", "on_request"])
async def test_an_approval_gate_or_a_request_handler_turns_drafts_off(reason):
    gates = [GatedLLMContextAggregator(notifier=BaseNotifier(), start_open=True)]
    agent = Agent("Sure.", before=[probe := Probe(), *(gates if reason == "gate" else [])])
    if reason == "on_request":
        agent.llm.add_event_handler("on_request", lambda _: None)
    await simulate_call(agent, ["Hello"])
    assert [each.is_draft for each in probe.seen if isinstance(each, LLMContextFrame)] == [False]


@pytest.mark.parametrize(("verdict", "delay"), [(True, 0.3), (False, 1.8), (OSError(), 0.3)])
async def test_the_detector_can_be_replaced_by_one_that_listens(verdict, delay):
    class Listens(TurnDetector):
        audio_seconds = 1.0

        async def is_finished(self, text, audio):
            given.append((text, len(audio)))
            await trio.sleep(0.1)
            if isinstance(verdict, Exception):
                raise verdict
            return verdict

    given, script = [], replies_after("one two three and")
    await simulate_call(Agent("Sure.", turn_detector=Listens()), script)
    assert (given, script.delay) == ([("one two three and", 32_000)], delay)


@pytest.mark.parametrize("gap", [0.1, 0.5, 1.5])
async def test_a_transcript_that_comes_twice_is_one_turn(gap):
    async def script(caller):
        await caller.say("What are your hours?")
        await caller.wait(gap)
        await caller.pipeline.queue_frame(TranscriptionFrame("What are your hours?"))
        await caller.listen()

    call = await simulate_call(agent := Agent(LONG), script)
    assert (
        said(call.messages)
        == agent.transcript
        == [("user", "What are your hours?"), ("assistant", LONG)]
    )


@pytest.mark.parametrize(("keys", "asked_at"), [("42#", 1.0), ("42", 2.5)])
async def test_keys_are_one_turn_that_ends_on_hash_or_a_pause(keys, asked_at):
    async def script(caller):
        for key in keys:
            await caller.pipeline.queue_frame(InputDTMFFrame(key))
            await caller.wait(0.5)
        await caller.listen()

    agent = Agent("Thanks.", opening=[TTSSpeakFrame(LONG)], before=[probe := Probe()])
    call = await simulate_call(agent, script)
    assert (
        said(call.messages)
        == agent.transcript
        == [("user", f"[keypad: {keys}]"), ("assistant", "Thanks.")]
    )
    asked = [
        at for at, f in zip(probe.times, probe.seen, strict=True) if isinstance(f, LLMContextFrame)
    ]
    assert asked == [asked_at]


NOTICE = "This call is recorded for training purposes."


@pytest.mark.parametrize("how", ["say", "type", "long"])
async def test_a_notice_is_heard_whole_and_what_was_said_over_it_is_answered(how):
    words = "I need help" + " with so many things" * (2 if how == "long" else 0)

    async def script(caller):
        await caller.wait(0.6)
        await (caller.type if how == "type" else caller.say)(words)
        await caller.wait(20)

    opening = [TTSSpeakFrame(NOTICE, uninterruptible=True), TTSSpeakFrame("How can I help?")]
    call = await simulate_call(agent := Agent("Sure.", opening=opening), script)
    expected = [("assistant", NOTICE), ("user", words), ("assistant", "Sure.")]
    assert said(call.messages) == agent.transcript == expected


@pytest.mark.parametrize(("early_answers", "by_user"), [(0, False), (3, False), (0, True)])
@pytest.mark.parametrize("more", [[], ["at nine"]])
async def test_words_said_before_a_notice_stay_before_it(more, early_answers, by_user):
    async def script(caller):
        await caller.say("Book Friday")
        await caller.wait(0.1)
        send = agent.pair.user.push_frame if by_user else caller.pipeline.queue_frame
        await send(TTSSpeakFrame(NOTICE, uninterruptible=True))
        await caller.wait(1)
        for words in more:
            await caller.say(words)
        await caller.wait(20)

    call = await simulate_call(agent := Agent("Sure.", early_answers=early_answers), script)
    assert said(call.messages) == agent.transcript
    assert [text for _, text in agent.transcript] == ["Book Friday", NOTICE, *more, "Sure."]
    assert agent.stored == ["Book Friday", *more]


@pytest.mark.parametrize("typed_at", [0.1, 1.5])
async def test_words_that_come_once_notices_are_queued_follow_them_all(typed_at):
    async def script(caller):
        await caller.wait(typed_at)
        await caller.type("Help")
        await caller.wait(20)

    opening = [TTSSpeakFrame(text, uninterruptible=True) for text in (NOTICE, "Terms apply.")]
    agent = Agent("Sure.", opening=opening, tts=ScriptedTTS(delay=0.5))
    call = await simulate_call(agent, script)
    assert said(call.messages) == agent.transcript
    assert agent.transcript[-2:] == [("user", "Help"), ("assistant", "Sure.")]


async def test_the_speech_after_a_notice_can_be_interrupted():
    async def script(caller):
        await caller.wait(4.35)
        await caller.say("Stop")
        await caller.listen()

    opening = [TTSSpeakFrame(NOTICE, uninterruptible=True), TTSSpeakFrame("How can I help?")]
    assert (await simulate_call(Agent("Ok.", opening=opening), script)).heard == [
        NOTICE,
        "How can",
        "Ok.",
    ]


@pytest.mark.parametrize(
    ("mute", "answered"),
    [
        ("greeting", ["During a tool", "After"]),
        ("tools", ["Early", "After"]),
        ("bot", ["During a tool", "After"]),
    ],
)
async def test_muted_words_reach_neither_the_context_nor_the_transcript(mute, answered):
    async def slow():
        await trio.sleep(6)

    async def script(caller):
        await caller.wait(1)
        await caller.say("Early")
        await caller.wait(8)
        await caller.type("Go")
        await caller.wait(1)
        await caller.say("During a tool")
        await caller.wait(15)
        await caller.say("After")
        await caller.listen()

    agent = Agent(opening=[TTSSpeakFrame(LONG)], tools=[slow], mute=mute)
    agent.llm = ScriptedLLM(lambda m: ToolCall("slow") if m[-1]["content"] == "Go" else "Ok.")
    call = await simulate_call(agent, script)
    for record in said(call.messages), agent.transcript:
        assert [text for role, text in record if role == "user" and text != "Go"] == answered


async def test_speech_that_outlasts_the_muting_is_a_turn():
    async def script(caller):
        await caller.wait(0.5)
        await caller.say("I would like to move my booking")
        await caller.listen()

    call = await simulate_call(
        Agent("Ok.", opening=[TTSSpeakFrame("Hello there.")], mute="bot"), script
    )
    assert call.heard == ["Hello there.", "Ok."]


async def test_an_idle_event_lets_the_agent_prompt_and_then_hang_up():
    async def on_idle(user, count):
        fired.append((count, round(trio.current_time(), 3)))
        await user.push_frame(TTSSpeakFrame("Still there?") if count < 2 else EndFrame("idle"))

    async def script(caller):
        await caller.wait(7)
        await caller.type("Yes")
        await caller.wait(60)

    fired, agent = [], Agent("Good.", idle_timeout=5)
    agent.pair.user.add_event_handler("on_user_idle", on_idle)
    call = await simulate_call(agent, script)
    assert (fired, call.end_reason) == ([(1, 5), (1, 12.5), (2, 18.5)], "idle")


async def test_typed_text_keeps_its_place_between_two_utterances():
    async def script(caller):
        await caller.say("one")
        await caller.type("two")
        await caller.say("three")
        await caller.listen()

    call = await simulate_call(make_agent(ScriptedLLM(["Ok."]), stt=ScriptedSTT(delay=1)), script)
    assert said(call.messages)[0] == ("user", "one two three")


async def test_a_guess_that_never_becomes_words_only_holds_the_reply():
    async def script(caller):
        await caller.type("Hi")
        await caller.wait(1.3)
        guess = InterimTranscriptionFrame("can you")
        await caller.pipeline.queue_frames(
            [UserStartedSpeakingFrame(), guess, UserStoppedSpeakingFrame()]
        )
        await caller.listen()

    assert (await simulate_call(Agent(LONG), script)).heard == [LONG]


async def test_trouble_in_a_discarded_draft_is_no_event():
    async def script(caller):
        await caller.say("Book Friday")
        await caller.say("please")
        await caller.listen()

    agent = Agent()
    agent.llm = ScriptedLLM(lambda said: "Ok." if "please" in said[0]["content"] else OSError())
    call = await simulate_call(agent, script)
    assert (call.heard, call.errors, agent.pair.user.wasted_requests) == (["Ok."], [], 1)


async def test_a_reply_with_nothing_to_say_is_asked_for_again():
    assert (await simulate_call(Agent("🎉", "Hooray."), ["Hi"])).heard == ["Hooray."]


async def test_a_reply_that_goes_on_after_feedback_is_not_timed_as_a_new_one():
    await simulate_call(agent := Agent(LONG), over_the_reply("mm-hm"))
    assert [type(each).__name__ for each in agent.last.seen].count("TurnDelayFrame") == 1


async def test_a_tool_that_a_turn_cancels_earns_no_second_reply():
    @tool(cancel_on_interruption=True)
    async def look_up():
        try:
            await trio.sleep(9)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)

    async def script(caller):
        await caller.type("Look it up")
        await caller.wait(1)
        await caller.type("Never mind")
        await caller.listen()

    call = await simulate_call(Agent(ToolCall("look_up"), "Fine.", tools=[look_up]), script)
    assert (call.heard, "cancelled" in call.requests[1][2]["content"]) == (["Fine."], True)


@pytest.mark.parametrize(
    ("delay", "parts"),
    [(0.1, {"ScriptedLLM": 0.1, "LLMUserAggregator": 0.2}), (0.5, {"ScriptedLLM": 0.5})],
)
async def test_the_silence_is_charged_only_for_the_time_that_a_draft_waited(delay, parts):
    await simulate_call(agent := Agent("Sure.", delay=delay), ["Hello"])
    [measured] = [each for each in agent.last.seen if type(each).__name__ == "TurnDelayFrame"]
    assert measured.parts == pytest.approx(parts)
