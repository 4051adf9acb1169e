"""Speech to speech over OpenAI's Realtime protocol.

Two stages share a `connection`. The `listener` stands where STT would: it uploads the caller's
speech, begins a reply at their pause, and gives their turn its transcript. The `service` stands
where the LLM would: it plays that early reply if it still fits the context, or asks for another.

Below them, a `session` is one socket. It keeps the server's `conversation` equal to the context,
which `prompt` puts in the server's terms, and gives each `response` the `events` that are its own.
"""

from pipeflow.services.openai.realtime.listener import UNTRANSCRIBED
from pipeflow.services.openai.realtime.service import OpenAIRealtimeService

__all__ = ["UNTRANSCRIBED", "OpenAIRealtimeService"]
