"""Every call gets one result, and no result is lost."""

import json

import pytest
import trio
from faults.scenes import START, STOP, Final, Scene, Typed, now, results, speech

from pipeflow import InterruptionFrame, tool
from pipeflow.services.base import ServiceError
from pipeflow.testing import ScriptedLLM, ScriptedTTS, ToolCall


def lasting(seconds, name, result="ok", **options):
    """A tool whose `ended` has the time at which each run of it stopped."""

    @tool(name=name, **options)
    async def run():
        try:
            await trio.sleep(seconds)
            return result
        finally:
            run.ended.append(now())

    run.ended = []
    return run


def called(messages):
    return [call["function"]["name"] for each in messages for call in each.get("tool_calls", ())]


@pytest.mark.parametrize("cut", [InterruptionFrame(), START])
async def test_f4_a_result_outlives_an_interruption_of_its_follow_up(turns, cut):
    book = lasting(1, "book", "ref 42")
    scene = Scene([ToolCall("book"), "Booked.", "Ref 42."], tools=[book], **turns)
    call = await scene.play((0, Typed("Book it")), (1.05, cut), (2, Final("Well?")), (2, STOP))
    assert (called(call.requests[-1]), results(call.requests[-1])) == (["book"], ["ref 42"])
    assert (book.ended, call.heard) == ([1], ["Ref 42."])


@pytest.mark.parametrize("cut", [InterruptionFrame(), START])
async def test_f4_a_cancelled_call_has_one_result_and_is_not_running(turns, cut):
    lookup = lasting(10, "lookup", cancel_on_interruption=True)
    replies = [["Let me check that.", ToolCall("lookup")], "Fine."]
    scene = Scene(replies, tools=[lookup], **turns)
    cues = (0.95, cut), (2, Final("Never mind")), (2, STOP)
    call = await scene.play((0, Typed("Look it up")), *cues, hang_up=4)
    assert (call.messages[1]["content"], called(call.messages)) == ("Let me", ["lookup"])
    assert [json.loads(each)["status"] for each in results(call.messages)] == ["cancelled"]
    assert lookup.ended == [2 if cut is START and not turns else 0.95]
    assert (call.heard, call.duration) == (["Let me", "Fine."], 4)  # the end waits for no tool


async def test_f4_an_unknown_tool_gets_one_error_and_the_model_runs_once_more(turns):
    call = await Scene([ToolCall("nothing"), "Sorry."], **turns).play(*speech(0, 1, "Do it"))
    assert [list(json.loads(each)) for each in results(call.messages)] == [["error"]]
    assert (len(call.requests), call.heard) == (2, ["Sorry."])


async def test_f5_calls_made_together_have_one_follow_up(turns):
    tools = [lasting(0, "a", "A"), lasting(2, "b", "B")]
    scene = Scene([[ToolCall("a"), ToolCall("b")], "Done."], tools=tools, **turns)
    call = await scene.play((0, Typed("Both")))
    assert (scene.asked_at, results(call.requests[1])) == ([0, 2], ["A", "B"])
    assert call.heard == ["Done."]


@pytest.mark.parametrize(("seconds", "ends_at", "result"), [(60, 6, "cancelled"), (3, 3, "ok")])
async def test_f10_a_tool_has_a_deadline_after_a_hang_up(
    turns, autojump_clock, seconds, ends_at, result
):
    work = lasting(seconds, "work")
    scene = Scene(ScriptedLLM([ToolCall("work")], tool_time_after_hang_up=5), tools=[work], **turns)
    tasks = trio.lowlevel.current_statistics().tasks_living
    call = await scene.play((0, Typed("Go")), hang_up=1)
    (stored,) = results(call.messages)
    assert result in stored
    assert (work.ended, call.duration, len(call.requests)) == ([ends_at], ends_at, 1)
    assert trio.lowlevel.current_statistics().tasks_living == tasks


@pytest.mark.parametrize("tts_delay", [0, 8])
async def test_f19_a_turn_during_a_tool_makes_no_request_that_a_provider_rejects(turns, tts_delay):
    def strict(messages):
        for message, following in zip(messages, [*messages[1:], {}], strict=True):
            for call in message.get("tool_calls", ()):
                if following.get("tool_call_id") != call["id"]:
                    return ServiceError("a call must be followed by its result")
        if len(messages) == 1:
            return ToolCall("work")
        return "Done." if results(messages) == ["ok"] else "Not yet."

    scene = Scene(strict, tools=[lasting(10, "work")], tts=ScriptedTTS(delay=tts_delay), **turns)
    call = await scene.play((0, Typed("Go")), *speech(2, 3, "Any news?"))
    assert (call.errors, call.heard, results(call.messages)) == ([], ["Not yet.", "Done."], ["ok"])
