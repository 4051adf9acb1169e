"""Real PortAudio, on a private PulseAudio daemon whose null sinks stand in for the room.

PortAudio lists its devices once, on import, so each call runs in a process of its own.
"""

import ctypes.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import trio
from sounds import PERSON

from pipeflow.services.local import PiperTTSService
from pipeflow.services.local.models import Whisper
from pipeflow.transports.file import speak_to_file

if not all(map(shutil.which, ["pulseaudio", "pactl", "paplay", "parec"])):
    pytest.skip("needs pulseaudio and pulseaudio-utils", allow_module_level=True)
if not ctypes.util.find_library("portaudio"):
    pytest.skip("needs libportaudio2", allow_module_level=True)
if not any(Path("/usr").glob("lib*/**/alsa-lib/libasound_module_pcm_pulse.so")):
    pytest.skip("needs libasound2-plugins", allow_module_level=True)

TALK = [sys.executable, "-m", "pipeflow", "talk"]
GREETING = "Good morning, and thank you for calling the garden shop today."
GREETER = f"""
import json, sys, trio
from pipeflow import LLMContext, LLMContextAggregatorPair, TTSSpeakFrame, open_pipeline
from pipeflow import LLMUserAggregatorParams
from pipeflow.services.local import PiperTTSService, WhisperSTTService
from pipeflow.transports.microphone import MicrophoneTransport

async def main():
    transport, context = MicrophoneTransport(**json.loads(sys.argv[1])), LLMContext()
    any_sound_interrupts = LLMUserAggregatorParams(pause_on_sound=False)
    user, assistant = LLMContextAggregatorPair(context, any_sound_interrupts)
    stt, tts = WhisperSTTService(), PiperTTSService()
    stages = [transport.input(), stt, user, tts, transport.output(), assistant]
    async with open_pipeline(stages) as pipeline:
        await pipeline.queue_frame(TTSSpeakFrame({GREETING!r}))
        await pipeline.wait_until_quiet()
        await trio.sleep(1.5)  # for the last of the echo
    print(json.dumps(context.messages))

trio.run(main)
"""


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def folder():
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def no_devices(folder):
    """An environment whose only way to a device is a socket that nothing listens on yet."""
    (folder / "alsa.conf").write_text("pcm.default { type pulse }")
    return os.environ | {
        "ALSA_CONFIG_PATH": str(folder / "alsa.conf"),
        "PULSE_SERVER": f"unix:{folder}/socket",
        "PULSE_COOKIE": str(folder / "cookie"),
        "PULSE_RUNTIME_PATH": str(folder),
        "PULSE_STATE_PATH": str(folder),
    }


@pytest.fixture
def daemon(folder, no_devices):
    modules = [
        f"module-native-protocol-unix socket={folder}/socket auth-anonymous=1",
        "module-null-sink sink_name=speaker norewinds=1",
        "module-null-sink sink_name=mouth norewinds=1",
    ]
    command = ["pulseaudio", "-n", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm"]
    command += [f"--load={module}" for module in modules]
    with running(command, env=no_devices, stderr=subprocess.DEVNULL) as process:
        while subprocess.run(["pactl", "info"], env=no_devices, capture_output=True).returncode:
            assert process.poll() is None, "pulseaudio did not start"
            time.sleep(0.05)
        yield process


@pytest.fixture
def room(no_devices, daemon):
    """An environment whose microphone hears what is played to the sink `mouth`."""
    return no_devices | {"PULSE_SINK": "speaker", "PULSE_SOURCE": "mouth.monitor"}


@contextmanager
def listening(room):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running(TALK, env=room, **pipes) as talk:
        assert any(line.startswith("Listening") for line in talk.stderr)
        yield talk


def greet_with_echo(room, **settings):
    command = [sys.executable, "-c", GREETER, json.dumps(settings)]
    echoing = room | {"PULSE_SOURCE": "speaker.monitor"}
    return json.loads(subprocess.check_output(command, env=echoing, timeout=300))


def test_speech_into_the_microphone_is_answered_on_the_speaker(room, folder):
    question, answer = folder / "question.wav", folder / "answer.raw"
    trio.run(
        speak_to_file, PiperTTSService(repeatable=True), "What is the capital of France?", question
    )
    record = ["parec", "-d", "speaker.monitor", "--rate=16000", "--channels=1", "--format=s16le"]
    with (
        listening(room) as talk,
        answer.open("wb") as file,
        running([*record, "--latency-msec=20"], env=room, stdout=file),
    ):
        subprocess.run(["paplay", "-d", "mouth", question], env=room, check=True)
        assert re.match(r"user: .*capital of france", talk.stdout.readline().lower())
        assert "Paris" in talk.stdout.readline()
        talk.send_signal(signal.SIGINT)
        assert talk.wait(60) == 130
        assert "Traceback" not in talk.stderr.read()

    whisper = trio.run(Whisper.load)
    heard = trio.run(whisper.transcribe, answer.read_bytes()[-320_000:], "en")
    assert "capital of franc" in heard.lower()


def test_by_default_the_bot_does_not_hear_its_own_echo(room):
    assert greet_with_echo(room) == [{"role": "assistant", "content": GREETING}]


def test_with_headphones_there_is_no_check_for_echo(room):
    messages = greet_with_echo(room, headphones=True)
    said = "".join(each["content"] for each in messages if each["role"] == "assistant")
    assert GREETING.startswith(said)
    assert "today" not in said


def test_talk_can_be_interrupted_over_a_loudspeaker(room, folder):
    """The speaker's output is looped into the microphone, where the caller speaks too."""
    question, objection = folder / "question.wav", folder / "objection.wav"
    words = "Name the twelve months of the year.", "What is the capital of France?"
    for text, path in zip(words, (question, objection), strict=True):
        trio.run(speak_to_file, PiperTTSService(PERSON, repeatable=True), text, path)
    loop = ["pactl", "load-module", "module-loopback", "source=speaker.monitor", "sink=mouth"]
    subprocess.run([*loop, "latency_msec=100", "adjust_time=0"], env=room, check=True)
    subprocess.run(["pactl", "set-sink-volume", "speaker", "70%"], env=room, check=True)  # -9 dB
    record = ["parec", "-d", "speaker.monitor", "--rate=8000", "--channels=1", "--latency-msec=20"]
    with listening(room) as talk, running(record, env=room, stdout=subprocess.PIPE) as speaker:
        subprocess.run(["paplay", "-d", "mouth", question], env=room, check=True)
        while not any(speaker.stdout.read(320)):
            assert talk.poll() is None
        speaker.stdout.read(2 * 16_000)  # two seconds of the reply, and of its echo
        speaker.kill()
        subprocess.run(["paplay", "-d", "mouth", objection], env=room, check=True)
        printed = (line for line in talk.stdout if not line.startswith("time:"))
        lines = [next(printed).strip() for _ in range(4)]
    assert re.fullmatch(r"(?i)user: name the (12|twelve) months of the year\W*", lines[0])
    assert re.fullmatch(r"assistant: .+ \[interrupted\]", lines[1])
    assert re.fullmatch(r"(?i)user: .{,9}the capital of france\W*", lines[2])
    assert re.fullmatch(r"assistant: .*Paris[^\[]*", lines[3])


def test_no_device_gives_one_line(no_devices):
    result = subprocess.run(TALK, env=no_devices, capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("pipeflow: no microphone was found")


def test_losing_the_device_ends_the_call(room, daemon):
    with listening(room) as talk:
        while not subprocess.check_output(["pactl", "list", "source-outputs"], env=room):
            assert talk.poll() is None
        time.sleep(0.5)
        daemon.kill()
        assert talk.wait(60) == 1
        assert talk.stderr.readlines()[-1].startswith("pipeflow: the microphone stopped")


def test_the_slide_show_example_shows_four_pictures(room):
    example = Path(__file__).parents[2] / "examples/speech_and_pictures.py"
    shown = subprocess.check_output([sys.executable, example], env=room, text=True, timeout=600)
    assert [line.count("\x1b[48;2;") for line in shown.splitlines()] == [10] * 4
