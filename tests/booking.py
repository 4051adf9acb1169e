"""A short call with one of everything, which tests/data/call-v1.jsonl is a recording of."""

from pathlib import Path

import trio

from pipeflow import (
    LLMContext,
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
    TTSSpeakFrame,
    open_pipeline,
)
from pipeflow.observers.frames import FrameRecorder
from pipeflow.services.base import ServiceError
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS, ToolCall, simulate_call

VERSION_1 = Path(__file__).parent / "data" / "call-v1.jsonl"
HEARD = [
    "Hello, Luigi's.",
    "Friday has a table at seven, or one by the",
    "Booked for seven. See you then.",
]


def recorded(agent, path):
    async def recording_agent(transport):
        transport.input().observers += (FrameRecorder(path),)
        await agent(transport)

    return recording_agent


def booking_agent(booked, greeting="Hello, Luigi's.", **turns):
    async def book(hour: int):
        await trio.sleep(0.9)
        booked.append(hour)
        return {"reference": 42}

    async def agent(transport):
        params = LLMUserAggregatorParams(**turns)
        user, assistant = LLMContextAggregatorPair(LLMContext(tools=[book]), params)
        responses = [
            "Friday has a table at seven, or one by the window at nine.",
            ServiceError("the provider is overloaded", transient=True),
            ToolCall("book", {"hour": 7}),
            "Booked for seven. See you then.",
        ]
        llm = ScriptedLLM(responses, delay=0.41, token_delay=0.02, name="LLM")
        stt = ScriptedSTT(delay=0.13, name="STT")
        tts = ScriptedTTS(delay=0.17, seconds_per_word=0.35, name="TTS")
        stages = [transport.input(), stt, user, llm, tts, transport.output(), assistant]
        async with open_pipeline(stages) as pipeline:
            await pipeline.queue_frame(TTSSpeakFrame(greeting))
            await pipeline.wait()

    return agent


async def book_a_table(caller):
    await caller.listen()
    await caller.say("A table, please.")
    await caller.wait(0.17)
    await caller.say("On Friday.")
    await caller.barge_in("mm-hm", after=1.13)
    await caller.wait(2.73)
    await caller.say("Seven is fine.")
    await caller.listen()


async def record_booking(path):
    return await simulate_call(recorded(booking_agent([]), path), book_a_table)
