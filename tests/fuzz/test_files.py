"""A damaged file or body gives what it holds, or its reader's own error."""

import io
import json
import wave
from contextlib import closing
from pathlib import Path

import pytest
from mutants import Outcomes, altered, damaged

from pipeflow import LLMContext
from pipeflow.audio.files import AudioFileError, AudioFileReader
from pipeflow.services.openai.audio_body import AudioBody, NotPCMError
from pipeflow.services.wire.history import tidy


@pytest.fixture
def wav():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(range(24)))
    return file.getvalue()


def test_a_providers_wav_body(wav):
    outcomes = Outcomes(NotPCMError)
    answers = [("audio/wav", each) for each in damaged(wav, 300)]
    answers += [(each.decode("latin-1"), bytes(40)) for each in damaged(b"a/b;rate=16000", 50)]
    for number, (kind, data) in enumerate(answers):
        body, cut = AudioBody(kind, 24_000), number % len(wav)
        with outcomes((kind, data)):
            assert len(body.feed(data[:cut]) + body.feed(data[cut:]) + body.flush()) % 2 == 0
    outcomes.check()


def test_a_wav_file(wav, tmp_path):
    path, outcomes = tmp_path / "a.wav", Outcomes(AudioFileError)
    for data in damaged(wav, 200):
        path.write_bytes(data)
        with outcomes(data), closing(AudioFileReader(path)) as file:
            assert not all(file.read(0.01) for _ in range(100)), "it has no end"
    outcomes.check()


def test_a_saved_context_that_opens_can_be_sent_and_saved():
    saved = json.loads((Path(__file__).parents[1] / "data" / "context-v1.json").read_bytes())
    outcomes = Outcomes()
    for text in altered(saved):
        with outcomes(text[-600:]):
            try:
                context = LLMContext.from_json(text)
            except ValueError:
                outcomes.refused()
                continue
            tidy(context.messages, has_tools=True)
            assert LLMContext.from_json(context.to_json()).messages == context.messages
    outcomes.check()
