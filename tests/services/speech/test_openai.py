import io
import struct
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from services.speech.fakes import (
    RATE,
    Act,
    OpenAISTT,
    OpenAITTS,
    Transcript,
    against,
    audio_of,
    call,
    reply,
    spoken,
    until,
)
from stages import Speaker
from wire import Answer, as_json

from pipeflow import STTUpdateSettingsFrame
from pipeflow.services.openai.audio_body import AudioBody

AUDIO = audio_of("Hi.")
OLDER = {"language": "pt", "prompt": "Zoë, São Paulo"}
NEWER = {"languages": ["pt"], "keywords": ["Zoë", "São Paulo"]}


def wav(audio, rate=RATE, channels=1, width=2):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(audio)
    return file.getvalue()


def with_sizes(file, size):
    return file[:4] + struct.pack("<I", size) + file[8:40] + struct.pack("<I", size) + file[44:]


NOTE = b"LIST\x05\0\0\0notes\0"
BODIES = {
    "bare": AUDIO,
    "wav": wav(AUDIO),
    "size unknown": with_sizes(wav(AUDIO), 0xFFFFFFFF),
    "size zero": with_sizes(wav(AUDIO), 0),
    "with notes": wav(AUDIO)[:36] + NOTE + wav(AUDIO)[36:] + NOTE,
    "one file after another": wav(AUDIO[:1000]) + wav(AUDIO[1000:]),
}


async def played(fake, answer):
    async with fake.serving(answer), call(fake.service(), speaker := Speaker()) as pipeline:
        await pipeline.queue_frames(reply("Hi."))
    return bytes(speaker.played), [each.error for each in pipeline.errors]


@against(OpenAISTT)
@pytest.mark.parametrize(
    ("host", "model", "hints"),
    [
        ("api.openai.com", "gpt-transcribe", NEWER),
        ("mine.openai.azure.com", "gpt-transcribe", NEWER),
        ("api.openai.com", "whisper-1", OLDER),
        ("api.openai.com", "gpt-4o-mini-transcribe", OLDER),
        ("api.groq.com", "whisper-large-v3", OLDER),
        ("localhost", "gpt-transcribe", OLDER),
    ],
)
@pytest.mark.parametrize("language", ["pt-BR", "pt_BR"])
async def test_hints_have_the_names_that_the_model_and_host_know(
    fake, host, model, hints, language
):
    change = STTUpdateSettingsFrame({"language": language, "vocabulary": NEWER["keywords"]})
    async with fake.serving():
        stt = fake.service(model=model)
        stt.endpoint.host = host  # only its name: the URL is still the local server's
        async with call(stt, heard := Transcript()) as pipeline:
            await pipeline.queue_frames(spoken("One."))
            await until(lambda: heard.words)
            await pipeline.queue_frame(change)
            await until(lambda: stt.language)
            await pipeline.queue_frames(spoken("Two."))
    plain = {"model": model, "response_format": "json"}
    assert fake.received == [plain, plain | hints]


@against(OpenAISTT)
async def test_extra_options_become_form_fields(fake):
    extra = {"temperature": 0.2, "include": ["logprobs"], "chunking_strategy": {"type": "auto"}}
    async with fake.serving():
        await fake.attempt(extra=extra | {"response_format": None})
    fields = {"temperature": "0.2", "include": ["logprobs"], "chunking_strategy[type]": "auto"}
    assert fake.received == [{"model": "gpt-transcribe"} | fields]


@against(OpenAISTT)
async def test_an_answer_without_text_is_not_a_transcript(fake):
    async with fake.serving(as_json({"text": None}), as_json({"error": "busy"}), Act()):
        assert await fake.attempt("Hi.") == ("Hi.", [])


@against(OpenAITTS)
async def test_each_sentence_is_one_request_on_the_same_connection(fake):
    async with fake.serving():
        await fake.attempt("One. Two.", voice="af_bella", extra={"speed": 1.5})
    request = {"model": "kokoro", "voice": "af_bella", "response_format": "pcm", "speed": 1.5}
    assert fake.received == [request | {"input": "One."}, request | {"input": "Two."}]
    assert fake.server.connections <= 2  # the first request may overtake the early connection


@against(OpenAITTS)
async def test_a_wav_header_is_not_played(fake):
    answer = Answer([BODIES["with notes"]], content_type="audio/wav").bytewise()
    assert await played(fake, answer) == (AUDIO, [])


@pytest.mark.parametrize("kind", BODIES)
@given(size=st.integers(1, 200))
def test_only_the_samples_of_a_body_come_out_however_it_is_cut(kind, size):
    data, body = BODIES[kind], AudioBody("application/octet-stream", RATE)
    pieces = [body.feed(data[at : at + size]) for at in range(0, len(data), size)]
    assert b"".join(pieces) + body.flush() == AUDIO


@against(OpenAITTS)
@pytest.mark.parametrize("kind", ["audio/pcm; rate=22050", "audio/wav"])
async def test_a_rate_that_the_server_states_is_converted(fake, kind):
    tone = (8000 * np.sin(np.arange(22050) * 2 * np.pi * 440 / 22050)).astype("<i2")
    body = wav(tone.repeat(2).tobytes(), 22050, 2) if "wav" in kind else tone.tobytes()
    audio, _ = await played(fake, Answer([body], content_type=kind))
    samples = np.frombuffer(audio, "<i2")
    assert (len(samples), np.abs(np.fft.rfft(samples)).argmax()) == (RATE, 440)


@against(OpenAITTS)
@pytest.mark.parametrize(
    ("kind", "body", "named"),
    [
        ("audio/mpeg", AUDIO, "audio/mpeg"),
        ("application/json", b'{"error": "no such voice"}', "application/json"),
        ("audio/pcm", b"ID3\x04" + AUDIO, "compressed audio"),
        ("audio/pcm", b"OggS" + AUDIO, "compressed audio"),
        ("audio/pcm", b"\xff\xf3\x64\xc4" + AUDIO, "MP3"),
        ("audio/pcm", '{"错误": "no such voice"}'.encode(), "text"),
        ("audio/pcm", b"data: {}\n\n" * 9, "text"),
        ("audio/wav", wav(AUDIO, width=4), "32-bit"),
        ("audio/wav", wav(AUDIO, rate=5), "5 Hz"),
        ("audio/pcm", b"{}", "no audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_is_not_pcm_is_named_and_never_played(fake, kind, body, named):
    audio, (error,) = await played(fake, Answer([body], content_type=kind))
    assert audio == b""
    assert named in error


def test_real_speech_is_not_mistaken_for_another_format(jfk):
    with wave.open(str(jfk)) as file:
        audio = file.readframes(16_000)
    assert AudioBody("audio/pcm", 16_000).feed(audio) == audio
    assert AudioBody("", 16_000).feed(b"\xff" * 20) == b"\xff" * 20
