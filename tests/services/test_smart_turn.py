import os
import runpy
import shutil
import subprocess
import sys
import wave
from importlib.resources import files

import numpy as np
import pytest
import trio
from wheels import from_wheel

from pipeflow import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
    UserStoppedSpeakingFrame,
    open_pipeline,
)
from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.onnx import onnxruntime
from pipeflow.services.smart_turn import FILE, ModelError, SmartTurnDetector, features_of
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS, simulate_call
from pipeflow.testing.clock import on_virtual_clock
from pipeflow.transports.base import BaseInputTransport
from pipeflow.transports.input import default_vad

WHEEL = "pipecat-ai==1.15.0"
SHA256 = "2bb026316b14a660486a75b1733cd3fbab8c2fd0314dc9af7be49f8cca967e4f"
CODE_SHA256 = "139b047d10dee42ad5b4894489012e515a882d8f5e2bffe8ad27b30728fc9968"


@pytest.fixture(scope="module")
def folder():
    return from_wheel(WHEEL, f"pipecat/audio/turn/smart_turn/data/{FILE}", SHA256).parent


@pytest.fixture(scope="module")
def speech(jfk):
    """The first so many seconds of the recording."""
    with wave.open(str(jfk)) as file:
        audio = file.readframes(file.getnframes())
    return lambda seconds: audio[: 2 * round(seconds * 16_000)]


def resampled(audio, source, target):
    converter = AudioConverter(target)
    return converter.convert(audio, source, 1) + converter.flush()


@pytest.mark.parametrize("rate", [16_000, 8000])
@pytest.mark.parametrize(
    ("seconds", "is_finished"), [(1.3, False), (4.6, False), (7.1, False), (10.7, True)]
)
async def test_it_tells_a_whole_sentence_from_one_cut_off(
    folder, speech, rate, seconds, is_finished
):
    audio = resampled(resampled(speech(seconds), 16_000, rate), rate, 16_000)
    assert await SmartTurnDetector(folder).is_finished("Words.", audio) is is_finished


@pytest.mark.parametrize("seconds", [2.4, 4.6, 10.7])
def test_the_model_is_given_what_the_makers_code_gives_it(speech, seconds):
    """Its probabilities differ between processors, so only this and its verdicts are compared."""
    code = from_wheel(WHEEL, "pipecat/audio/turn/smart_turn/_whisper_features.py", CODE_SHA256)
    latest = np.frombuffer(speech(seconds), "<i2")[-128_000:].astype(np.float32) / 32768
    padded = np.pad(latest, (128_000 - len(latest), 0))
    theirs = runpy.run_path(code)["compute_whisper_log_mel_features"](padded, do_normalize=True)
    np.testing.assert_allclose(features_of(speech(seconds)), theirs, atol=1e-4)


async def test_the_threshold_decides(folder, speech):
    assert not await SmartTurnDetector(folder, threshold=1).is_finished("", speech(10.7))
    with pytest.raises(ValueError, match="from 0 to 1"):
        SmartTurnDetector(threshold=50)


async def test_with_no_audio_the_words_decide(folder):
    detector = SmartTurnDetector(folder)
    assert await detector.is_finished("Thanks.", b"")
    assert not await detector.is_finished("My number is", b"")


async def test_a_verdict_that_was_cancelled_is_not_given(folder, speech, monkeypatch):
    def cancel_and_run(session, *arguments):
        trio.from_thread.run_sync(scope.cancel)
        return run(session, *arguments)

    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", cancel_and_run)
    with trio.CancelScope() as scope:
        await SmartTurnDetector(folder).probability(speech(1))
    assert scope.cancelled_caught


class Recording(BaseInputTransport):
    """Plays `audio` as a caller would, through the real voice detector."""

    def __init__(self, audio, rate):
        super().__init__(default_vad())
        self._audio, self._rate = audio + bytes(2 * rate * 6), rate

    async def capture(self):
        size = 2 * self._rate // 50
        for at in range(0, len(self._audio), size):
            await trio.sleep(0.02)
            await self.push_audio(self._audio[at : at + size], self._rate)
        await self.hang_up()


@pytest.mark.parametrize("rate", [16_000, 8000])
@pytest.mark.parametrize(("until", "wait"), [(9.3, 1.8), (11, 0.3)])
async def test_a_call_waits_for_a_speaker_who_pauses_in_mid_sentence(
    folder, speech, rate, until, wait
):
    """He says "ask what you can do for your country". Either way, the text looks finished."""
    audio = resampled(speech(until)[len(speech(8)) :], 16_000, rate)
    params = LLMUserAggregatorParams(turn_detector=SmartTurnDetector(folder))
    user, assistant = LLMContextAggregatorPair(user_params=params)
    pauses, turns = [], []

    class Listener(ScriptedSTT):
        async def process_frame(self, frame, direction):
            if isinstance(frame, UserStoppedSpeakingFrame):
                pauses.append(trio.current_time())
            await super().process_frame(frame, direction)

    def answer(messages):
        turns.append(trio.current_time())
        return "I will."

    async def call():
        stt = Listener(["Ask what you can do."])
        stages = [Recording(audio, rate), stt, user, ScriptedLLM(answer), assistant]
        async with open_pipeline(stages) as pipeline:
            await pipeline.wait()

    await on_virtual_clock(call)
    assert turns == [pytest.approx(pauses[-1] + wait, abs=0.03)]


async def test_typed_text_is_not_kept_waiting(folder):
    async def agent(transport):
        params = LLMUserAggregatorParams(turn_detector=SmartTurnDetector(folder))
        user, assistant = LLMContextAggregatorPair(user_params=params)
        stages = [transport.input(), user, ScriptedLLM(["Hi."]), ScriptedTTS(), transport.output()]
        async with open_pipeline([*stages, assistant]) as pipeline:
            await pipeline.wait()

    async def script(caller):
        await caller.type("Hello")
        await caller.listen(timeout=0.1)

    assert (await simulate_call(agent, script)).heard == ["Hi."]


async def test_detectors_share_one_session_which_setup_opens(folder, speech, tmp_path):
    shutil.copy(folder / FILE, tmp_path)
    await SmartTurnDetector(tmp_path).setup()
    (tmp_path / FILE).unlink()
    assert await SmartTurnDetector(tmp_path).is_finished("", speech(10.7))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "there is no such folder"),
        ("missing.onnx", "there is no such file"),
        (".", f"the folder has no {FILE}"),
        ("cut.onnx", "the file is damaged, or is not an ONNX model"),
        (files("pipeflow.audio") / "weights" / "silero_vad.onnx", "the file is not Smart Turn v3"),
    ],
    ids=range(5),
)
async def test_a_missing_or_wrong_file_is_explained(folder, tmp_path, name, cause):
    (tmp_path / "cut.onnx").write_bytes((folder / FILE).read_bytes()[:100_000])
    with pytest.raises(ModelError, match=f"Cannot load .*: {cause}"):
        await SmartTurnDetector(tmp_path / name).setup()


def test_the_default_comes_from_the_hubs_cache_and_needs_no_large_library(folder, tmp_path):
    repository, commit = tmp_path / "models--pipecat-ai--smart-turn-v3", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    shutil.copy(folder / FILE, snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    code = (
        "import sys, trio\n"
        "sys.modules.update(dict.fromkeys(['ctranslate2', 'piper', 'torch', 'transformers']))\n"
        "from pipeflow.services.smart_turn import SmartTurnDetector\n"
        "print(trio.run(SmartTurnDetector().probability, bytes(3200)))"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert 0 <= float(subprocess.check_output([sys.executable, "-c", code], env=environment)) <= 1
