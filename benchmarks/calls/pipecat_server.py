"""Pipecat doing the work of `pipeflow_server.py`, on uvicorn.

    python pipecat_server.py PORT [slow] [words] [providers=PORT] [webrtc]

It has its cheapest settings: uvloop, no logging, no end-of-turn model, and the caller's own sample
rates. RTVI is on only for Pipecat's client, which can't connect without it.
"""

# ruff: noqa: E402
from loguru import logger

logger.remove()  # before Pipecat's import, which logs

import asyncio
import sys
from collections.abc import AsyncGenerator

import scripted
import uvicorn
from fastapi import BackgroundTasks, FastAPI, WebSocket
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames import frames
from pipecat.frames.frames import Frame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators import llm_response_universal as turns
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.serializers.protobuf import ProtobufFrameSerializer
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.services.llm_service import LLMService
from pipecat.services.stt_service import SegmentedSTTService
from pipecat.services.tts_service import TextAggregationMode, TTSService
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner
from scripted import OPTIONS

if "providers" in OPTIONS:
    from pipecat.services.cartesia.tts import CartesiaTTSService
    from pipecat.services.deepgram.stt import DeepgramSTTService
if "webrtc" in OPTIONS:
    from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
    from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport

BOTH_WAYS = {"audio_in_enabled": True, "audio_out_enabled": True}
# With the 0.2 s that its VAD takes to notice a pause, a turn ends after 0.5 s.
SILENCE_AFTER_VAD = 0.3

site = FastAPI()


async def provider_until(deadline: float) -> None:
    if "slow" in OPTIONS:
        await asyncio.sleep(deadline - asyncio.get_running_loop().time())


async def provider_takes(seconds: float) -> None:
    await provider_until(asyncio.get_running_loop().time() + seconds)


class STT(SegmentedSTTService):
    async def run_stt(self, audio: bytes) -> AsyncGenerator[Frame, None]:
        await provider_takes(scripted.STT_TAKES)
        yield frames.TranscriptionFrame(scripted.QUESTION, user_id="", timestamp="")


class LLM(LLMService):
    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.LLMContextFrame):
            await self._reply()
        else:
            await self.push_frame(frame, direction)

    async def _reply(self) -> None:
        first = asyncio.get_running_loop().time() + scripted.FIRST_TOKEN_TAKES
        await self.push_frame(frames.LLMFullResponseStartFrame())
        for number, word in enumerate(scripted.REPLY.split()):
            await provider_until(first + number * scripted.NEXT_TOKEN_TAKES)
            await self.push_frame(frames.LLMTextFrame(word + " "))
        await self.push_frame(frames.LLMFullResponseEndFrame())


class TTS(TTSService):
    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame, None]:
        await provider_takes(scripted.FIRST_AUDIO_TAKES)
        for _ in range(10):
            yield frames.TTSAudioRawFrame(
                scripted.FIFTH_OF_A_SECOND, 24000, 1, context_id=context_id
            )


class WordByWordTTS(TTSService):
    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame, None]:
        if text.strip() == scripted.REPLY.split()[0]:
            await provider_takes(scripted.FIRST_AUDIO_TAKES)
        yield frames.TTSAudioRawFrame(scripted.WORD, 24000, 1, context_id=context_id)


def speech_services() -> tuple[FrameProcessor, FrameProcessor]:
    if port := OPTIONS.get("providers"):
        url, voice = f"ws://127.0.0.1:{port}", CartesiaTTSService.Settings(voice="voice")
        return (
            DeepgramSTTService(api_key="-", base_url=url),
            CartesiaTTSService(api_key="-", url=f"{url}/tts/websocket", settings=voice),
        )
    options = {"sample_rate": 24000, "push_start_frame": True, "push_stop_frames": True}
    if "words" in OPTIONS:
        return STT(), WordByWordTTS(text_aggregation_mode=TextAggregationMode.TOKEN, **options)
    return STT(), TTS(**options)


async def agent(transport: BaseTransport, rate_in: int, rate_out: int, rtvi: bool = False) -> None:
    """Runs until the benchmark kills the server."""
    silence = SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=SILENCE_AFTER_VAD)
    listening = turns.LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(), user_turn_strategies=UserTurnStrategies(stop=[silence])
    )
    user, assistant = turns.LLMContextAggregatorPair(LLMContext(), user_params=listening)
    stt, tts = speech_services()
    pipeline = Pipeline([transport.input(), stt, user, LLM(), tts, transport.output(), assistant])
    rates = PipelineParams(audio_in_sample_rate=rate_in, audio_out_sample_rate=rate_out)
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(PipelineWorker(pipeline, params=rates, enable_rtvi=rtvi))
    await runner.run()


def transport_on(socket: WebSocket, dialect: FrameSerializer) -> BaseTransport:
    return FastAPIWebsocketTransport(
        socket, FastAPIWebsocketParams(serializer=dialect, **BOTH_WAYS)
    )


@site.websocket("/twilio")
async def phone_call(socket: WebSocket) -> None:
    await socket.accept()
    while (message := await socket.receive_json())["event"] != "start":
        pass
    no_account = TwilioFrameSerializer.InputParams(auto_hang_up=False)
    dialect = TwilioFrameSerializer(message["streamSid"], params=no_account)
    await agent(transport_on(socket, dialect), 8000, 8000)


@site.websocket("/ws")
async def client_call(socket: WebSocket) -> None:
    await socket.accept()
    await agent(transport_on(socket, ProtobufFrameSerializer()), 16000, 24000, rtvi=True)


@site.post("/webrtc/offer")
async def webrtc_call(offer: dict[str, str], afterwards: BackgroundTasks) -> dict[str, str]:
    connection = SmallWebRTCConnection(ice_servers=[])
    await connection.initialize(**offer)
    transport = SmallWebRTCTransport(connection, TransportParams(**BOTH_WAYS))
    afterwards.add_task(agent, transport, 16000, 24000)
    return connection.get_answer()


if __name__ == "__main__":
    uvicorn.run(site, port=int(sys.argv[1]), loop="uvloop", log_level="error")
