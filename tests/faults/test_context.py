"""The context and the transcript hold what was said and heard, and each turn has one reply."""

import pytest
import trio
from faults.scenes import FIVE_SECONDS, START, STOP, Final, Scene, Typed, now, speech
from stages import Probe, said

from pipeflow import ControlFrame, InterruptionFrame, TextFrame, TTSSpeakFrame
from pipeflow.services.tts import WordTiming
from pipeflow.testing import ScriptedLLM, ScriptedStreamingTTS, ScriptedSTT, ScriptedTTS


def interruptions(at):
    """By the application, and by a caller whose words are known only later."""
    cues = [[(at, InterruptionFrame())], speech(at, at + 0.5, "Hold on")]
    return pytest.mark.parametrize("interruption", cues, ids=["application", "caller"])


def exchange(words, reply="Sure."):
    return [("user", words), ("assistant", reply)]


@interruptions(1.45)
@pytest.mark.parametrize("tts", [ScriptedTTS, ScriptedStreamingTTS])
async def test_f2_heard_words_that_a_later_stage_delays_are_stored(turns, interruption, tts):
    replies = ["Your table is booked for Friday.", "Yes?"]
    scene = Scene(replies, tts=tts(), late=[Probe({TextFrame: 0.2})], **turns)
    call = await scene.play((0, Typed("Book it")), *interruption)
    assert scene.context[:2] == exchange("Book it", "Your table is")
    assert (call.heard[0], scene.transcript) == ("Your table is", scene.context)


async def test_f2_a_reply_that_gets_no_audio_is_an_error_and_is_not_stored(turns):
    class Dumb(ScriptedTTS):
        async def synthesize(self, text):
            if "code" in text:
                await trio.sleep_forever()
            async for sound in super().synthesize(text):
                yield sound

    async def watch(caller):
        caller.pipeline.add_event_handler("on_error", lambda _: reported.append(now()))

    reported = []
    scene = Scene(["Your code is ready.", "Sure."], tts=Dumb(timeout=3, retries=0), **turns)
    call = await scene.play((0, watch), (0, Typed("My code?")), *speech(5, 6, "Hello?"))
    assert (reported, call.heard) == ([3], ["Sure."])
    assert scene.context == scene.transcript == [("user", "My code?"), *exchange("Hello?")]


@interruptions(0.3)
@pytest.mark.parametrize("tts", [ScriptedTTS, ScriptedStreamingTTS])
async def test_f3_a_reply_cut_before_its_first_audio_is_not_played(turns, interruption, tts):
    scene = Scene(["Reply A.", "Reply B."], tts=tts(delay=0.8), **turns)
    call = await scene.play((0, Typed("Hi")), *interruption)
    assert "Reply A" not in repr([call.heard, scene.context, scene.transcript])
    assert len(scene.spoke_at) == len(call.heard) == len(interruption[2:])


async def test_f5_two_finals_after_user_stopped_get_one_reply(turns):
    scene = Scene(ScriptedLLM(lambda _: "Sure.", delay=0.5), **turns)
    finals = (1.1, Final("Who is this?")), (1.15, Final("I missed that."))
    call = await scene.play((0, START), (1, STOP), *finals)
    assert call.heard == ["Sure."]
    assert [said(each) for each in call.requests] == [[("user", "Who is this? I missed that.")]]


async def test_f6_a_final_that_follows_user_stopped_joins_its_turn(turns):
    scene = Scene(ScriptedLLM(lambda _: "Sure.", delay=1), **turns)
    cues = (0, START), (1.8, Final("I need to move")), (2, STOP), (2.3, Final("my booking."))
    call = await scene.play(*cues)
    assert (scene.context, call.heard) == (exchange("I need to move my booking."), ["Sure."])


async def test_f6_a_final_with_no_signals_is_stored_and_answered_once(turns):
    call = await (scene := Scene(["Sure."], **turns)).play((0, Final("Yes.")))
    assert scene.context == scene.transcript == exchange("Yes.")
    assert (call.heard, len(call.requests)) == (["Sure."], 1)


async def test_f6_words_before_a_hang_up_are_kept_and_not_answered(turns):
    scene = Scene(**turns)
    await scene.play((0, START), (1, Final("Cancel my order")), hang_up=1.2)
    assert scene.context == scene.transcript == [("user", "Cancel my order")]
    assert scene.llm.requests == []


async def test_f7_words_follow_the_reply_that_they_cut_though_news_of_it_is_late(turns):
    class Late(Probe):
        """Every frame is 1 s late, however many there are."""

        passed = None

        async def process_frame(self, frame, direction):
            if not isinstance(frame, ControlFrame):
                earlier, self.passed = self.passed, trio.Event()
                self.start_task(self.pass_on, frame, direction, earlier, self.passed)

        async def pass_on(self, frame, direction, earlier, passed):
            await trio.sleep(1)
            if earlier is not None:
                await earlier.wait()
            await self.push_frame(frame, direction)
            passed.set()

    scene = Scene(["Thanks."], late=[Late()], **turns)
    question = (0, TTSSpeakFrame("What name shall I use?"))
    call = await scene.play(question, (1.45, START), (1.6, Final("Robin.")), (1.7, STOP))
    expected = [("assistant", "What name shall"), ("user", "Robin.")]
    assert [said(each) for each in call.requests] == [expected]
    assert scene.transcript == scene.context == [*expected, ("assistant", "Thanks.")]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("はい、承知しました。", ["はい", "、承知", "しました。"]),
        ("내일 만나요", list("내일만나요")),
    ],
)
async def test_f9_stored_text_has_the_models_spacing_and_not_the_timings(turns, text, tokens):
    class Timed(ScriptedTTS):
        async def synthesize(self, text):
            for index, token in enumerate(tokens):
                yield WordTiming(token, 0.5 * index + 0.4)
                yield bytes(self.sample_rate)

    await (scene := Scene([text], tts=Timed(), **turns)).play((0, Typed("Hi")))
    assert scene.context == scene.transcript == exchange("Hi", text)


async def test_f17_a_cough_while_the_model_thinks_costs_no_reply(turns):
    scene = Scene(ScriptedLLM(lambda _: "Sure.", delay=1), transcript_timeout=1, **turns)
    call = await scene.play((0, Typed("What are your hours?")), *speech(0.5, 0.7))
    assert (call.heard, scene.context) == (["Sure."], exchange("What are your hours?"))
    assert scene.spoke_at[0] <= 2.7


@pytest.mark.parametrize("signals", [[], speech(1.6, 1.9), speech(1.8, 2.2)])
async def test_f17_a_murmur_below_the_minimum_is_only_written_down(turns, signals):
    scene = Scene([FIVE_SECONDS], min_words_to_interrupt=2, **turns)
    call = await scene.play((0, Typed("Hours?")), *signals, (2, Final("mm-hm")))
    assert (call.heard, scene.context) == ([FIVE_SECONDS], exchange("Hours?", FIVE_SECONDS))
    assert (scene.transcript, len(call.requests)) == ([*scene.context, ("user", "mm-hm")], 1)


SHIPPED = "Your order has shipped."


@pytest.mark.parametrize(
    "echo",
    [
        [(0.1, lambda caller: caller.say(SHIPPED))],
        speech(0.1, 2, SHIPPED),
        [*speech(0.1, 2.2), (2.6, Final(SHIPPED))],
        [*speech(0.1, 2.2), (3.5, Final(SHIPPED))],
        [*speech(0.1, 2.2), (1, Final("Your order")), (2.6, Final("has shipped."))],
        [*speech(0.1, 2.2), (2.3, Final("Your order")), (2.7, Final("has shipped."))],
        [(1, STOP), (1.2, Final("You're older"))],
        [(2, Final(SHIPPED))],
        [(2.3, Final(SHIPPED))],
    ],
)
async def test_f17_an_echo_into_a_muted_input_is_no_turn(turns, echo):
    is_audio = callable(echo[0][1])
    scene = Scene(stt=ScriptedSTT() if is_audio else None, mute="bot", **turns)
    call = await scene.play((0, TTSSpeakFrame(SHIPPED)), *echo, hang_up=9)
    assert scene.context == scene.transcript == [("assistant", SHIPPED)]
    assert call.heard == [SHIPPED]
    assert not any(type(each) is InterruptionFrame for each in scene.last.seen)


async def test_f18_idle_time_counts_from_the_end_of_a_long_reply(turns):
    scene = Scene(["word " * 24], idle_timeout=5, **turns)
    await scene.play((0, Typed("Hi")), hang_up=20)
    assert scene.idle_at == [17]


async def test_f18_idle_time_counts_from_the_end_of_a_sound_with_no_words(turns):
    scene = Scene(["We open at nine."], idle_timeout=5, **turns)
    await scene.play((0, Typed("Hi")), *speech(3, 3.2), hang_up=10)
    assert scene.idle_at == [8.2]


async def test_f19_an_empty_response_is_asked_for_again(turns):
    scene = Scene(ScriptedLLM(["", "Sure."], retries=1), **turns)
    call = await scene.play(*speech(0, 1, "Hi"))
    assert (call.heard, scene.context, call.errors) == (["Sure."], exchange("Hi"), [])


async def test_f19_two_empty_responses_are_one_error(turns):
    call = await Scene(ScriptedLLM(["", ""], retries=1), **turns).play(*speech(0, 1, "Hi"))
    assert len(call.errors) == 1
    assert all(each["content"] for each in call.messages)
