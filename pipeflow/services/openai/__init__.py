"""OpenAI, and the servers that speak its protocol."""

from pipeflow.services.openai.images import OpenAIImageGenService
from pipeflow.services.openai.llm import OpenAILLMService

__all__ = ["OpenAIImageGenService", "OpenAILLMService"]
