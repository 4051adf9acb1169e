"""Real-time voice and multimodal agents on trio."""

from pipeflow import frames
from pipeflow.conversation.aggregator import LLMContextAggregator
from pipeflow.conversation.assistant import LLMAssistantAggregator, LLMAssistantAggregatorParams
from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.pair import LLMContextAggregatorPair
from pipeflow.conversation.sentences import SentenceAggregator
from pipeflow.conversation.user import LLMUserAggregator, LLMUserAggregatorParams
from pipeflow.frames import *  # noqa: F403
from pipeflow.runtime.adapter import ChannelProcessor
from pipeflow.runtime.errors import PipelineError
from pipeflow.runtime.observer import BaseObserver, FramePushed
from pipeflow.runtime.pipeline import Pipeline, open_pipeline
from pipeflow.runtime.processor import FrameProcessor
from pipeflow.runtime.runner import WorkerRunner
from pipeflow.runtime.timer import Timer
from pipeflow.runtime.worker import PipelineWorker

__all__ = [
    "BaseObserver",
    "ChannelProcessor",
    "FrameProcessor",
    "FramePushed",
    "LLMAssistantAggregator",
    "LLMAssistantAggregatorParams",
    "LLMContext",
    "LLMContextAggregator",
    "LLMContextAggregatorPair",
    "LLMUserAggregator",
    "LLMUserAggregatorParams",
    "Pipeline",
    "PipelineError",
    "PipelineWorker",
    "SentenceAggregator",
    "Timer",
    "WorkerRunner",
    "open_pipeline",
]
__all__ += frames.__all__
