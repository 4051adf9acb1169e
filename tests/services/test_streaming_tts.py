import pytest
import trio
from stages import Note, Probe, Speaker, make_agent, said

from pipeflow import (
    ErrorFrame,
    FrameProcessor,
    LLMAssistantAggregator,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    TextFrame,
    TTSAudioRawFrame,
    TTSSpeakFrame,
)
from pipeflow.services.base import ServiceError
from pipeflow.testing import Pause, ScriptedLLM, ScriptedStreamingTTS, run_frames, simulate_call

START, END = LLMFullResponseStartFrame(), LLMFullResponseEndFrame()
either_way = pytest.mark.parametrize("by_word", [False, True])


@either_way
@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("It is **$4.50**. So 🎉 2 + 2 - 1 is 3.", "It is $4.50. So 2 + 2 - 1 is 3."),
        (
            "See [our own site](https://a.example/b) now.\n- Then call.",
            "See our own site now. Then call.",
        ),
        ("はい、承知しました。また明日。", "はい、承知しました。また明日。"),
    ],
)
async def test_a_reply_is_one_clean_utterance_and_is_stored_as_written(by_word, text, spoken):
    tts, assistant = ScriptedStreamingTTS(by_word=by_word), LLMAssistantAggregator()
    await run_frames([tts, Speaker(), assistant], [START, *map(LLMTextFrame, text), END])
    assert tts.sentences == [spoken]
    assert said(assistant.context.messages) == [("assistant", text)]


@pytest.mark.parametrize(("by_word", "first_audio"), [(False, 0.5), (True, 0.2)])
async def test_words_can_go_out_before_their_sentence_is_whole(by_word, first_audio):
    words = [
        step for word in ["A", " b", " c", " d.", " E"] for step in (LLMTextFrame(word), Pause(0.1))
    ]
    run = await run_frames(ScriptedStreamingTTS(by_word=by_word, delay=0.1), [START, *words, END])
    assert run.downstream.times_of(TTSAudioRawFrame)[0] == pytest.approx(first_audio, abs=0.101)


@either_way
@pytest.mark.parametrize("token_delay", [0, 0.2, 1])
@pytest.mark.parametrize("after", [0.2, 1.45, 2.95, 20])
async def test_the_context_holds_what_was_heard(by_word, token_delay, after):
    async def script(caller):
        await caller.say("Hi")
        await caller.barge_in("Stop", after=after)
        await caller.listen()

    llm = ScriptedLLM(
        ["Your table is booked. See you on Friday.", "Fine."], token_delay=token_delay
    )
    tts = ScriptedStreamingTTS(by_word=by_word, delay=0.1)
    call = await simulate_call(make_agent(llm, tts=tts), script)
    assert [text for role, text in said(call.messages) if role == "assistant"] == call.heard
    assert (call.heard[-1], call.errors) == ("Fine.", [])


async def test_a_pause_in_the_text_ends_the_utterance_before_a_provider_would():
    frames = [START, LLMTextFrame("One here. Two"), Pause(3), LLMTextFrame(" here."), END]
    await run_frames([tts := ScriptedStreamingTTS(), speaker := Speaker()], frames)
    assert (tts.sentences, speaker.words) == (["One here.", "Two here."], "One here. Two here.")


async def test_other_frames_keep_their_place_among_the_audio():
    whole = TextFrame("Look.")
    whole.is_whole = True
    frames = [START, whole, Note(), TTSSpeakFrame("Here."), END]
    run = await run_frames(ScriptedStreamingTTS(delay=1), frames)
    kinds = [type(each) for each in run.downstream if isinstance(each, Note | TTSAudioRawFrame)]
    assert kinds == [TTSAudioRawFrame, Note, TTSAudioRawFrame]


async def test_a_long_reply_is_spoken_whole_in_bounded_utterances():
    text = " ".join(f"Sentence number {number} is here." for number in range(100))
    tts, speaker = ScriptedStreamingTTS(), Speaker()
    await run_frames([tts, speaker], [START, LLMTextFrame(text), END])
    assert speaker.words == text
    assert max(map(len, tts.sentences)) < 1100


@either_way
async def test_speech_whose_text_a_later_stage_rewrites_is_stored_whole(by_word):
    class Redactor(FrameProcessor):
        async def process_frame(self, frame, direction):
            is_text = isinstance(frame, TextFrame)
            await self.push_frame(TextFrame(frame.text) if is_text else frame, direction)

    stages = [ScriptedStreamingTTS(by_word=by_word), Redactor(), Speaker()]
    text = [LLMTextFrame("One here. Two"), Pause(0.2), LLMTextFrame(" here. Three here.")]
    await run_frames([*stages, assistant := LLMAssistantAggregator()], [START, *text, END])
    assert said(assistant.context.messages) == [("assistant", "One here. Two here. Three here.")]


class Cut(ScriptedStreamingTTS):
    """Its first utterance breaks off after `seconds` of audio."""

    def __init__(self, seconds, **options):
        super().__init__(**options)
        self.left = round(seconds * 16000)

    async def stream(self, utterance):
        sounds = super().stream(utterance)
        async for sound in sounds:
            if isinstance(sound, bytes) and self.left is not None:
                if len(sound) > self.left:
                    yield sound[: self.left]
                    self.left = None
                    await sounds.aclose()
                    raise ServiceError("cut", transient=True)
                self.left -= len(sound)
            yield sound


@either_way
@pytest.mark.parametrize("seconds", [0, 0.2, 1.1, 1.5, 2.45, 3.45])
async def test_after_a_cut_no_word_is_repeated_or_lost(by_word, seconds):
    text = "Your table is booked. See you Friday."
    stages = [Cut(seconds, by_word=by_word), speaker := Speaker(), last := LLMAssistantAggregator()]
    run = await run_frames(stages, [START, LLMTextFrame(text), END])
    assert (speaker.words, said(last.context.messages)) == (text, [("assistant", text)])
    assert not run.upstream.of(ErrorFrame)


async def test_without_timings_a_cut_ends_the_reply_rather_than_repeat_or_skip_words():
    frames = [
        START,
        LLMTextFrame("Do not take it twice. "),
        Pause(2),
        LLMTextFrame("Take it."),
        END,
    ]
    stages = [Cut(1.1, word_timings=False), speaker := Speaker()]
    run = await run_frames(stages, [*frames, TTSSpeakFrame("Next.")])
    assert (speaker.words, run.upstream.of(ErrorFrame)) == ("Do not Next.", [ErrorFrame("cut")])


async def test_a_hang_up_or_cancel_while_text_is_awaited_leaves_at_once():
    async def cancel(stage, _):
        await stage.pipeline.cancel()

    stages = [ScriptedStreamingTTS(by_word=True), Probe({TTSAudioRawFrame: cancel})]
    with trio.fail_after(5):
        run = await run_frames(stages, [START, LLMTextFrame("One two"), Pause(0.1)])
    assert run.duration == 0.1
