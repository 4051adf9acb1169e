"""Each hosted LLM's adapter, against `llm_server.py` in another process."""

import json
import time
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import anyio

from benchmarks.workloads.harness import (
    REPLY,
    Flag,
    Relay,
    Send,
    Workload,
    is_pipecat,
    lib,
    load,
    running,
)
from benchmarks.workloads.processes import address

load(
    pipeflow=("services.openai", "services.anthropic", "services.gemini"),
    pipecat=(
        *("services.openai.llm", "services.anthropic.llm", "services.google.llm"),
        "processors.aggregators.llm_context",
    ),
)


def hosted_llm(provider: str) -> Any:
    url = f"http://{address('benchmarks.workloads.llm_server')}"
    if not is_pipecat or provider == "OpenAI":
        return getattr(lib, f"{provider}LLMService")(api_key="key", base_url=f"{url}/v1")
    if provider == "Gemini":
        return lib.GoogleLLMService(api_key="key", http_options=lib.HttpOptions(base_url=url))
    client = lib.AsyncAnthropic(api_key="key", base_url=url)
    return lib.AnthropicLLMService(api_key="key", client=client)


async def find_booking(params: Any, number: str) -> None:
    """Look up a booking.

    Args:
        number: The booking's number.
    """


def booking(count: int) -> list[dict[str, Any]]:
    """Ten messages, with one tool call among them."""
    number, id = f"B-{count}", f"call_{count:024}"
    function = {"name": "find_booking", "arguments": json.dumps({"number": number})}
    found = {"doctor": "Vale", "day": "Monday", "hour": 9, "price": 42.5}
    small_talk = [
        {"role": role, "content": text}
        for question in ("Is there anything earlier?", "And how much is it?", "Sorry, which day?")
        for role, text in [("user", question), ("assistant", REPLY)]
    ]
    return [
        {"role": "user", "content": f"Could you look up my booking? Its number is {number}."},
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": json.dumps(found)},
        {"role": "assistant", "content": REPLY},
        *small_talk,
    ]


def context(words: int, gap: int = 0, bookings: int = 0) -> Any:
    wish = f"Say {words} words, {gap} ms apart, about {bookings} bookings."
    history = [message for count in range(bookings) for message in booking(count)]
    return lib.LLMContext([*history, {"role": "user", "content": wish}], [find_booking])


class Tally(Relay):
    tokens = 0

    async def process_frame(self, frame: Any, direction: Any) -> None:
        self.tokens += isinstance(frame, lib.LLMTextFrame)
        await super().process_frame(frame, direction)


async def request_cost(
    provider: str, words: int, *, requests: int = 1, calls: int = 1, **wish: int
) -> float:
    async def ask(send: Send, context: Any, times: int) -> None:
        for _ in range(times):
            await send([lib.LLMContextFrame(context), Flag()])

    async def ask_all(contexts: list[Any], times: int) -> None:
        async with anyio.create_task_group() as group:
            for send, each in zip(senders, contexts, strict=True):
                group.start_soon(ask, send, each, times)

    tallies = [Tally() for _ in range(calls)]
    async with AsyncExitStack() as stack:
        senders = [
            await stack.enter_async_context(running([hosted_llm(provider), each]))
            for each in tallies
        ]
        await ask_all([context(1) for _ in senders], 1)  # connects
        contexts, began = [context(words, **wish) for _ in senders], time.process_time()
        await ask_all(contexts, requests)
        seconds = time.process_time() - began
    assert {each.tokens for each in tallies} == {1 + requests * words}
    return seconds / (requests * calls)


async def long_context(provider: str, messages: int) -> float:
    return await request_cost(provider, 20, bookings=messages // 10, requests=2000 // messages)


async def paced(provider: str, calls: int) -> float:
    return await request_cost(provider, 40, gap=10, calls=calls) / 40


async def burst(provider: str, words: int) -> float:
    return await request_cost(provider, words, requests=max(800 // words, 1)) / words


WORKLOADS = [
    Workload(f"{provider}, {name}", unit, sizes, partial(function, provider))
    for name, unit, sizes, function in [
        ("a long context", "request, {} messages", (200, 2000), long_context),
        ("40 tokens, paced", "token, {} calls at once", (1, 10), paced),
        ("tokens in a burst", "token, of {}", (200, 2000), burst),
    ]
    for provider in ("OpenAI", "Anthropic", "Gemini")
]
