import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
import trio

from pipeflow.audio.convert import AudioConverter
from pipeflow.services.local.models import Whisper

QUESTION = "What is the capital of France?"
TIMES = r"time: # s \(stt # s, turn # s, llm # s, tts # s, output # s\)".replace("#", r"\d+\.\d\d")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, jfk):
    monkeypatch.chdir(tmp_path)
    shutil.copy(jfk, tmp_path)


@pytest.fixture
def earlier(tmp_path):
    (path := tmp_path / "reply.wav").write_text("earlier")
    return path


def start(*arguments, first="", **environment):
    """`first` is code to run before the command."""
    code = f"import runpy, sys\n{first}\nrunpy.run_module('pipeflow', run_name='__main__')"
    return subprocess.Popen(
        [sys.executable, "-c", code, "talk", *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    with process:
        try:
            stdout, stderr = process.communicate(timeout=600)
        finally:
            process.kill()
    # A first run also fetches the models.
    notes = [line for line in stderr.splitlines() if not line.startswith(("Downl", "Converting"))]
    return process.returncode, stdout.splitlines(), notes


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def words_in(path):
    samples, rate = soundfile.read(path, dtype="int16")
    audio = AudioConverter(16_000).convert(samples.tobytes(), rate, 1) + bytes(16_000)
    return words(trio.run(trio.run(Whisper.load).transcribe, audio, "en"))


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


def test_a_recording_is_transcribed_and_answered_aloud(earlier):
    status, (user, assistant, times), notes = finish(start("jfk.wav", "-o", "reply.wav"))
    assert (status, notes) == (0, ["Wrote reply.wav."])
    assert " ".join(words(user)) == (
        "user and so my fellow americans ask not what your country can do for you "
        "ask what you can do for your country"
    )
    assert assistant.startswith("assistant: ")
    assert re.fullmatch(TIMES, times)
    # Piper never says a thing the same way twice, so Whisper may miss a word.
    said = words(assistant)[1:]
    assert len(set(said) & set(words_in(earlier))) >= 0.7 * len(set(said)) > 0


def test_say_needs_no_file_and_overwrites_none(earlier):
    status, (user, assistant, _), notes = finish(start("--say", QUESTION))
    assert (status, notes) == (0, ["Wrote reply-2.wav."])
    assert user == f"user: {QUESTION}"
    assert "Paris" in assistant
    assert {"capital", "of"} < set(words_in("reply-2.wav"))
    assert earlier.read_text() == "earlier"


def test_silence_and_noise_get_no_words():
    noise = np.random.default_rng(0).normal(0, 1, 48_000)
    hum = np.sin(np.arange(48_000) / 20)
    soundfile.write("noise.wav", np.concatenate([0 * noise, noise / 300, noise / 5, hum]), 16_000)
    assert finish(start("noise.wav")) == (0, [], ["Heard no speech; reply.wav is empty."])
    assert soundfile.info("reply.wav").frames == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.wav"], "Cannot read missing.wav: No such file"),
        (["empty.wav"], "Cannot read empty.wav: the file is empty"),
        (["text.wav"], "Cannot read text.wav: not WAV, FLAC, Ogg or MP3 audio"),
        (["damaged.flac"], "Cannot read damaged.flac: the audio is damaged after"),
        (["damaged.mp3"], "Cannot read damaged.mp3: the audio is damaged"),
        (["jfk.wav", "-o", "no/reply.wav"], "Cannot write no/reply.wav: No such file"),
        (["jfk.wav", "-o", "./jfk.wav"], "Cannot write ./jfk.wav: that is the recording"),
        (["--say", " "], "--say needs words to speak"),
    ],
)
def test_bad_input_gets_one_line_and_harms_no_file(tmp_path, earlier, arguments, cause):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("This is not audio.")
    for path in tmp_path / "damaged.flac", tmp_path / "damaged.mp3":
        soundfile.write(path, *soundfile.read("jfk.wav"))
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(bytes(5000))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    status, printed, [line] = finish(start("-o", "reply.wav", *arguments))
    assert (status, printed) == (1, [])
    assert line.startswith(f"pipeflow: {cause}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_extra_gets_the_install_command():
    core_only = "sys.modules.update(dict.fromkeys(['ctranslate2', 'onnxruntime', 'soundfile']))"
    status, _, [line] = finish(start("jfk.wav", first=core_only))
    assert status == 1
    assert line.endswith('pip install ".[local]"')


def test_a_model_that_cannot_load_leaves_the_output_alone(earlier, tmp_path):
    no_models = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    status, _, [line] = finish(start("jfk.wav", "-o", "reply.wav", **no_models))
    assert (status, earlier.read_text()) == (1, "earlier")
    assert line.startswith("pipeflow: Cannot load ")


@pytest.mark.parametrize(
    ("event", "name", "status"),
    [("import", "ctranslate2", -signal.SIGINT), ("open", "config.json", 130)],
    ids=["importing", "loading"],
)
def test_ctrl_c_before_the_call_is_quiet(earlier, event, name, status):
    press_once = f"""
import os, signal
presses = [signal.SIGINT]
def press(event, args):
    if presses and event == {event!r} and str(args[0]).endswith({name!r}):
        os.kill(os.getpid(), presses.pop())
sys.addaudithook(press)
"""
    assert finish(start("jfk.wav", "-o", "reply.wav", first=press_once)) == (status, [], [])
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize(
    ("size", "number"),
    [(44, signal.SIGINT), (45, signal.SIGINT), (44, signal.SIGTERM)],
    ids=["listening", "replying", "terminated"],
)
def test_a_signal_during_the_call_leaves_a_valid_file(tmp_path, size, number):
    reply, process = tmp_path / "reply.wav", start("--say", QUESTION)
    wait_for(lambda: reply.exists() and reply.stat().st_size >= size, process)
    process.send_signal(number)
    status, _, notes = finish(process)
    assert (status, notes) == (128 + number, [])
    assert 44 + 2 * soundfile.info(reply).frames == reply.stat().st_size >= size
