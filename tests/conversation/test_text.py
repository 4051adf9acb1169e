import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from stages import Note, Probe, Speaker, said

from pipeflow import (
    AggregatedTextFrame,
    Aggregation,
    BaseTextAggregator,
    FrameDirection,
    ImageFrame,
    InputTextRawFrame,
    InterruptionFrame,
    LLMContextAggregatorPair,
    LLMFullResponseAggregator,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    LLMTextProcessor,
    SentenceAggregator,
    SimpleTextAggregator,
    StatelessTextTransformer,
    STTStartedFrame,
    STTStoppedFrame,
    TextFrame,
    TranscriptionFrame,
    UserResponseAggregator,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    VisionImageFrame,
    VisionImageFrameAggregator,
)
from pipeflow.testing import At, Pause, ScriptedLLM, ScriptedTTS, assert_frames, run_frames

OPEN, CLOSE = LLMFullResponseStartFrame(), LLMFullResponseEndFrame()
START, STOP, Final = UserStartedSpeakingFrame(), UserStoppedSpeakingFrame(), TranscriptionFrame


def response(pieces):
    return [OPEN, *map(LLMTextFrame, pieces), CLOSE]


async def units(aggregator, pieces):
    found = [unit.text for piece in pieces async for unit in aggregator.aggregate(piece)]
    return [*found, rest.text] if (rest := await aggregator.flush()) else found


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, "Hi. Ask Dr. Vale. Bye", ["Hi.", " Ask Dr. Vale.", " Bye"]),
        ({"min_words": 2}, "Hi. Ask Dr. Vale. Bye", ["Hi. Ask Dr. Vale.", " Bye"]),
        ({"aggregation_type": "word"}, 'Go <a b="c"/>now!', ["Go", ' <a b="c"/>now!']),
        ({"aggregation_type": "word", "min_words": 2}, "a b c d e", ["a b", " c d", " e"]),
        ({"aggregation_type": "word", "min_words": 3}, "你好吗，朋友", ["你好吗，", "朋友"]),
    ],
)
async def test_sentences_and_words_whole_or_a_character_at_a_time(options, text, expected):
    aggregator = SimpleTextAggregator(**options)
    assert await units(aggregator, [text]) == await units(aggregator, text) == expected


@given(
    st.lists(st.text("ab A.!\n<>好「$1", max_size=6), max_size=12),
    st.sampled_from(["word", "sentence"]),
)
async def test_chunking_changes_nothing_and_no_text_is_lost(pieces, kind):
    text = "".join(pieces)
    found = await units(SimpleTextAggregator(kind), pieces)
    assert found == await units(SimpleTextAggregator(kind), [text])
    assert "".join(found).rstrip() == text.rstrip()


def test_bad_settings_fail_where_they_are_given():
    with pytest.raises(ValueError, match="unknown aggregation_type 'paragraph'"):
        SimpleTextAggregator(aggregation_type="paragraph")
    with pytest.raises(ValueError, match="min_words"):
        SimpleTextAggregator(min_words=0)
    with pytest.raises(TypeError, match="BaseTextAggregator, got the class"):
        LLMTextProcessor(text_aggregator=SimpleTextAggregator)


async def test_tokens_become_sentences_flushed_by_a_pause_the_response_or_the_end():
    first = [OPEN, LLMTextFrame("One."), Pause(1), LLMTextFrame(" Two"), TextFrame("plain"), CLOSE]
    run = await run_frames(LLMTextProcessor(), [*first, LLMTextFrame("Three")])
    one, two, three = map(AggregatedTextFrame, ["One.", " Two", "Three"])
    assert_frames(run.downstream, [OPEN, At(0.3, one), TextFrame("plain"), two, CLOSE, three])


async def test_an_interruption_or_a_reset_forgets_held_text():
    stage = LLMTextProcessor()
    frames = [
        LLMTextFrame("Cut"),
        Pause(1),
        InterruptionFrame(),
        LLMTextFrame("Reset"),
        Pause(1),
        Note(),
    ]
    run = await run_frames(
        [Probe({Note: lambda *_: stage.reset()}), stage], [*frames, *response(["Kept"])]
    )
    assert run.downstream.texts == ["Kept"]


async def test_overriding_aggregate_is_enough():
    class Cheer(BaseTextAggregator):
        async def aggregate(self, text):
            yield Aggregation(text=text.replace("!", " 🎉!"), type="cheered")

    frames = [*response(["Done!"]), Pause(1), InterruptionFrame()]
    run = await run_frames(LLMTextProcessor(text_aggregator=Cheer()), frames)
    assert run.downstream.of(TextFrame) == [AggregatedTextFrame("Done 🎉!", "cheered")]


@pytest.mark.parametrize(
    "make",
    [
        LLMTextProcessor,
        lambda: LLMTextProcessor(text_aggregator=SimpleTextAggregator("word", min_words=2)),
        SentenceAggregator,
        LLMFullResponseAggregator,
    ],
)
@pytest.mark.parametrize("text", ["It is **$4.50**. Anything else?", "はい。承知しました。"])
async def test_gathered_text_is_spoken_at_once_and_stored_as_generated(make, text):
    user, assistant = pair = LLMContextAggregatorPair()
    stages = [
        user,
        ScriptedLLM([text]),
        make(),
        tts := ScriptedTTS(),
        speaker := Speaker(),
        assistant,
    ]
    await run_frames(stages, [InputTextRawFrame("Hi")])
    assert said(pair.context.messages)[-1] == ("assistant", text)
    assert (speaker.writes[0], "*" in "".join(tts.sentences)) == (0, False)


async def test_a_whole_sentence_does_not_wait_in_tts_for_the_next():
    frames = [OPEN, LLMTextFrame("One. Tw"), Pause(5), CLOSE]
    await run_frames([LLMTextProcessor(), ScriptedTTS(), speaker := Speaker()], frames)
    assert speaker.writes[0] == 0


async def test_a_transformer_keeps_each_frames_type_and_leaves_the_original():
    frames = [TextFrame("Hello!"), Final("me"), Note()]
    run = await run_frames(StatelessTextTransformer(lambda text: text.upper()), frames)
    assert run.downstream == [TextFrame("HELLO!"), Final("ME"), Note()]
    assert frames[0].text == "Hello!"


async def test_a_full_response_replaces_its_pieces_and_its_handler_survives_an_interruption():
    stage, told = LLMFullResponseAggregator(), []

    @stage.event_handler("on_full_response")
    async def keep(response):
        await trio.sleep(2)
        told.append(response)

    cut = [OPEN, LLMTextFrame("Never"), Pause(1), InterruptionFrame()]
    run = await run_frames(
        stage, [*response(["Hel", "lo"]), *cut, TextFrame("loose"), *response("ab")]
    )
    expected = [OPEN, At(0, TextFrame("Hello")), CLOSE, OPEN, InterruptionFrame, TextFrame("loose")]
    assert_frames(run.downstream, [*expected, OPEN, TextFrame("ab"), CLOSE])
    assert told == ["Hello", "ab"]


async def test_a_full_response_outside_a_pipeline():
    stage, told = LLMFullResponseAggregator(), []
    stage.add_event_handler("on_full_response", told.append)
    for frame in response("ab"):
        await stage.process_frame(frame, FrameDirection.DOWNSTREAM)
    assert told == ["ab"]


@pytest.mark.parametrize(
    ("frames", "at"),
    [
        ([START, Final("Move"), Pause(1), InterruptionFrame(), Final("it."), STOP], 1),
        ([START, STOP, Pause(0.5), Final("Move it.")], 0.5),
        (
            [
                START,
                Final("Move"),
                STTStartedFrame(),
                STOP,
                Pause(4),
                Final("it."),
                STTStoppedFrame(),
            ],
            4,
        ),
        ([START, Final("Move"), Final("it."), Pause(2)], 2),
    ],
)
async def test_the_callers_words_become_one_text_frame(frames, at):
    run = await run_frames(UserResponseAggregator(), frames)
    assert_frames(run.downstream, [At(at, TextFrame("Move it."))], only=TextFrame)


async def test_text_and_the_next_image_become_one_frame_and_nothing_is_lost():
    image = ImageFrame(b"png", (1, 1), "PNG")
    frames = [image, TextFrame("Hm"), TextFrame("What is it?"), Note(), image, TextFrame("Well?")]
    run = await run_frames(VisionImageFrameAggregator(), frames)
    paired = VisionImageFrame("What is it?", b"png", (1, 1), "PNG")
    assert run.downstream == [image, TextFrame("Hm"), Note(), paired, TextFrame("Well?")]


async def test_sentences_gathered_after_the_output_end_with_their_reply():
    user, assistant = pair = LLMContextAggregatorPair()
    llm = ScriptedLLM(["One two three.", "Yes."])
    stages = [user, llm, ScriptedTTS(), Speaker(), SentenceAggregator(), assistant]
    await run_frames(stages, [InputTextRawFrame("a"), Pause(0.95), InputTextRawFrame("b")])
    assert [text for _, text in said(pair.context.messages)] == ["a", "One two", "b", "Yes."]
