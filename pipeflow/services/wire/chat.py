"""The base class of LLMs that stream a response as server-sent events."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar

import httpx
import trio
from attrs import define, evolve, field
from httpx_sse import EventSource, ServerSentEvent

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.tools.calls import ToolCall
from pipeflow.services.llm import LLMService
from pipeflow.services.requests import Results, ServiceError, TokenUsage
from pipeflow.services.wire.endpoint import Params
from pipeflow.services.wire.http import HTTPService, reading
from pipeflow.services.wire.messages import Json, merged
from pipeflow.services.wire.options import Options, maker_of
from pipeflow.services.wire.pace import Pace

Piece = str | ToolCall | TokenUsage | None

# Seconds that the count of tokens may take, once a response has said why it stopped.
LAST_EVENTS = 1.0


@define
class DraftCall:
    """A tool call that is still arriving. `arguments` holds the pieces of its JSON."""

    name: str = ""
    id: str = ""
    arguments: list[str] = field(factory=list)
    extra: Json = field(factory=dict)
    # What it came with, which counts if no pieces follow.
    whole_arguments: str = ""


class Exchange:
    """One request and its response, in a provider's dialect. No I/O: events in, pieces out."""

    path: str
    body: Json
    params: Params | None = None
    # The provider has said why the response stopped, so a stream that ends now was not cut.
    is_complete = False
    # It has also sent its end marker, if it has one.
    is_over = False

    def __init__(self, service: "HostedLLMService", context: LLMContext) -> None:
        self.endpoint = service.endpoint
        self.model = service.model_for(context)
        self.options = Options(context, service.api.name)
        self.drafts: list[DraftCall] = []

    def read(self, data: str) -> Iterable[Piece]:
        """What one event's data amounts to. None shows progress that has nothing to deliver."""
        raise NotImplementedError

    def finish(self, *, is_cut_off: bool = False) -> Iterator[ToolCall]:
        """The response has stopped, so its calls may run, unless the token limit stopped it."""
        drafts, self.drafts = self.drafts, []
        if drafts and is_cut_off:
            raise self.endpoint.cut_off_in_call()
        self.is_complete = True
        ids: set[str] = set()
        for draft in drafts:
            name, id = self.options.real_name(draft.name), "" if draft.id in ids else draft.id
            ids.add(id)
            arguments = "".join(draft.arguments) or draft.whole_arguments
            yield evolve(ToolCall.from_json(name, arguments, id), extra=draft.extra)


class HostedLLMService(HTTPService, LLMService):
    """A provider writes an `Exchange`."""

    default_model: ClassVar[str]
    exchange_type: ClassVar[type[Exchange]]
    # Where the provider itself serves its models. Any other host only speaks its protocol.
    own_domains: ClassVar[tuple[str, ...]]

    def __init__(self, model: str | None = None, **options: Any) -> None:
        super().__init__(model or self.default_model, **options)

    @property
    def is_at_maker(self) -> bool:
        return self.endpoint.is_in(*self.own_domains)

    def model_for(self, context: LLMContext) -> str:
        """The context's model may have been meant for a service that it has since left."""
        wanted = str(context.settings.get("model") or self.model)
        served = self.api.name if self.is_at_maker else maker_of(self.model)
        return wanted if maker_of(wanted) in (None, served) else self.model

    def exchange(self, context: LLMContext) -> Exchange:
        return self.exchange_type(self, context)

    async def generate(self, context: LLMContext) -> Results[str | ToolCall]:
        exchange = self.exchange(context)
        self._model_asked = exchange.model
        body = merged(exchange.body, self.extra)
        pace, now = Pace(), trio.lowlevel.current_clock().current_time
        async with (
            self.post(exchange.path, body, exchange.params) as response,
            reading(EventSource(response).aiter_sse()) as events,
        ):
            asked_at = now()
            async for event in events:
                came_at = now()
                for piece in exchange.read(event.data) if event.data else ():
                    yield piece
                    if type(piece) is str and (
                        pause := pace.pause_after(piece, came_at, came_at - asked_at)
                    ):
                        await trio.sleep(pause)
                if exchange.is_complete:
                    break
                asked_at = now()  # the time that later stages took is no wait for the provider
            else:
                raise self.endpoint.error("broke off its response", transient=True)
            for piece in await self._last_pieces(exchange, events):
                yield piece

    async def _last_pieces(
        self, exchange: Exchange, events: AsyncIterator[ServerSentEvent]
    ) -> list[Piece]:
        """The response is whole, so trouble now costs no more than its count of tokens."""
        pieces: list[Piece] = []
        patience = min(LAST_EVENTS, self.stall_timeout / 2)
        with trio.move_on_after(patience), suppress(ServiceError, httpx.RequestError):
            while not exchange.is_over and (event := await anext(events, None)):
                pieces += exchange.read(event.data) if event.data else ()
        return pieces
