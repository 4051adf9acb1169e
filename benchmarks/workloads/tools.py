"""Rounds of tool calls with a scripted LLM, and offering functions as tools."""

import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from benchmarks.workloads.harness import Event, Flag, Workload, is_pipecat, lib, load, running

load(
    pipeflow=("services.llm",),
    pipecat=(
        *(
            "services.llm_service",
            "processors.aggregators.llm_context",
            "turns.user_turn_strategies",
        ),
        "processors.aggregators.llm_response_universal",
    ),
)

ARGUMENTS = {"doctor": "Vale", "hour": 9, "days": ["Monday", "Friday"], "kind": "video"}
ANSWER = "It is booked."
Kind = Literal["visit", "video"]
DOCSTRING = """Book an appointment at clinic {}.

Args:
    doctor: The doctor's surname.
    hour: The hour at which it starts.
    days: The days that would suit.
    kind: Whether the patient comes in.
"""


def new_tool(number: int) -> Any:
    """A new closure, as a call's own tools are."""

    async def ours(doctor: str, hour: int, days: list[str], kind: Kind = "visit") -> Any:
        return {"booked": days[0], "doctor": doctor, "hour": hour, "kind": kind}

    async def theirs(
        params: Any, doctor: str, hour: int, days: list[str], kind: Kind = "visit"
    ) -> None:
        await params.result_callback(await ours(doctor, hour, days, kind))

    tool = theirs if is_pipecat else ours
    tool.__name__, tool.__doc__ = f"book_{number}", DOCSTRING.format(number)
    return tool


class Booker(lib.LLMService):
    """Answers the caller with tool calls, and their results with words."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls

    def _ids(self, context: Any) -> list[str]:
        messages = context.get_messages()
        count = self._calls if messages[-1]["role"] == "user" else 0
        return [f"call_{len(messages)}_{number}" for number in range(count)]

    async def generate(self, context: Any) -> AsyncIterator[Any]:
        calls = [lib.ToolCall("book_0", dict(ARGUMENTS), id) for id in self._ids(context)]
        for piece in calls or [ANSWER]:
            yield piece

    if is_pipecat:

        async def process_frame(self, frame: Any, direction: Any) -> None:
            await super().process_frame(frame, direction)
            if not isinstance(frame, lib.LLMContextFrame):
                return await self.push_frame(frame, direction)
            await self.push_frame(lib.LLMFullResponseStartFrame())
            calls = [
                lib.FunctionCallFromLLM("book_0", id, dict(ARGUMENTS), frame.context)
                for id in self._ids(frame.context)
            ]
            if calls:
                await self.run_function_calls(calls)
            else:
                await self.push_frame(lib.LLMTextFrame(ANSWER))
            await self.push_frame(lib.LLMFullResponseEndFrame())


def aggregators(context: Any) -> tuple[Any, Any]:
    """Neither waits for more speech, or has an end-of-turn model."""
    if is_pipecat:
        params = lib.LLMUserAggregatorParams(user_turn_strategies=lib.ExternalUserTurnStrategies())
    else:
        params = lib.LLMUserAggregatorParams(end_of_turn_silence=0)
    pair = lib.LLMContextAggregatorPair(context, user_params=params)
    return pair.user(), pair.assistant()


def on_stored(assistant: Any, handler: Any) -> None:
    """Call `handler` each time that a reply with words has gone into the context."""
    if is_pipecat:
        assistant.add_event_handler(
            "on_assistant_turn_stopped", lambda _, message: message.content and handler()
        )
    else:
        assistant.add_event_handler("on_assistant_message", lambda _text, _was_cut: handler())


async def turn_cost(*, calls: int = 1, tools: int = 1, turns: int = 20) -> float:
    context = lib.LLMContext([], [new_tool(number) for number in range(tools)])
    user, assistant = aggregators(context)
    on_stored(assistant, lambda: answered.set())
    async with running([user, Booker(calls), assistant]) as send:
        began = time.process_time()
        for _ in range(turns):
            answered = Event()
            context.add_message({"role": "user", "content": "Book me in, please."})
            await send([lib.LLMRunFrame(), Flag()])
            await answered.wait()
        seconds = time.process_time() - began
    contents = [str(each.get("content")) for each in context.get_messages()]
    assert sum('"booked": "Monday"' in each for each in contents) == turns * calls
    assert contents.count(ANSWER) == turns
    return seconds / turns


async def offering(tools: int) -> float:
    count, began = 500 // tools, time.process_time()
    for _ in range(count):
        context = lib.LLMContext([], [new_tool(number) for number in range(tools)])
        assert len(context.tools.standard_tools if is_pipecat else context.tools) == tools
    return (time.process_time() - began) / (count * tools)


async def registering(tools: int) -> float:
    llm, count, began = Booker(0), 500 // tools, time.process_time()
    for _ in range(count):
        for number in range(tools):
            llm.register_function(f"book_{number}", new_tool(number))
    return (time.process_time() - began) / (count * tools)


WORKLOADS = [
    Workload("A turn with a tool round", "turn, {} calls", (1, 10), lambda n: turn_cost(calls=n)),
    Workload(
        "The same, with more on offer", "turn, {} tools", (5, 50), lambda n: turn_cost(tools=n)
    ),
    Workload("Functions into a context", "function, of {}", (5, 50), offering),
    Workload("`register_function`", "function, of {}", (5, 50), registering),
]
