"""A spoken conversation on local models.

python examples/talk.py question.wav reply.wav    # from a recording
python examples/talk.py                           # by microphone
"""

import sys

import trio

from pipeflow import LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.services.local import LocalLLMService, PiperTTSService, WhisperSTTService
from pipeflow.transports.base import Transport
from pipeflow.transports.file import FileTransport

INSTRUCTIONS = "You are a helpful voice assistant. Answer in one short sentence."


async def agent(transport: Transport) -> None:
    turns = LLMContextAggregatorPair(LLMContext([{"role": "system", "content": INSTRUCTIONS}]))
    turns.user.add_event_handler("on_user_message", lambda text: print("user:", text))
    turns.assistant.add_event_handler(
        "on_assistant_message", lambda text, interrupted: print("assistant:", text)
    )
    stt, llm, tts = WhisperSTTService(), LocalLLMService(), PiperTTSService()
    stages = [transport.input(), stt, turns.user, llm, tts, transport.output(), turns.assistant]
    async with open_pipeline(stages) as pipeline:
        await pipeline.wait()


if __name__ == "__main__":
    if sys.argv[1:]:
        trio.run(agent, FileTransport(*sys.argv[1:]))
    else:
        from pipeflow.transports.microphone import MicrophoneTransport

        trio.run(agent, MicrophoneTransport())
