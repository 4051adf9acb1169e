"""pipeflow's server for the call benchmarks, on the public API and default settings.

    python pipeflow_server.py PORT [slow] [words] [providers=PORT] [uvicorn | hypercorn]

Real: the socket, framing, codecs, resampling, Silero VAD, turn taking, the context, sentence
splitting and paced output. STT, the LLM and TTS are scripted and instant, so that only pipeflow is
measured. A turn ends after 0.5 s of silence. Signatures are not checked.

slow       The services take as long as good hosted ones, which shows the delay that a caller feels.
words      The TTS takes its text word by word.
providers  STT and TTS are the Deepgram and Cartesia services, connected to `providers.py`.
uvicorn, hypercorn  The agent is mounted in a Starlette site on that server.
"""

import math
import sys
from collections.abc import AsyncGenerator
from functools import partial

import scripted
import trio
from scripted import OPTIONS

from pipeflow import FrameProcessor, LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.server import serve
from pipeflow.services.llm import LLMService
from pipeflow.services.stt import SegmentedSTTService
from pipeflow.services.tts import StreamingTTSService, TTSService, Utterance
from pipeflow.transports.base import Transport

if "providers" in OPTIONS:
    from pipeflow.services.cartesia import CartesiaTTSService
    from pipeflow.services.deepgram import DeepgramSTTService


async def provider_until(deadline: float) -> None:
    if "slow" in OPTIONS:
        await trio.sleep_until(deadline)


async def provider_takes(seconds: float) -> None:
    await provider_until(trio.current_time() + seconds)


class STT(SegmentedSTTService):
    async def transcribe(self, audio: bytes) -> str:
        await provider_takes(scripted.STT_TAKES)
        return scripted.QUESTION


class LLM(LLMService):
    async def generate(self, context: LLMContext) -> AsyncGenerator[str, None]:
        first = trio.current_time() + scripted.FIRST_TOKEN_TAKES
        for number, word in enumerate(scripted.REPLY.split()):
            await provider_until(first + number * scripted.NEXT_TOKEN_TAKES)
            yield word + " "


class TTS(TTSService):
    async def synthesize(self, text: str) -> AsyncGenerator[bytes, None]:
        await provider_takes(scripted.FIRST_AUDIO_TAKES)
        for _ in range(10):
            yield scripted.FIFTH_OF_A_SECOND


class WordByWordTTS(StreamingTTSService):
    async def stream(self, utterance: Utterance) -> AsyncGenerator[bytes, None]:
        send, pieces = trio.open_memory_channel[str | None](math.inf)
        with utterance.forwarding_to(send.send_nowait):
            await provider_takes(scripted.FIRST_AUDIO_TAKES)
            while piece := await pieces.receive():
                for _ in piece.split():
                    yield scripted.WORD


def speech_services(callers_rate: int) -> tuple[FrameProcessor, FrameProcessor]:
    if port := OPTIONS.get("providers"):
        local = {"base_url": f"ws://127.0.0.1:{port}", "api_key": "-", "sample_rate": callers_rate}
        return DeepgramSTTService(**local), CartesiaTTSService("voice", **local)
    tts = WordByWordTTS(by_word=True) if "words" in OPTIONS else TTS()
    return STT(sample_rate=callers_rate), tts


async def agent(transport: Transport) -> None:
    user, assistant = LLMContextAggregatorPair(LLMContext())
    stt, tts = speech_services(8000 if transport.call.kind == "phone" else 16000)
    stages = [transport.input(), stt, user, LLM(), tts, transport.output(), assistant]
    async with open_pipeline(stages) as pipeline:
        await pipeline.wait()


def serve_site(port: int) -> None:
    from starlette.applications import Starlette
    from starlette.routing import Mount

    from pipeflow.server.asgi import ASGIApp

    calls = ASGIApp(agent, unauthenticated=True)
    site = Starlette(routes=[Mount("", calls)], lifespan=calls.lifespan)
    if "uvicorn" in OPTIONS:
        import uvicorn

        uvicorn.run(site, port=port, log_level="error")
    else:
        import hypercorn.trio

        config = hypercorn.Config.from_mapping(bind=f"127.0.0.1:{port}", loglevel="error")
        trio.run(hypercorn.trio.serve, site, config)


if __name__ == "__main__":
    if OPTIONS.keys() & {"uvicorn", "hypercorn"}:
        serve_site(int(sys.argv[1]))
    else:
        trio.run(partial(serve, agent, port=int(sys.argv[1]), unauthenticated=True))
