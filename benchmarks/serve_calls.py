"""A server for a phone-call benchmark, on the public API and default settings.

    python serve_calls.py PORT

Real: WebSocket, Twilio framing, mu-law, resampling, Silero VAD, turn taking, the context, sentence
splitting and paced output. STT, the LLM and TTS are scripted and instant, so that only pipeflow is
measured. A turn ends after 0.5 s of silence. Signatures are not checked.
"""

import sys
from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
import trio

from pipeflow import LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.server import serve
from pipeflow.services.llm import LLMService
from pipeflow.services.stt import SegmentedSTTService
from pipeflow.services.tts import TTSService
from pipeflow.transports.base import Transport

# Twenty-four tokens in two sentences. Each sentence gets two seconds of 24 kHz audio.
REPLY = (
    "We packed your parcel early today, and a driver has it now. "
    "You can expect it on Friday, between noon and six that evening."
)
FIFTH_OF_A_SECOND = (
    (8000 * np.sin(np.arange(4800) * 2 * np.pi * 220 / 24000)).astype("<i2").tobytes()
)


class STT(SegmentedSTTService):
    async def transcribe(self, audio: bytes) -> str:
        return "Where is my order?"


class LLM(LLMService):
    async def generate(self, context: LLMContext) -> AsyncGenerator[str, None]:
        for word in REPLY.split():
            yield word + " "


class TTS(TTSService):
    async def synthesize(self, text: str) -> AsyncGenerator[bytes, None]:
        for _ in range(10):
            yield FIFTH_OF_A_SECOND


async def agent(transport: Transport) -> None:
    user, assistant = LLMContextAggregatorPair(LLMContext())
    stages = [transport.input(), STT(sample_rate=8000), user, LLM(), TTS(), transport.output()]
    async with open_pipeline([*stages, assistant]) as pipeline:
        await pipeline.wait()


if __name__ == "__main__":
    trio.run(partial(serve, agent, port=int(sys.argv[1]), unauthenticated=True))
