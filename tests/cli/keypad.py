"""An agent for tests of the command. A key is a turn, and the first is the caller's identity."""

import json
import logging
import os

from pipeflow import (
    FrameProcessor,
    InputDTMFFrame,
    InputTextRawFrame,
    LLMContext,
    LLMContextAggregatorPair,
    open_pipeline,
)
from pipeflow.memory import CallerMemory
from pipeflow.server import CallApp
from pipeflow.testing import ScriptedLLM, ScriptedTTS

store = None
if database := os.getenv("KEYPAD_DATABASE"):
    from pipeflow.memory.postgres import PostgresStore

    store = PostgresStore(database)


class Keys(FrameProcessor):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    async def process_frame(self, frame, direction):
        if isinstance(frame, InputDTMFFrame):
            logging.getLogger("keypad").info("A key\nwas pressed")
            if self.memory:
                await self.memory.identify(frame.digit)
            frame = InputTextRawFrame(f"{frame.digit} calls process {os.getpid()}.")
        await self.push_frame(frame, direction)


async def agent(transport):
    def tell(event, **facts):
        transport.line.send(json.dumps({"event": event, **facts}))

    def reply(messages):
        tell("prompt", text=messages[0]["content"])
        return "Noted."

    user, assistant = LLMContextAggregatorPair(LLMContext([{"role": "system", "content": "Hi."}]))
    memory = store and CallerMemory(store, recall_timeout=20)
    stages = [transport.input(), Keys(memory), user, memory, ScriptedLLM(reply)]
    stages += [ScriptedTTS(seconds_per_word=0.2), transport.output(), assistant]
    try:
        async with open_pipeline([each for each in stages if each]) as pipeline:
            tell("answered", pid=os.getpid(), caller=transport.call.caller)
            await pipeline.wait()
    finally:
        logging.getLogger("keypad").info("Tidied up")


app = CallApp(agent, unauthenticated=True)
