"""A server for a phone-call benchmark, on the public API and default settings.

    python serve_calls.py PORT [slow] [words]

Real: WebSocket, Twilio framing, mu-law, resampling, Silero VAD, turn taking, the context, sentence
splitting and paced output. STT, the LLM and TTS are scripted and instant, so that only pipeflow is
measured. A turn ends after 0.5 s of silence. Signatures are not checked.

With `slow`, the services take as long as good hosted ones, which shows the delay that a caller
feels. With `words`, the TTS takes its text word by word.
"""

import math
import sys
from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
import trio

from pipeflow import LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.server import serve
from pipeflow.services.llm import LLMService
from pipeflow.services.stt import SegmentedSTTService
from pipeflow.services.tts import StreamingTTSService, TTSService, Utterance
from pipeflow.transports.base import Transport

# Twenty-four tokens in two sentences. Each sentence gets two seconds of 24 kHz audio.
REPLY = (
    "We packed your parcel early today, and a driver has it now. "
    "You can expect it on Friday, between noon and six that evening."
)
FIFTH_OF_A_SECOND = (
    (8000 * np.sin(np.arange(4800) * 2 * np.pi * 220 / 24000)).astype("<i2").tobytes()
)
STT_TAKES, FIRST_TOKEN_TAKES, NEXT_TOKEN_TAKES, FIRST_AUDIO_TAKES = 0.15, 0.3, 0.02, 0.12


async def provider_until(deadline: float) -> None:
    if "slow" in sys.argv:
        await trio.sleep_until(deadline)


async def provider_takes(seconds: float) -> None:
    await provider_until(trio.current_time() + seconds)


class STT(SegmentedSTTService):
    async def transcribe(self, audio: bytes) -> str:
        await provider_takes(STT_TAKES)
        return "Where is my order?"


class LLM(LLMService):
    async def generate(self, context: LLMContext) -> AsyncGenerator[str, None]:
        first = trio.current_time() + FIRST_TOKEN_TAKES
        for number, word in enumerate(REPLY.split()):
            await provider_until(first + number * NEXT_TOKEN_TAKES)
            yield word + " "


class TTS(TTSService):
    async def synthesize(self, text: str) -> AsyncGenerator[bytes, None]:
        await provider_takes(FIRST_AUDIO_TAKES)
        for _ in range(10):
            yield FIFTH_OF_A_SECOND


class WordByWordTTS(StreamingTTSService):
    async def stream(self, utterance: Utterance) -> AsyncGenerator[bytes, None]:
        send, pieces = trio.open_memory_channel[str | None](math.inf)
        with utterance.forwarding_to(send.send_nowait):
            await provider_takes(FIRST_AUDIO_TAKES)
            while piece := await pieces.receive():
                for _ in piece.split():
                    yield FIFTH_OF_A_SECOND[: len(FIFTH_OF_A_SECOND) * 5 // 6]


async def agent(transport: Transport) -> None:
    user, assistant = LLMContextAggregatorPair(LLMContext())
    tts = WordByWordTTS(by_word=True) if "words" in sys.argv else TTS()
    stages = [transport.input(), STT(sample_rate=8000), user, LLM(), tts, transport.output()]
    async with open_pipeline([*stages, assistant]) as pipeline:
        await pipeline.wait()


if __name__ == "__main__":
    trio.run(partial(serve, agent, port=int(sys.argv[1]), unauthenticated=True))
