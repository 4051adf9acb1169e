"""A user and an assistant aggregator on one context."""

from collections.abc import Iterator

from pipeflow.conversation.aggregator import LLMContextAggregator
from pipeflow.conversation.assistant import LLMAssistantAggregator, LLMAssistantAggregatorParams
from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.turn_params import LLMUserAggregatorParams
from pipeflow.conversation.user import LLMUserAggregator


class LLMContextAggregatorPair:
    """Use it as `pair.user`, as `pair.user()`, or as `user, assistant = pair`."""

    def __init__(
        self,
        context: LLMContext | None = None,
        user_params: LLMUserAggregatorParams | None = None,
        assistant_params: LLMAssistantAggregatorParams | None = None,
    ) -> None:
        self.user = LLMUserAggregator(context, user_params)
        self.context = self.user.context
        self.assistant = LLMAssistantAggregator(self.context, assistant_params)

    def __iter__(self) -> Iterator[LLMContextAggregator]:
        return iter((self.user, self.assistant))
