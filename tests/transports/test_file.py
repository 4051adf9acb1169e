import tracemalloc

import numpy as np
import pytest
import soundfile
import trio

from pipeflow import (
    FrameProcessor,
    LLMContext,
    LLMContextAggregatorPair,
    OutputAudioRawFrame,
    PipelineError,
    open_pipeline,
)
from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.files import AudioFileError
from pipeflow.audio.vad import VAD
from pipeflow.services.local import PiperTTSService, WhisperSTTService
from pipeflow.services.local.models import Whisper
from pipeflow.services.stt import SegmentedSTTService
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS
from pipeflow.testing.clock import on_virtual_clock
from pipeflow.transports.file import FileTransport

RATE = 16_000


class Loudness(VAD):
    def speech_probability(self, window, sample_rate):
        return float(window.any())


class Recorder(SegmentedSTTService):
    def __init__(self):
        super().__init__()
        self.utterances = []

    async def transcribe(self, audio):
        self.utterances.append(audio)
        return ""


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.int16)


def write(path, *parts):
    soundfile.write(path, np.concatenate(parts), RATE)
    return path


@pytest.fixture
def speech(jfk):
    return soundfile.read(jfk, dtype="int16")[0]


async def converse(transport, stt, llm, tts):
    context = LLMContext()
    user, assistant = LLMContextAggregatorPair(context)
    stages = [transport.input(), stt, user, llm, tts, transport.output(), assistant]
    async with open_pipeline(stages) as pipeline:
        await pipeline.wait()
    return [message["content"] for message in context.messages]


async def listen(transport, stt):
    async def run():
        async with open_pipeline([transport.input(), stt, transport.output()]) as pipeline:
            await pipeline.wait()

    await on_virtual_clock(run)


class InNoTime:
    """Runs a local model where the virtual clock sees a thread at work, and so stands still."""

    async def setup(self):
        await trio.to_thread.run_sync(trio.run, super().setup)


class InstantWhisper(InNoTime, WhisperSTTService):
    async def transcribe(self, audio):
        return await trio.to_thread.run_sync(trio.run, super().transcribe, audio)


class InstantPiper(InNoTime, PiperTTSService):
    async def synthesize(self, text):
        pieces = super().synthesize(text)

        async def whole():
            return b"".join([piece async for piece in pieces])

        audio = await trio.to_thread.run_sync(trio.run, whole)
        self.last_seconds = len(audio) / 2 / self.sample_rate
        yield audio


async def test_speaking_over_a_reply_leaves_only_what_was_heard(speech, tmp_path):
    # The caller is back about three seconds into the reply.
    recording = write(tmp_path / "in.wav", speech[: 3 * RATE], silence(4), speech[8 * RATE :])
    story = "The garden is open every morning, and the little shop beside the river sells "
    story += "apples, honey, bread and flowers until the evening."
    transport = FileTransport(recording, tmp_path / "out.wav", sample_rate=RATE)
    tts = InstantPiper(repeatable=True)
    services = InstantWhisper(), ScriptedLLM([story, "Goodbye for now."]), tts
    first, cut, second, last = await on_virtual_clock(lambda: converse(transport, *services))

    assert "my fellow Americans" in first
    assert "do for your country" in second
    assert last == "Goodbye for now."
    assert story.startswith(cut)
    assert "garden is open" in cut
    assert "apples" not in cut

    audio = soundfile.read(tmp_path / "out.wav", dtype="int16")[0]
    first_reply = audio[: -round(tts.last_seconds * RATE)].tobytes()
    heard = await (await Whisper.load()).transcribe(first_reply, "en")
    assert "garden is open" in heard
    # Word times are estimates, and Whisper may or may not make out half a word.
    assert -1 <= len(heard.split()) - len(cut.split()) <= 3


async def test_audio_written_ahead_of_an_interruption_is_not_saved(tmp_path):
    reply, word = tmp_path / "out.wav", np.ones(RATE, np.int16)
    transport = FileTransport(write(tmp_path / "in.wav", word), reply, vad=Loudness())

    async def interrupt_mid_reply():
        async with open_pipeline([transport.output()]) as pipeline:
            await pipeline.queue_frame(OutputAudioRawFrame(word.tobytes(), RATE, 1))
            await trio.sleep(0.43)
            await pipeline.interrupt()

    await on_virtual_clock(interrupt_mid_reply)
    assert soundfile.info(reply).duration == pytest.approx(0.43, abs=0.001)


@pytest.mark.parametrize("lead", [0, 0.013, 1.99, 30])
async def test_the_start_of_an_utterance_is_never_clipped(speech, tmp_path, lead):
    words, stt = speech[RATE // 3 : 2 * RATE], Recorder()
    await listen(FileTransport(write(tmp_path / "in.wav", silence(lead), words)), stt)
    [utterance] = stt.utterances
    assert words.tobytes() in utterance


async def test_silence_is_skipped_and_each_turn_answered(speech, tmp_path):
    turn = speech[: 2 * RATE], silence(120)
    transport = FileTransport(write(tmp_path / "in.wav", *turn * 2), vad=Loudness())
    services = ScriptedSTT(["One", "Two"]), ScriptedLLM(["First.", "Second."]), ScriptedTTS()

    async def timed():
        began = trio.current_time()
        return await converse(transport, *services), trio.current_time() - began

    messages, took = await on_virtual_clock(timed)
    assert messages == ["One", "First.", "Two", "Second."]
    assert took < 10


async def test_a_long_recording_is_streamed(speech, tmp_path):
    recording, stt = write(tmp_path / "in.wav", silence(300), speech[:RATE]), Recorder()
    tracemalloc.start()
    try:
        await listen(FileTransport(recording, vad=Loudness()), stt)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(stt.utterances) == 1
    assert peak < recording.stat().st_size / 4


async def test_a_call_that_fails_to_start_leaves_the_reply_file_alone(jfk, tmp_path):
    class Broken(FrameProcessor):
        async def setup(self):
            await trio.sleep(1)
            raise OSError("no model")

    (reply := tmp_path / "out.wav").write_text("earlier")
    with pytest.raises(PipelineError, match="Broken"):
        await listen(FileTransport(jfk, reply), Broken())
    assert reply.read_text() == "earlier"


def test_the_recording_is_not_overwritten_by_another_name(speech, tmp_path):
    recording = write(tmp_path / "in.wav", speech)
    (tmp_path / "link.wav").symlink_to(recording)
    with pytest.raises(AudioFileError, match="that is the recording being read"):
        FileTransport(recording, tmp_path / "link.wav")


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 11_025, 1),
        ("a.flac", "PCM_24", 96_000, 1),
        ("a.ogg", "VORBIS", 22_050, 2),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 2),
        ("a.wav", "PCM_U8", 16_000, 1),
        ("a.wav", "ULAW", 8_000, 1),
        ("a.wav", "FLOAT", 48_000, 2),
        ("a.flac", "PCM_24", 44_100, 2),
        ("a.ogg", "VORBIS", 22_050, 1),
        ("a.mp3", "MPEG_LAYER_III", 8_000, 1),
    ],
)
async def test_every_format_gives_the_same_turn(speech, tmp_path, name, subtype, rate, channels):
    audio = AudioConverter(rate, channels).convert(speech.tobytes(), RATE, 1)
    samples = np.frombuffer(audio, np.int16).reshape(-1, channels) / 32768
    soundfile.write(tmp_path / name, samples, rate, subtype)
    services = InstantWhisper(), ScriptedLLM(["Indeed."]), ScriptedTTS()
    said, _ = await on_virtual_clock(lambda: converse(FileTransport(tmp_path / name), *services))
    assert said.lower().replace(",", "").rstrip(".") == (
        "and so my fellow americans ask not what your country can do for you "
        "ask what you can do for your country"
    )
