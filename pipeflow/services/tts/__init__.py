"""The base classes of text to speech: a sentence at a time, and streaming."""

from pipeflow.services.tts.service import TTSService
from pipeflow.services.tts.speech import Utterance, WordTiming
from pipeflow.services.tts.streaming import StreamingTTSService

__all__ = ["StreamingTTSService", "TTSService", "Utterance", "WordTiming"]
