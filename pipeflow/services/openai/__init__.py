"""OpenAI, and the servers that speak its protocol."""

from pipeflow.services.openai.images import OpenAIImageGenService
from pipeflow.services.openai.llm import OpenAILLMService
from pipeflow.services.openai.realtime import OpenAIRealtimeService
from pipeflow.services.openai.stt import OpenAISTTService
from pipeflow.services.openai.tts import OpenAITTSService

__all__ = [
    "OpenAIImageGenService",
    "OpenAILLMService",
    "OpenAIRealtimeService",
    "OpenAISTTService",
    "OpenAITTSService",
]
