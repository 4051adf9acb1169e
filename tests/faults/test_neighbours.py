"""Other cases of the same kinds, with default settings and each shape of pipeline."""

import pytest
import trio
from faults.scenes import FIVE_SECONDS, START, STOP, Final, Scene, Typed, results, speech

from pipeflow import EndFrame, TTSSpeakFrame
from pipeflow.testing import ScriptedLLM, ScriptedStreamingTTS, ScriptedSTT, ToolCall

BOOK, SHIPPED = "Book a table.", "Your order has shipped."


@pytest.fixture(params=["usual", "streaming", "assistant first"])
def make_scene(request):
    def make(llm=(), **options):
        tts = ScriptedStreamingTTS(by_word=True) if request.param == "streaming" else None
        return Scene(llm, tts=tts, assistant_first=request.param == "assistant first", **options)

    return make


def words_of_caller(record):
    return " ".join(text for role, text in record if role == "user")


@pytest.mark.parametrize(
    ("words", "cues"),
    [
        (BOOK, [*speech(0, 1.2), (1, Final(BOOK)), (1.05, Final(BOOK))]),
        (BOOK, [*speech(0, 1.2), (1, Final(BOOK)), (2.5, Final(BOOK))]),
        (BOOK, [*speech(0, 1, BOOK), (2, Final("book a table"))]),
        (BOOK, [*speech(0, 1, BOOK), (4, Final(BOOK))]),
        ("Yes.", [(0, Final("Yes.")), (0.05, Final("Yes."))]),
        ("予約します。", [*speech(0, 1, "予約します。"), (1.1, Final("予約します。"))]),
        (f"Hi. {BOOK}", [*speech(0, 1), *[(1, Final("Hi.")), (1, Final(BOOK))], (2, Final(BOOK))]),
    ],
)
async def test_f5_a_transcript_sent_twice_counts_once(make_scene, words, cues):
    call = await (scene := make_scene([FIVE_SECONDS])).play(*cues)
    assert (words_of_caller(scene.context), words_of_caller(scene.transcript)) == (words, words)
    assert call.heard == [FIVE_SECONDS]


@pytest.mark.parametrize(
    ("words", "cues"),
    [
        ("five", [*speech(0, 1, "five"), (1.1, Final("five"))]),
        ("5 5", [*speech(0, 2, "5 5"), (2.1, Final("5 5"))]),
        ("two four", [*speech(0, 2, "two four"), (1, Final("two four"))]),
        ("two four", [*speech(0, 1), *speech(1.1, 2, "two four"), (2.2, Final("two four"))]),
    ],
)
async def test_f6_words_said_twice_count_twice(make_scene, words, cues):
    await (scene := make_scene(["Sure."])).play(*cues)
    assert scene.context == [("user", f"{words} {words}"), ("assistant", "Sure.")]


@pytest.mark.parametrize(("late", "mute"), [("for two.", "bot"), ("open", ()), ("okay", ())])
async def test_f6_late_words_are_not_taken_for_words_over_the_reply(make_scene, late, mute):
    scene = make_scene(lambda _: FIVE_SECONDS, mute=mute)
    call = await scene.play(*speech(0, 1, "Do you"), (1.6, Final(late)))
    assert (scene.context[0], call.heard) == (("user", f"Do you {late}"), [FIVE_SECONDS])


async def test_f6_an_answer_may_repeat_the_start_of_its_question(make_scene):
    scene = make_scene(["Monday at ten or Friday at nine?", "Sure."])
    await scene.play((0, Typed("When?")), *speech(3.2, 4.5, "Monday at ten"))
    assert scene.context[2:] == [("user", "Monday at ten"), ("assistant", "Sure.")]


async def test_f6_a_yes_transcribed_after_the_reply_went_on_still_answers(make_scene):
    scene = make_scene(["Is that good? I can also do it on another day.", "Sure."])
    await scene.play((0, Typed("When?")), *speech(1.2, 1.6), (3.5, Final("Yes")))
    assert scene.context[2:] == [("user", "Yes"), ("assistant", "Sure.")]


async def test_f1_a_hang_up_during_a_hold_ends_the_call_at_once(make_scene):
    scene = make_scene([FIVE_SECONDS])
    call = await scene.play((0, Typed("Hours?")), (1.45, START), hang_up=2)
    assert (call.duration, call.heard) == (2, ["We open at"])
    assert scene.context == scene.transcript == [("user", "Hours?"), ("assistant", "We open at")]


async def test_f15_a_cough_does_not_cut_a_goodbye(make_scene):
    cues = (0, TTSSpeakFrame(SHIPPED)), (0, EndFrame()), (0.7, lambda caller: caller.cough())
    call = await make_scene(stt=ScriptedSTT()).play(*cues)
    assert (call.heard, call.end_reason) == ([SHIPPED], "ended")


@pytest.mark.parametrize("note", [None, "[cough]", "(clears throat)"])
@pytest.mark.parametrize("at", [1.1, 1.6, 9], ids=["draft", "thinking", "silence"])
async def test_f17_a_cough_is_no_turn_even_if_it_is_transcribed(make_scene, note, at):
    scene = make_scene(ScriptedLLM(["Sure."], delay=1))
    call = await scene.play(*speech(0, 1, BOOK), *speech(at, at + 0.2, note))
    assert (scene.context, call.heard) == ([("user", BOOK), ("assistant", "Sure.")], ["Sure."])


@pytest.mark.parametrize("murmur", ["Mhm.", "Uh-huh.", "うん", "ええ。", "嗯"])
async def test_f17_a_murmur_does_not_cut_the_reply(make_scene, murmur):
    call = await make_scene([FIVE_SECONDS]).play((0, Typed("Hours?")), *speech(1, 1.4, murmur))
    assert (call.heard, len(call.requests)) == ([FIVE_SECONDS], 1)


async def test_f6_a_turn_that_a_redactor_left_in_brackets_is_a_turn(make_scene):
    assert (await make_scene(["Sure."]).play(*speech(0, 1, "[card number]"))).heard == ["Sure."]


async def test_f17_the_bots_words_said_back_straight_after_it_are_a_turn(make_scene):
    await (scene := make_scene(["Yes."])).play((0, TTSSpeakFrame(SHIPPED)), (2.2, Final(SHIPPED)))
    assert scene.context == scene.transcript
    assert scene.context[1:] == [("user", SHIPPED), ("assistant", "Yes.")]


async def test_f17_an_answer_straight_after_a_muted_echo_is_a_turn(make_scene):
    scene = make_scene(["Sure."], mute="bot")
    cues = (0.1, START), (1.6, STOP), (2, Final("Is Friday good?")), *speech(1.9, 2.3, "Yes")
    await scene.play((0, TTSSpeakFrame("Is Friday good?")), *cues)
    assert scene.context[1:] == [("user", "Yes"), ("assistant", "Sure.")]


@pytest.mark.parametrize(("cough", "idle_at"), [([], 15.5), (speech(9.9, 10.2), 16.7)])
async def test_f18_a_running_tool_is_not_idleness(make_scene, cough, idle_at):
    async def work():
        await trio.sleep(10)
        return "ok"

    scene = make_scene([["Let me see.", ToolCall("work")], "Done."], tools=[work], idle_timeout=5)
    call = await scene.play((0, Typed("Go")), *cough, hang_up=20)
    assert (scene.idle_at, results(call.messages)) == ([idle_at], ["ok"])
    assert call.heard == ["Let me see.", "Done."]


async def test_f18_idle_time_counts_from_the_end_of_a_notice(make_scene):
    scene = make_scene(idle_timeout=2)
    notice = TTSSpeakFrame(FIVE_SECONDS, uninterruptible=True)
    await scene.play((0, notice), *speech(1, 1.2), hang_up=8)
    assert scene.idle_at == [7]
