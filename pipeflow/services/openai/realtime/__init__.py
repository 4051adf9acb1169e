"""Speech to speech over OpenAI's Realtime protocol."""

from pipeflow.services.openai.realtime.listener import UNTRANSCRIBED
from pipeflow.services.openai.realtime.service import OpenAIRealtimeService

__all__ = ["UNTRANSCRIBED", "OpenAIRealtimeService"]
