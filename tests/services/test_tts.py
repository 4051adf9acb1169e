import pytest
import trio
from stages import Probe, Speaker, said

from pipeflow import (
    EndFrame,
    ErrorFrame,
    InterruptionFrame,
    LLMAssistantAggregator,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    TextFrame,
    TranscriptionFrame,
    TTSAudioRawFrame,
    TTSSpeakFrame,
)
from pipeflow.testing import Pause, ScriptedTTS, run_frames


def response(*pieces):
    return [LLMFullResponseStartFrame(), *map(LLMTextFrame, pieces), LLMFullResponseEndFrame()]


@pytest.mark.parametrize("chunked", [False, True])
async def test_the_provider_gets_clean_sentences(chunked):
    text = "It opened in 1994. **Dr. Vale** runs it. 🎉"
    await run_frames(tts := ScriptedTTS(), response(*(text if chunked else [text])))
    assert tts.sentences == ["It opened in 1994.", "Dr. Vale runs it."]


async def test_plain_text_is_spoken_after_a_pause_and_a_transcription_never():
    frames = [TranscriptionFrame("Not this."), TextFrame("But"), TextFrame(" this"), Pause(5)]
    run = await run_frames(tts := ScriptedTTS(), frames)
    assert (tts.sentences, run.downstream.times_of(TTSAudioRawFrame)) == (["But this"], [0.3])


async def test_what_a_stage_flushes_on_the_end_is_still_spoken():
    last_words = Probe({EndFrame: lambda stage, _: stage.push_frame(TextFrame("Bye now"))})
    await run_frames([last_words, ScriptedTTS(), speaker := Speaker()], [])
    assert speaker.words == "Bye now"


@pytest.mark.parametrize("survives", [False, True])
async def test_nothing_of_an_interrupted_synthesis_plays(survives):
    old = TextFrame("Old one. Old two. Old")
    old.interruptible = not survives
    frames = [old, Pause(0.3), InterruptionFrame(), TTSSpeakFrame("New.")]
    await run_frames([ScriptedTTS(delay=0.8), speaker := Speaker()], frames)
    assert speaker.words == "New."


@pytest.mark.parametrize(
    ("stall", "error"), [(9, "no answer for 3 s"), (0, "a sentence came back with no audio")]
)
async def test_a_sentence_with_no_audio_is_an_error_and_is_not_stored(stall, error):
    class Flaky(ScriptedTTS):
        async def synthesize(self, text):
            if "code" in text:
                await trio.sleep(stall)
            else:
                async for result in super().synthesize(text):
                    yield result

    stages = [Flaky(timeout=3), Speaker(), assistant := LLMAssistantAggregator()]
    run = await run_frames(stages, [*response("Your code is ready."), *response("Next.")])
    assert run.upstream.of(ErrorFrame) == [ErrorFrame(error)]
    assert said(assistant.context.messages) == [("assistant", "Next.")]


async def test_a_whole_sentence_is_spoken_at_once():
    sentence = TextFrame("That is 4.")
    sentence.is_whole = True
    run = await run_frames(ScriptedTTS(), [LLMFullResponseStartFrame(), sentence, Pause(5)])
    assert run.downstream.times_of(TTSAudioRawFrame) == [0]
