import base64
from io import BytesIO

import pytest
from PIL import Image
from services.chat.dialects import each_dialect, run
from wire import http_server, refuse

from pipeflow import (
    ErrorFrame,
    HangUpFrame,
    InputImageRawFrame,
    InterruptionFrame,
    LLMContext,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    PipelineError,
    TextFrame,
    TTSSpeakFrame,
    VisionImageFrame,
    VisionImageFrameAggregator,
)
from pipeflow.services.vision import VisionService
from pipeflow.testing import Pause, ScriptedLLM, assert_frames, run_frames

QUESTION = VisionImageFrame("What is it?", bytes(6), (2, 1), "RGB")


def file_of(kind):
    Image.new("RGB", (3, 2), "red").save(file := BytesIO(), kind)
    return file.getvalue()


async def file_sent(image, size, format):
    llm = ScriptedLLM(["Dots."])
    await run_frames(VisionService(llm), [VisionImageFrame("", image, size, format)])
    return base64.b64decode(llm.requests[0][0]["content"][1]["image_url"]["url"].split(",")[1])


async def test_a_question_and_a_picture_get_a_response():
    llm, instructions = ScriptedLLM(["Two dots."]), {"role": "system", "content": "Be brief."}
    context = LLMContext([instructions])
    stages = [VisionImageFrameAggregator(), VisionService(llm, context)]
    out = await run_frames(
        stages, [TextFrame("What?"), InputImageRawFrame(bytes(6), (2, 1), "RGB")]
    )
    assert_frames(out.downstream, [LLMFullResponseStartFrame, ..., LLMFullResponseEndFrame])
    assert "".join(out.downstream.texts) == "Two dots."
    assert llm.requests[0][:1] == context.messages == [instructions]
    assert llm.requests[0][1]["content"][0] == {"type": "text", "text": "What?"}


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
async def test_raw_pixels_become_a_png(mode, is_named):
    pixels = bytes(range(6 * len(mode)))
    sent = Image.open(BytesIO(await file_sent(pixels, (3, 2), mode if is_named else None)))
    assert (sent.format, sent.mode, sent.size, sent.tobytes()) == ("PNG", mode, (3, 2), pixels)


async def test_only_a_file_that_some_provider_lacks_is_converted():
    assert await file_sent(file_of("JPEG"), (3, 2), "JPEG") == file_of("JPEG")
    assert (await file_sent(file_of("GIF"), (3, 2), None)).startswith(b"\x89PNG")


async def test_a_large_frame_is_shrunk():
    assert Image.open(BytesIO(await file_sent(bytes(313_600), (3136, 100), "L"))).size == (1568, 50)


@pytest.mark.parametrize(
    ("image", "format", "problem"),
    [
        (bytes(5), "RGB", "5 bytes are not 3x2 RGB pixels"),
        (bytes(18), "YUV", "not a readable file"),
        (file_of("PNG")[:45], "PNG", "not a readable file"),
    ],
    ids=["short", "unknown mode", "half a file"],
)
async def test_a_bad_picture_is_reported_and_the_call_goes_on(image, format, problem):
    frames = [VisionImageFrame("What?", image, (3, 2), format), QUESTION]
    out = await run_frames(VisionService(ScriptedLLM(["Dots."])), frames)
    assert problem in out.upstream.of(ErrorFrame)[0].error
    assert_frames(out.downstream, [TTSSpeakFrame, LLMTextFrame], only=(TTSSpeakFrame, TextFrame))


async def test_an_interruption_stops_the_description():
    llm = ScriptedLLM(["One two three four five six seven.", "Dots."], token_delay=1)
    frames = [QUESTION, Pause(2.5), InterruptionFrame(), QUESTION]
    out = await run_frames(VisionService(llm), frames)
    assert "four" not in "".join(out.downstream.texts)
    assert out.downstream.texts[-1] == "Dots."
    assert out.duration < 5


async def test_nothing_is_asked_after_a_hang_up():
    llm = ScriptedLLM(["One.", "Two."], delay=5)
    await run_frames(VisionService(llm), [QUESTION, QUESTION, Pause(1), HangUpFrame()])
    assert len(llm.requests) == 1


async def test_the_llm_must_be_its_own():
    with pytest.raises(TypeError, match="LLMService"):
        VisionService("gpt-6-luna")
    llm = ScriptedLLM([])
    with pytest.raises(PipelineError) as raised:
        await run_frames([llm, VisionService(llm)], [])
    assert "already been used" in str(raised.value.__cause__)


@each_dialect
async def test_each_provider_describes_with_its_retries(dialect):
    async with http_server(refuse(500), dialect.reply("Two ", "dots.")) as server:
        outcome = await run([VisionService(dialect.llm(server))], QUESTION)
    assert (outcome.said, outcome.errors) == ("Two dots.", [])
    dialect.check(server.requests[1].json)
    assert b"image/png" in server.requests[1].body
