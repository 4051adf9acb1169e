"""Keeps a long call within the model's window by forgetting its oldest turns."""

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.cutting import ContextCutter, count_instructions


class ContextTrimmer(ContextCutter):
    """Goes between the user aggregator and the LLM. `max_messages` counts system messages too."""

    def __init__(
        self, context: LLMContext, max_messages: int = 20, *, name: str | None = None
    ) -> None:
        super().__init__(context, max_messages, name=name)

    def _shorten(self) -> None:
        messages = self._context.messages
        del messages[self._old_part(keep=self._max_messages - count_instructions(messages))]
