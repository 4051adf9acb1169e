"""P9: every tool call has exactly one result message."""

import asyncio
import json
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum

import attrs
import pytest
import trio
from stages import Probe, make_agent, named, said

from pipeflow import (
    EndFrame,
    ErrorFrame,
    InputTextRawFrame,
    InterruptionFrame,
    LLMContext,
    LLMContextAggregatorPair,
    LLMRunFrame,
    LLMSetToolsFrame,
    ToolError,
    TTSSpeakFrame,
    tool,
)
from pipeflow.testing import ScriptedLLM, ToolCall, ToolUse, run_frames, simulate_call


def takes(seconds, result="ok"):
    async def tool():
        await trio.sleep(seconds)
        return result

    return tool


def results(messages):
    calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    answers = [message for message in messages if message["role"] == "tool"]
    assert calls == [answer["tool_call_id"] for answer in answers]
    return [answer["content"] for answer in answers]


@pytest.mark.parametrize("assistant_first", [False, True])
async def test_calls_run_together_and_one_follow_up_knows_all_that_was_heard(assistant_first):
    llm = ScriptedLLM([["Let me see.", ToolCall("a"), ToolCall("b")], "Done."])
    llm.register_function("a", takes(3, "A"))
    llm.register_function("b", takes(0, {"b": 1}))
    call = await simulate_call(
        make_agent(llm, tools=named("a", "b"), assistant_first=assistant_first), ["Go"]
    )
    round_ = [("user", "Go"), ("assistant", "Let me see."), ("tool", "A"), ("tool", '{"b": 1}')]
    assert [said(request) for request in call.requests] == [round_[:1], round_]
    assert call.heard == ["Let me see.", "Done."]


async def test_a_tool_outlives_an_interruption_and_its_result_is_told_afterwards():
    async def script(caller):
        await caller.say("Book it")
        await caller.wait(2)
        await caller.say("Hello?")
        await caller.listen()

    llm = ScriptedLLM([ToolCall("book"), "One moment.", "Booked."])
    llm.register_function("book", takes(10, "ref 42"))
    call = await simulate_call(make_agent(llm, tools=named("book")), script)
    assert json.loads(*results(call.requests[1]))["status"] == "running"
    assert results(call.requests[2]) == results(call.messages) == ["ref 42"]
    assert (call.heard, len(call.tool_calls)) == (["One moment.", "Booked."], 1)


@pytest.mark.parametrize("tool_takes", [1.1, 2, 9])
async def test_a_cough_during_a_tool_leads_to_one_follow_up(tool_takes):
    async def script(caller):
        await caller.type("Book it")
        await caller.wait(1)
        await caller.cough()
        await caller.listen()

    llm = ScriptedLLM([ToolCall("book"), "Booked."])
    llm.register_function("book", takes(tool_takes))
    call = await simulate_call(make_agent(llm, tools=named("book")), script)
    assert (call.heard, results(call.requests[1])) == (["Booked."], ["ok"])


async def test_cancelling_leaves_a_result_for_a_running_tool():
    async def script(caller):
        await caller.type("Book it")
        await caller.wait(1)
        await caller.pipeline.cancel()

    llm = ScriptedLLM([ToolCall("book")])
    llm.register_function("book", takes(9))
    assert (
        "cancelled"
        in results((await simulate_call(make_agent(llm, tools=named("book")), script)).messages)[0]
    )


async def test_ending_finishes_tool_rounds_however_long_they_may_take():
    user, assistant = pair = LLMContextAggregatorPair(LLMContext(tools=named("slow")))
    llm = ScriptedLLM([ToolCall("slow"), ToolCall("slow"), "Done."])
    llm.register_function("slow", takes(20))
    await run_frames([user, llm, assistant], [InputTextRawFrame("Go"), EndFrame()], drain_timeout=5)
    assert results(pair.context.messages) == ["ok", "ok"]
    assert said(pair.context.messages)[-1] == ("assistant", "Done.")


async def leaks():
    raise RuntimeError("password=hunter2")


@pytest.mark.parametrize(
    ("tool_call", "told"),
    [
        (ToolCall("missing"), "no tool named 'missing'"),
        (ToolCall("slow", {"nope": 1}), "Bad arguments"),
        (ToolCall("slow"), "whether it took effect is unknown"),
        (ToolCall("leaks"), "The tool failed."),
    ],
)
async def test_a_call_that_goes_wrong_gets_an_error_result_and_a_follow_up(tool_call, told):
    llm = ScriptedLLM([tool_call, "Sorry."])
    llm.register_function("slow", takes(9), timeout=2)
    llm.register_function("leaks", leaks)
    call = await simulate_call(make_agent(llm, tools=named("slow", "leaks")), ["Go"])
    assert told in results(call.requests[1])[0]
    assert "hunter2" not in json.dumps(call.messages)
    assert call.heard == ["Sorry."]


async def test_a_blocking_tool_runs_in_a_thread_and_takes_no_virtual_time():
    def blocks(day):
        threading.Event().wait(0.05)
        return [day, threading.current_thread() is loop_thread[0]]

    llm, loop_thread = ScriptedLLM([ToolCall("blocks", {"day": "Friday"}), "Done."]), []
    llm.add_event_handler("on_request", lambda _: loop_thread.append(threading.current_thread()))
    llm.register_function("blocks", blocks)
    call = await simulate_call(make_agent(llm, tools=named("blocks")), ["Go"])
    assert call.tool_calls == [ToolUse("blocks", {"day": "Friday"}, ["Friday", False])]


async def test_rounds_in_one_turn_are_capped():
    user, assistant = pair = LLMContextAggregatorPair(LLMContext(tools=named("again")))
    llm = ScriptedLLM(lambda _: ToolCall("again"), max_tool_rounds=3)
    llm.register_function("again", takes(0))
    run = await run_frames([user, llm, assistant], [InputTextRawFrame("Go")])
    assert len(results(pair.context.messages)) == 3
    assert [frame.error for frame in run.upstream] == ["gave up after 3 tool rounds in one turn"]


@pytest.mark.parametrize("meanwhile", ["filler", "another turn"])
async def test_a_result_is_told_after_a_cough_though_the_bot_has_spoken_since_the_call(meanwhile):
    async def book():
        if meanwhile == "filler":
            await llm.push_frame(TTSSpeakFrame("One moment."))
        await trio.sleep(9)

    async def script(caller):
        await caller.type("Book it")
        await caller.wait(1)
        if meanwhile == "another turn":
            await caller.type("Hello?")
        await caller.wait(3)
        await caller.cough()
        await caller.listen()

    waiting = ["One moment."] if meanwhile == "another turn" else []
    llm = ScriptedLLM([ToolCall("book"), *waiting, "Booked."])
    llm.register_function("book", book)
    assert (await simulate_call(make_agent(llm, tools=named("book")), script)).heard == [
        "One moment.",
        "Booked.",
    ]


@pytest.mark.parametrize("has_tools", [False, True])
async def test_a_cough_that_cuts_a_lead_in_does_not_lose_the_action(has_tools):
    async def script(caller):
        await caller.type("Book it")
        await caller.wait(2.5)
        await caller.cough()
        await caller.wait(20)

    lead_in = ["Sure. I will book that", ToolCall("book")]
    llm = ScriptedLLM([lead_in, ToolCall("book"), "Booked."], token_delay=1)
    llm.register_function("book", takes(0))
    call = await simulate_call(
        make_agent(llm, tools=named("book") if has_tools else [], pause_on_sound=False), script
    )
    assert call.heard == (["Sure.", "Booked."] if has_tools else ["Sure."])


async def test_speech_heard_before_a_call_is_stored_before_it():
    async def script(caller):
        await caller.pipeline.queue_frames([TTSSpeakFrame("Welcome to us."), LLMRunFrame()])
        await caller.listen()

    llm = ScriptedLLM([ToolCall("now"), "Hello."])
    llm.register_function("now", time.time)
    call = await simulate_call(make_agent(llm, tools=named("now")), script)
    assert [role for role, _ in said(call.messages)] == [
        "assistant",
        "assistant",
        "tool",
        "assistant",
    ]
    assert call.messages[0]["content"] == "Welcome to us."


async def test_unrelated_work_in_a_later_stage_does_not_delay_the_follow_up():
    async def upload(stage, _):
        stage.start_task(trio.sleep, 25)

    llm, asked_at = ScriptedLLM([ToolCall("book"), "Done."]), []
    llm.register_function("book", takes(1))
    llm.add_event_handler("on_request", lambda _: asked_at.append(trio.current_time()))
    await simulate_call(
        make_agent(llm, tools=named("book"), extra=[Probe({InterruptionFrame: upload})]), ["Go"]
    )
    assert asked_at == pytest.approx([0.9, 1.9])


class Size(Enum):
    BIG = "big"


@dataclass
class Table:
    size: Size
    free: set[time_of_day]


@attrs.define
class Booking:
    day: date
    tables: dict[Size, tuple[Table, ...]]
    price: Decimal
    card: str = attrs.field(repr=False)


async def test_a_function_gets_its_types_and_its_result_becomes_json():
    def book(day: date, size: Size):
        return Booking(day, {size: (Table(size, {time_of_day(19)}),)}, Decimal("9.90"), "4111")

    llm = ScriptedLLM([ToolCall("book", {"day": "2027-01-08", "size": "big"}), "Booked."])
    call = await simulate_call(make_agent(llm, tools=[book]), ["Go"])
    assert call.tool_calls[0].result.day == date(2027, 1, 8)
    assert json.loads(*results(call.messages)) == {
        "day": "2027-01-08",
        "tables": {"big": [{"size": "big", "free": ["19:00:00"]}]},
        "price": "9.90",
    }


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize(
    ("tool_call", "told"),
    [
        (ToolCall("cancel", {"everything": "false"}), "everything must be true or false"),
        (ToolCall.from_json("cancel", '{"everything": fal'), "not a JSON object"),
    ],
)
async def test_a_call_with_bad_arguments_never_runs(tool_call, told, is_registered):
    async def cancel(everything: bool = True):
        ran.append(everything)

    ran, llm = [], ScriptedLLM([tool_call, "Sorry."])
    if is_registered:
        llm.register_function("cancel", cancel)
    agent = make_agent(llm, tools=named("cancel") if is_registered else [cancel])
    call = await simulate_call(agent, ["Go"])
    assert told in results(call.messages)[0]
    assert (ran, call.errors, call.heard) == ([], [], ["Sorry."])


@pytest.mark.parametrize(("before", "after"), [(False, False), (True, False), (False, True)])
async def test_a_tool_runs_only_if_offered_at_the_request_and_at_the_call(before, after):
    def respond(messages):
        pair.context.set_tools(named("refund") if after else [])
        return "Sorry." if messages else ToolCall("refund")

    pair = LLMContextAggregatorPair(LLMContext(tools=named("refund") if before else []))
    llm = ScriptedLLM(respond)
    llm.register_function("refund", takes(0))
    await run_frames([pair.user, llm, pair.assistant], [LLMRunFrame()])
    assert results(pair.context.messages) == ['{"error": "There is no tool named \'refund\'."}']


@pytest.mark.parametrize("is_registered", [False, True])
async def test_a_loaded_context_needs_its_functions_registered(is_registered):
    book = tool(name="book")(takes(0))
    pair = LLMContextAggregatorPair(LLMContext.from_json(LLMContext(tools=[book]).to_json()))
    llm = ScriptedLLM([ToolCall("book"), "Well."])
    if is_registered:
        llm.register_function("book", book)
    run = await run_frames([pair.user, llm, pair.assistant], [LLMRunFrame()])
    assert ("ok" if is_registered else "not available") in results(pair.context.messages)[0]
    errors = [frame.error for frame in run.upstream.of(ErrorFrame)]
    assert ["register_function('book'" in each for each in errors] == [True][is_registered:]


async def test_a_tool_keeps_its_function_when_moved_to_another_list():
    first, second = tool(name="first")(takes(0, "1")), tool(name="second")(takes(0, "2"))
    pair = LLMContextAggregatorPair(LLMContext(tools=[first]))
    llm = ScriptedLLM([[ToolCall("first"), ToolCall("second")], "Done."])
    frames = [LLMSetToolsFrame([*pair.context.tools, second]), LLMRunFrame()]
    await run_frames([pair.user, llm, pair.assistant], frames)
    assert results(pair.context.messages) == ["1", "2"]


async def refuses():
    raise ToolError("Fully booked.")


async def refuses_in_a_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(refuses)


def refuses_in_a_thread():
    raise ToolError("Fully booked.")


@pytest.mark.parametrize("function", [refuses, refuses_in_a_nursery, refuses_in_a_thread])
async def test_a_tool_error_is_for_the_model(function):
    llm = ScriptedLLM([ToolCall(function.__name__), "Sorry."])
    call = await simulate_call(make_agent(llm, tools=[function]), ["Go"])
    assert (results(call.messages), call.errors) == (['{"error": "Fully booked."}'], [])


async def test_a_timeout_inside_a_tool_is_an_unknown_outcome_too(caplog):
    async def book():
        raise TimeoutError("db=secret")

    llm = ScriptedLLM([ToolCall("book"), "Hm."])
    call = await simulate_call(make_agent(llm, tools=[book]), ["Go"])
    assert "unknown" in results(call.messages)[0]
    assert "secret" in caplog.text and "secret" not in json.dumps(call.messages)


@pytest.mark.parametrize(("options", "told"), [({}, "timed out"), ({"timeout": 4}, "ok")])
async def test_registering_keeps_a_functions_options_unless_it_gives_its_own(options, told):
    llm = ScriptedLLM([ToolCall("book"), "Well."])
    llm.register_function("book", tool(timeout=2)(takes(3)), **options)
    call = await simulate_call(make_agent(llm, tools=named("book")), ["Go"])
    assert told in results(call.messages)[0]


async def test_rows_and_views_give_their_contents_and_an_iterator_is_a_failure():
    def rows():
        with closing(sqlite3.connect(":memory:")) as database:
            database.row_factory = sqlite3.Row
            return {"all": database.execute("select 4 as seats").fetchall()}.values()

    def lazy():
        return map(str, [4])

    llm = ScriptedLLM([[ToolCall("rows"), ToolCall("lazy")], "Done."])
    call = await simulate_call(make_agent(llm, tools=[rows, lazy]), ["Go"])
    found, failed = results(call.messages)
    assert (found, "failed" in failed) == ('[[{"seats": 4}]]', True)
    assert "make a list" in str(call.errors[0].exception)


async def test_a_cancellation_from_asyncio_fails_only_its_tool():
    async def look_up():
        raise asyncio.CancelledError

    llm = ScriptedLLM([ToolCall("look_up"), "Sorry."])
    call = await simulate_call(make_agent(llm, tools=[look_up]), ["Hi"])
    assert (call.heard, len(call.errors)) == (["Sorry."], 1)
