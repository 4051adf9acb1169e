"""Pipecat's own JavaScript client, unchanged, under Node."""

import base64
import json
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import trio
from lines import serving, until
from stages import Probe, make_agent, said
from tones import ToneTTS, count_tones

from pipeflow import (
    InputTransportMessageFrame,
    LLMContext,
    LLMContextAggregatorPair,
    OutputTransportMessageFrame,
    open_pipeline,
)
from pipeflow.testing import ScriptedLLM, ScriptedSTT

NODE = Path(__file__).parents[1] / "node"
pytestmark = [
    pytest.mark.skipif(not shutil.which("node"), reason="needs Node 20.10 or later"),
    pytest.mark.skipif(
        not (NODE / "node_modules").exists(), reason="needs `npm ci --prefix tests/node`"
    ),
]


async def call(server, token, recording=b""):
    url = f"{server.url}/start"
    # Node has had WebSocket without the flag since version 22.
    command = ["node", "--experimental-websocket", NODE / "pipecat_client.js", url, token]
    result = await trio.run_process(command, stdin=recording, capture_stdout=True)
    report = json.loads(result.stdout)
    return report["events"], np.frombuffer(base64.b64decode(report["audio"]), np.int16)


async def answer_messages(stage, frame):
    match frame.message:
        case {"type": "double", "data": number, "id": id}:
            await stage.push_frame(
                OutputTransportMessageFrame({"reply_to": id, "data": 2 * number})
            )
        case {"type": "note", "data": data}:
            await stage.push_frame(OutputTransportMessageFrame({"noted": data}))


async def test_it_speaks_types_sends_messages_and_hangs_up(jfk):
    with wave.open(str(jfk)) as file:
        recording = file.readframes(36000) + bytes(48000)  # the first phrase, then a pause
    llm, ended = ScriptedLLM(["Hello to you.", "That works as well."]), []

    async def agent(transport):
        user, assistant = LLMContextAggregatorPair(LLMContext())
        stt = ScriptedSTT(["And so, my fellow Americans."])
        messages = Probe({InputTransportMessageFrame: answer_messages})
        stages = [transport.input(), messages, stt, user, llm, ToneTTS(), transport.output()]
        async with open_pipeline([*stages, assistant]) as pipeline:
            await pipeline.wait()

    async with serving(agent) as server:
        server.app.calls.on_end.append(ended.append)
        events, audio = await call(server, server.app.token("ada"), recording)
        await until(lambda: ended)

    def data_of(name):
        return [data for each, data in events if each == name]

    assert not data_of("Failed") + data_of("Error")
    assert [name for name, _ in events if "Text" not in name and name != "BotOutput"] == [
        "BotReady",
        *("UserStartedSpeaking", "UserStoppedSpeaking"),
        *("UserTranscript", "BotStartedSpeaking", "BotStoppedSpeaking") * 2,
        *("ServerMessage", "Response", "Disconnected"),
    ]
    assert [(each["text"], each["final"]) for each in data_of("UserTranscript")] == [
        ("And so, my fellow Americans.", True),
        ("And in writing?", True),
    ]
    spoken = [each for each in data_of("BotOutput") if each["spoken_status"] == "completed"]
    for words in spoken, data_of("BotTtsText"):
        assert " ".join(each["text"] for each in words) == "Hello to you. That works as well."
    assert count_tones(audio, 24000) == 7
    assert said(llm.requests[1])[1:] == [
        ("assistant", "Hello to you."),
        ("user", "And in writing?"),
    ]
    assert (data_of("ServerMessage"), data_of("Response")) == ([{"noted": {"page": 7}}], [42])
    assert (ended[0].call.caller, ended[0].end_reason) == ("ada", "hang_up")


async def test_it_fails_to_connect_with_a_wrong_token():
    async with serving(make_agent(ScriptedLLM([]))) as server:
        refusals = []
        server.app.on_refusal.append(refusals.append)
        events, _ = await call(server, "not.valid")
    assert refusals == [401]
    assert "Failed" in dict(events) and "BotReady" not in dict(events)
