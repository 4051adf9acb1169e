import numpy as np
import pytest
import trio
from listening import Listener, speaking
from stages import make_agent, said

from pipeflow import (
    ErrorFrame,
    InputAudioRawFrame,
    InterimTranscriptionFrame,
    PipelineError,
    PipelineParams,
    STTUpdateSettingsFrame,
    TranscriptionFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.services.stt import SegmentedSTTService, STTService
from pipeflow.testing import Pause, ScriptedLLM, ScriptedSTT, run_frames, simulate_call

START, STOP = UserStartedSpeakingFrame(), UserStoppedSpeakingFrame()


def sound(seconds, level, rate=16000, channels=1):
    chunk = np.full(rate // 10 * channels, level, "<i2").tobytes()
    return [InputAudioRawFrame(chunk, rate, channels) for _ in range(round(seconds * 10))]


class Keeper(SegmentedSTTService):
    def __init__(self):
        super().__init__()
        self.utterances = []

    async def transcribe(self, audio):
        self.utterances.append(np.frombuffer(audio, "<i2"))
        return "words"


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 1), (44100, 2)])
async def test_an_utterance_includes_what_came_before_it_was_noticed(rate, channels):
    quiet, loud = sound(60, 0, rate, channels), sound(0.5, 9000, rate, channels)
    await run_frames(stt := Keeper(), [*quiet, *loud, START, *loud, STOP, *quiet])
    (utterance,) = stt.utterances
    assert np.count_nonzero(utterance > 4500) == pytest.approx(16000, abs=2)
    assert len(utterance) < 2 * 16000


async def test_silence_is_never_transcribed():
    await run_frames(stt := Keeper(), sound(30, 0))
    assert stt.utterances == []


async def test_long_speech_is_cut_in_a_pause_and_nothing_is_lost():
    await run_frames(
        stt := Keeper(), [START, *sound(20, 9000), *sound(0.2, 0), *sound(40, 9000), STOP]
    )
    lengths = [len(each) / 16000 for each in stt.utterances]
    assert 20 < lengths[0] < 20.2
    assert max(lengths) <= 25
    assert sum(lengths) == pytest.approx(60.2)


async def test_a_turn_waits_for_a_slow_transcript():
    async def script(caller):
        await caller.say("First part")
        await caller.wait(1)
        await caller.say("second part")
        await caller.listen()

    call = await simulate_call(make_agent(ScriptedLLM(["Ok."]), stt=ScriptedSTT(delay=4)), script)
    assert [said(request) for request in call.requests] == [[("user", "First part second part")]]


async def test_words_spoken_up_to_a_hang_up_are_kept():
    async def script(caller):
        with trio.move_on_after(1.45):
            await caller.say("Cancel my order and also")

    call = await simulate_call(make_agent(ScriptedLLM([]), stt=ScriptedSTT(delay=1)), script)
    assert (said(call.messages), call.requests) == ([("user", "Cancel my order")], [])


async def test_a_failed_transcription_is_reported_and_apologised_for_and_the_next_turn_works():
    async def script(caller):
        await caller.say("Lost")
        await caller.listen()
        await caller.say("Again")
        await caller.listen()

    stt = ScriptedSTT([OSError()])
    call = await simulate_call(make_agent(ScriptedLLM(["Ok."]), stt=stt), script)
    assert said(call.messages) == [
        ("assistant", PipelineParams().apology),
        ("user", "Again"),
        ("assistant", "Ok."),
    ]
    assert call.errors == [ErrorFrame("the provider raised OSError")]


class Streaming(STTService):
    """Counts samples, and fails at once for its first few connections."""

    def __init__(self, failures=0):
        super().__init__()
        self.failures, self.connections = failures, 0

    async def recognize(self, audio):
        self.connections += 1
        if self.connections <= self.failures:
            raise ConnectionError
        samples = 0
        async for chunk in audio:
            samples += len(chunk) // 2
            await self.push_transcript("so far", final=False)
        await trio.sleep(1)
        await self.push_transcript(f"{samples} samples")


@pytest.mark.parametrize("failures", [0, 2])
async def test_a_stream_gets_all_the_audio_converted_and_has_its_last_word(failures):
    run = await run_frames(Streaming(failures), sound(1, 100, rate=48000, channels=2))
    assert run.downstream.of(InterimTranscriptionFrame)
    assert run.downstream.of(TranscriptionFrame) == [TranscriptionFrame("16000 samples")]
    assert not run.upstream


async def test_a_stream_that_keeps_failing_is_fatal():
    with pytest.raises(PipelineError, match="ConnectionError"):
        await run_frames(stt := Streaming(failures=99), [Pause(60)])
    assert stt.connections == 4


async def test_trouble_after_the_last_audio_does_not_fail_the_call():
    class Abrupt(STTService):
        async def recognize(self, audio):
            async for _ in audio:
                pass
            raise ConnectionError

    run = await run_frames(Abrupt(), sound(1, 0))
    assert (run.upstream, run.duration) == ([ErrorFrame("the provider raised ConnectionError")], 0)


@pytest.mark.parametrize("fault", ["drop", "stall"])
async def test_a_new_connection_gets_the_speech_that_has_no_transcript_and_no_more(fault):
    stt = Listener({4: fault}, timeout=2)
    frames = [*speaking("One two"), Pause(1), *speaking("three four five"), Pause(9)]
    run = await run_frames(stt, frames)
    assert (run.downstream.texts, stt.connections) == (["One two", "three four five"], 2)
    assert not run.upstream


async def test_a_stream_that_never_answers_is_fatal_however_long_each_connection_lasts():
    with pytest.raises(PipelineError, match="no answer for 20 s"):
        await run_frames(Listener(always="stall"), [*speaking("Hello"), Pause(600)])


async def test_silence_is_not_kept_for_a_new_connection():
    stt = Listener({1: "drop"})
    quiet = [InputAudioRawFrame(bytes(16000), 8000), Pause(1)] * 300
    await run_frames(stt, [*quiet, *speaking("Hello")])
    assert 0 < stt.seconds_read < 7


async def test_new_settings_reconnect_in_the_middle_of_speech_and_lose_nothing():
    start, first, *rest = speaking("One two three")
    change = STTUpdateSettingsFrame({"language": "fr"})
    run = await run_frames(stt := Listener(), [start, first, Pause(0.1), change, *rest])
    assert (run.downstream.texts, stt.languages) == (["One two three"], [None, "fr"])


async def test_an_unknown_setting_is_reported_and_changes_nothing():
    run = await run_frames(stt := Listener(), [STTUpdateSettingsFrame({"language": "fr", "x": 1})])
    assert run.upstream == [ErrorFrame("Listener has no setting 'x'; it has: language")]
    assert stt.language is None


@pytest.mark.parametrize("fault", ["drop", "stall"])
async def test_faults_with_transcripts_between_them_do_not_use_up_the_retries(fault):
    stt, lines = Listener(dict.fromkeys(range(3, 30, 3), fault), timeout=2), ["Hello"] * 20
    run = await run_frames(stt, [step for line in lines for step in (*speaking(line), Pause(3))])
    assert (run.downstream.texts, stt.connections) == (lines, 10)
