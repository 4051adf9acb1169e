"""The base class of LLMs that stream a response as server-sent events."""

from collections.abc import Iterable

from httpx_sse import EventSource

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.tools.calls import ToolCall
from pipeflow.services.llm import LLMService
from pipeflow.services.requests import Results, TokenUsage
from pipeflow.services.wire.endpoint import Params
from pipeflow.services.wire.http import HTTPService, reading
from pipeflow.services.wire.messages import Json, merged

Piece = str | ToolCall | TokenUsage | None


class Exchange:
    """One request and its response, in a provider's dialect. No I/O: events in, pieces out."""

    path: str
    body: Json
    params: Params | None = None
    # The provider has said why the response stopped, so a stream that ends now was not cut.
    is_complete = False
    # It has also sent its end marker, if it has one.
    is_over = False

    def read(self, data: str) -> Iterable[Piece]:
        """What one event's data amounts to. None shows progress that has nothing to deliver."""
        raise NotImplementedError


class HostedLLMService(HTTPService, LLMService):
    """A provider writes `exchange`."""

    def exchange(self, context: LLMContext) -> Exchange:
        raise NotImplementedError(f"{self.name} must define exchange()")

    async def generate(self, context: LLMContext) -> Results[str | ToolCall]:
        exchange = self.exchange(context)
        body = merged(exchange.body, self.extra)
        async with (
            self.post(exchange.path, body, exchange.params) as response,
            reading(EventSource(response).aiter_sse()) as events,
        ):
            async for event in events:
                for piece in exchange.read(event.data) if event.data else ():
                    yield piece
                if exchange.is_over:
                    break
        if not exchange.is_complete:
            raise self.endpoint.error("broke off its response", transient=True)
