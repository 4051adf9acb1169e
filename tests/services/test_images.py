import base64
import os
from io import BytesIO

import pytest
import trio
from openai.types import ImagesResponse
from openai.types.image_generate_params import ImageGenerateParamsNonStreaming
from PIL import Image
from pydantic import TypeAdapter
from services.chat.dialects import fits, run
from speech_and_pictures import requests, slide_show
from stages import Speaker
from wire import KEY, Answer, as_json, http_server, refuse

from pipeflow import (
    ImageFrame,
    InterruptionFrame,
    OutputImageRawFrame,
    PipelineError,
    TextFrame,
    TranscriptionFrame,
)
from pipeflow.services.images import ImageGenService
from pipeflow.services.openai import OpenAIImageGenService
from pipeflow.testing import Pause, ScriptedLLM, ScriptedTTS, run_frames

PIXELS = bytes(range(18))
Image.frombytes("RGB", (3, 2), PIXELS).save(_file := BytesIO(), "PNG")
PNG = _file.getvalue()


class Painter(ImageGenService):
    def __init__(self, seconds=0):
        super().__init__()
        self.seconds, self.prompts = seconds, []

    async def generate(self, prompt):
        self.prompts.append(prompt)
        await trio.sleep(self.seconds)
        yield PNG


async def test_each_picture_of_a_slide_show_appears_as_its_description_begins():
    llm, painter = ScriptedLLM(["Buds. They open."] * 4), Painter(40)  # longer than a drain waits
    out = await run_frames([*slide_show(llm, ScriptedTTS(), painter), Speaker()], requests())
    assert out.downstream.times_of(ImageFrame) == [40, 80, 120, 160]
    assert painter.prompts == ["Buds. They open."] * 4


async def test_a_streamed_response_is_one_prompt():
    painter = Painter()
    await run_frames([ScriptedLLM(["A red fox. In snow."]), painter], requests()[:1])
    assert painter.prompts == ["A red fox. In snow."]


async def test_the_callers_words_and_blank_text_are_no_prompts():
    painter = Painter()
    out = await run_frames(painter, [TranscriptionFrame("Hello"), TextFrame(" ")])
    assert (painter.prompts, out.downstream.texts) == ([], ["Hello"])


@pytest.mark.parametrize("survives", [True, False])
async def test_an_interruption_stops_the_drawing(survives):
    prompt = TextFrame("A fox")
    prompt.interruptible = not survives
    out = await run_frames(Painter(10), [prompt, Pause(1), InterruptionFrame(), TextFrame("A hen")])
    assert out.downstream.times_of(ImageFrame) == [11]


def drawn(file=PNG):
    body = {"created": 1, "data": [{"b64_json": base64.b64encode(file).decode()}]}
    ImagesResponse.model_validate(body, strict=True, extra="forbid")
    return as_json(body)


async def draw(server, *args, **options):
    service = OpenAIImageGenService(*args, base_url=server.url, api_key=KEY, **options)
    return await run([service], TextFrame("A fox"))


@pytest.mark.parametrize(
    ("model", "asks"), [("gpt-image-2.6-flare", {}), ("flux", {"response_format": "b64_json"})]
)
async def test_a_picture_comes_with_its_true_size(model, asks):
    async with http_server(drawn().bytewise()) as server:
        outcome = await draw(server, model, extra={"quality": "low"})
    assert outcome.of(ImageFrame) == [OutputImageRawFrame(PIXELS, (3, 2), "RGB")]
    (request,) = server.requests
    fits(TypeAdapter(ImageGenerateParamsNonStreaming), request.json)
    expected = {"model": model, "prompt": "A fox", "size": "1024x1024", "quality": "low", **asks}
    assert (request.target, request.json) == ("/images/generations", expected)


@pytest.mark.parametrize(
    "fault",
    [
        refuse(429, retry_after=0.01),
        Answer([b'{"data"'], then="cut"),
        Answer(then="stall"),
        as_json({"data": []}),
        as_json({"data": [{"b64_json": "é"}]}),
    ],
    ids=["429", "cut", "stall", "empty", "malformed"],
)
async def test_passing_trouble_is_retried(fault):
    async with http_server(fault, drawn()) as server:
        outcome = await draw(server, timeout=0.5 if fault.then == "stall" else 10)
    assert (len(outcome.of(ImageFrame)), outcome.errors) == (1, [])


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (refuse(400, f"unsafe, {KEY}"), "answered 400: unsafe, [hidden]"),
        (as_json({"data": [{"url": "/fox.png"}]}), "did not send the picture itself"),
        (drawn(b"<svg/>"), "not a readable file"),
    ],
)
async def test_a_failed_picture_is_reported_and_not_paid_for_twice(answer, problem):
    async with http_server(answer) as server:
        outcome = await draw(server)
    assert problem in outcome.errors[0]
    assert (outcome.of(ImageFrame), len(server.requests)) == ([], 1)


@pytest.mark.parametrize("status", [402, 404])
async def test_a_call_goes_on_without_pictures(status):
    async with http_server(refuse(status)) as server:
        outcome = await draw(server)
    assert [str(status) in each for each in outcome.errors] == [True]


async def test_a_missing_or_rejected_key_is_fatal(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(ValueError, match="OPENAI_API_KEY"):
        OpenAIImageGenService()
    async with http_server(refuse(401)) as server:
        with pytest.raises(PipelineError, match="rejected the key"):
            await draw(server)
    assert len(server.requests) == 1


@pytest.mark.live
@pytest.mark.skipif(not os.environ.get("OPENAI_API_KEY"), reason="OPENAI_API_KEY is not set")
async def test_a_picture_from_the_real_provider():
    outcome = await run([OpenAIImageGenService(extra={"quality": "low"})], TextFrame("A red fox"))
    assert [each.size for each in outcome.of(ImageFrame)] == [(1024, 1024)]
