"""Services that move to the next of several when one fails or is late, and back again later."""

from pipeflow.services.fallback.llm import FallbackLLMService
from pipeflow.services.fallback.stt import FallbackSTTService
from pipeflow.services.fallback.tts import FallbackTTSService

__all__ = ["FallbackLLMService", "FallbackSTTService", "FallbackTTSService"]
