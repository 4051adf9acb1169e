"""Tests the agent in tutor.py, unchanged, with no key and no model. Run: pytest examples"""

from io import BytesIO

import pytest
from PIL import Image
from tutor import GREETING, SHADED, UNSHADED, agent

from pipeflow import Frame, InputImageRawFrame, OutputImageRawFrame
from pipeflow.testing import Caller, ScriptedLLM, ScriptedSTT, ScriptedTTS, ToolCall, simulate_call


@pytest.fixture(autouse=True)
def key(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OPENAI_API_KEY", "never sent")


def photo() -> InputImageRawFrame:
    Image.new("RGB", (64, 48), "white").save(file := BytesIO(), "JPEG")
    return InputImageRawFrame(file.getvalue(), (64, 48), "JPEG")


@pytest.mark.trio
async def test_the_tutor_sees_each_picture_and_is_resent_only_the_last_three() -> None:
    async def script(caller: Caller) -> None:
        assert await caller.listen() == GREETING
        for _ in range(5):
            await caller.pipeline.queue_frame(photo())
            await caller.say("Is this right?")
            await caller.listen()

    llm = ScriptedLLM(["Look at the second line."] * 5)
    call = await simulate_call(agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS())
    assert [str(request).count("data:image/jpeg") for request in call.requests] == [1, 2, 3, 3, 3]
    picture, question = call.requests[-1][-2:]
    assert (picture["content"][0]["type"], question["content"]) == ("image_url", "Is this right?")


@pytest.mark.trio
async def test_the_tutor_draws_a_fraction_and_is_told_when_it_cannot() -> None:
    shown: list[Frame] = []

    async def script(caller: Caller) -> None:
        await caller.listen()
        with caller.pipeline.output() as output:
            await caller.say("What is three quarters?")
            await caller.listen()
            await caller.hang_up()
            shown.extend([each async for each in output if isinstance(each, OutputImageRawFrame)])

    tries = [ToolCall("draw_fraction", {"numerator": 3, "denominator": n}) for n in (0, 4)]
    llm = ScriptedLLM([*tries, "Count the shaded parts."])
    call = await simulate_call(agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS())
    assert "1 to 24 parts" in str(call.tool_calls[0].result)
    [frame] = shown
    bar = Image.frombytes(frame.format, frame.size, frame.image)
    assert [bar.getpixel((x, 48)) for x in (60, 180, 300, 420)] == [SHADED] * 3 + [UNSHADED]
