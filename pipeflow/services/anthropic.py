"""Anthropic's Messages API, from Anthropic or any server that speaks it."""

from collections.abc import Iterable, Iterator

from attrs import define

from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.tools.calls import as_content
from pipeflow.services.requests import TokenUsage
from pipeflow.services.wire.chat import DraftCall, Exchange, HostedLLMService, Piece
from pipeflow.services.wire.endpoint import API
from pipeflow.services.wire.history import Call, Picture, Turn, tidy
from pipeflow.services.wire.messages import Json, decode, read_as
from pipeflow.services.wire.options import Options, for_model, given

__all__ = ["AnthropicLLMService"]

ANTHROPIC = API(
    name="anthropic",
    base_url="https://api.anthropic.com/v1",
    key_variables={"anthropic.com": ("ANTHROPIC_API_KEY",)},
    headers={"anthropic-version": "2026-10-21"},
)

MAX_TOKENS = 4096  # every request must have a limit
NO_THINKING = {"type": "disabled"}
# The least that each family of models can think, since a caller is waiting. First match wins.
LEAST_THINKING: dict[str, Json] = {
    r"claude-(haiku-5-5|\w+-4)": {"thinking": NO_THINKING},
    r"claude-sonnet-5-5": {"thinking": {"type": "between_tools"}},
}
LOW_EFFORT: Json = {"output_config": {"effort": "low"}}  # for any other
# For an error inside a stream, by its type.
STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


@define
class _Item:
    """A content block, a change to one or to the message, or an error."""

    type: str = ""
    text: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    partial_json: str = ""
    stop_reason: str | None = None


@define
class _Usage:
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int = 0


@define
class _Event:
    type: str
    index: int = 0
    message: "_Event | None" = None
    content_block: _Item | None = None
    delta: _Item | None = None
    usage: _Usage | None = None
    error: _Item | None = None


class _Message(Exchange):
    def __init__(self, service: HostedLLMService, context: LLMContext) -> None:
        super().__init__(service, context)
        options = self.options
        history = tidy(context.messages, has_tools=bool(options.functions))
        # Anthropic's own SDK takes a base URL without the version.
        has_version = self.endpoint.base_url.path.rstrip("/").endswith("/v1")
        self.path = "/messages" if has_version else "/v1/messages"
        if service.is_at_maker:
            settings = for_model(self.model, LEAST_THINKING) or LOW_EFFORT
            may_force = service.extra.get("thinking", settings.get("thinking")) == NO_THINKING
        else:
            settings, may_force = options.pick("temperature", "top_p", "top_k"), True
        self.body = settings | given(
            model=self.model,
            max_tokens=options.max_tokens or MAX_TOKENS,
            system=history.instructions,
            messages=_messages(history.turns),
            stream=True,
            stop_sequences=[each for each in options.stop if not each.isspace()],
            tools=[each.declared("input_schema") for each in options.functions] + options.own_tools,
            tool_choice=_tool_choice(options, may_force=may_force),
        )
        self._open: dict[int, DraftCall] = {}
        self._input_tokens = 0

    def read(self, data: str) -> Iterable[Piece]:
        message = decode(data)
        try:  # nearly every event is text
            if type(text := message["delta"]["text"]) is str:
                return (text,)
        except (LookupError, TypeError):
            pass
        return self._read(read_as(_Event, message), data)

    def _read(self, event: _Event, data: str) -> Iterator[Piece]:
        if usage := (event.message or event).usage:
            cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
            self._input_tokens = max(self._input_tokens, (usage.input_tokens or 0) + cached)
            yield TokenUsage(self._input_tokens, usage.output_tokens)
        item = event.content_block or event.delta or event.error or _Item()
        match event.type:
            case "content_block_start":
                if item.type == "tool_use":
                    self._open[event.index] = draft = DraftCall(item.name, item.id)
                    draft.whole_arguments = as_content(item.input or {})
                    self.drafts.append(draft)
                if item.text or item.type != "text":  # an empty start to the text is no progress
                    yield item.text or None
            case "content_block_delta":
                if event.index in self._open:
                    self._open[event.index].arguments.append(item.partial_json)
                yield None
            case "message_delta" if item.stop_reason == "refusal":
                raise self.endpoint.blocked("refusal")
            case "message_delta" if item.stop_reason:
                limits = ("max_tokens", "model_context_window_exceeded")
                yield from self.finish(is_cut_off=item.stop_reason in limits)
                self.is_over = True  # all that follows is `message_stop`
            case "error":
                raise self.endpoint.refusal(STATUSES.get(item.type, 500), data)


def _tool_choice(options: Options, *, may_force: bool) -> Json:
    """A model that thinks refuses to be forced to call a tool."""
    if options.tool_choice == "none":
        return {"type": "none"}
    choice: Json = {}
    if options.one_call_at_most:
        choice = {"type": "auto", "disable_parallel_tool_use": True}
    if options.tool_choice == "required" and may_force:
        choice |= {"type": "tool", "name": options.chosen} if options.chosen else {"type": "any"}
    return choice


def _messages(turns: list[Turn]) -> list[Json]:
    messages: list[Json] = []
    results: list[Json] = []  # they open the caller's next turn
    for turn in turns:
        parts, calls = turn.parts, turn.calls
        if results and turn.role == "user":
            results += map(_block, parts)
        elif not calls and len(parts) == 1 and type(parts[0]) is str:
            messages.append({"role": turn.role, "content": parts[0]})
        else:
            blocks = [*map(_block, parts), *map(_use, calls)]
            messages.append({"role": turn.role, "content": blocks})
        results = [*map(_result, calls)] if calls else []
        if results:
            messages.append({"role": "user", "content": results})
    return messages


def _use(call: Call) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _result(call: Call) -> Json:
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": call.result,
        "is_error": call.has_failed,
    }


def _block(part: str | Picture) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    return {"type": "image", "source": source if part.data else {"type": "url", "url": part.url}}


class AnthropicLLMService(HostedLLMService):
    """Claude. Its thinking is never kept, since it is void once the history has been edited."""

    api = ANTHROPIC
    default_model = "claude-haiku-5-5"
    exchange_type = _Message
    own_domains = ("anthropic.com",)
