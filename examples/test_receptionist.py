"""Tests the agent in receptionist.py, unchanged and with no keys. Run: pytest examples"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import receptionist
import trio
from receptionist import ASK_FOR_PIN, FRONT_DESK, GREETING, agent

from pipeflow.memory import SQLiteStore
from pipeflow.testing import (
    Call,
    Caller,
    Phone,
    ScriptedLLM,
    ScriptedSTT,
    ScriptedTTS,
    ToolCall,
    simulate_call,
)
from pipeflow.testing.caller import Script

pytestmark = pytest.mark.trio

BOOK = ToolCall("book", {"time": "Friday 11:00"})


@pytest.fixture(autouse=True)
def fresh_practice(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("CARTESIA_VOICE", "any")
    store = SQLiteStore(tmp_path / "memory.sqlite3")
    monkeypatch.setattr(receptionist, "store", store)
    for name in ("patients", "diary"):
        monkeypatch.setattr(receptionist, name, copy.deepcopy(getattr(receptionist, name)))
    yield
    trio.run(store.aclose)


def check(number: str) -> ToolCall:
    return ToolCall("check_identity", {"patient_number": number})


def keying(pins: list[str], *then: str) -> Script:
    """Gives a patient number, keys in a PIN each time it is asked for, and says `then`."""

    async def script(caller: Caller) -> None:
        await caller.listen()
        await caller.say("It is on my card.")
        for pin in pins:
            await caller.wait(3)
            await caller.press(pin)
        await caller.listen()
        for line in then:
            await caller.say(line)
            await caller.listen()

    return script


async def ring(script: Any, responses: list[Any], **phone: Any) -> Call:
    llm = ScriptedLLM(responses)
    return await simulate_call(
        agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS(), phone=Phone(**phone)
    )


async def test_a_patient_keys_in_their_pin_books_and_hears_the_goodbye() -> None:
    responses = [check("1001"), "Hello, Robin.", BOOK, "Done.", ToolCall("hang_up"), "Bye."]
    call = await ring(keying(["4321"], "Friday, please.", "That's all."), responses)
    assert call.heard == [GREETING, ASK_FOR_PIN, "Hello, Robin.", "Done.", "Bye."]
    assert (receptionist.diary["Friday 11:00"], call.end_reason) == ("1001", "ended")
    assert "4321" not in repr(call.requests)


async def test_a_model_that_is_talked_into_booking_early_cannot() -> None:
    call = await ring(keying(["0000"]), [check("1001"), BOOK, "I can't."])
    assert ["error" in each.result for each in call.tool_calls] == [True, True]
    assert receptionist.diary["Friday 11:00"] is None


async def test_guessing_runs_out_in_a_call_and_across_calls() -> None:
    for pins in (["0000"] * 3 + ["4321"], ["0000"] * 3, ["4321"]):
        call = await ring(keying(pins), [*[check("1001")] * len(pins), "Sorry."])
        assert "too many tries" in call.tool_calls[-1].result["error"] or "4321" not in pins
        assert "verified" not in [each.result for each in call.tool_calls]


async def test_a_patient_is_remembered_by_identity_and_not_by_phone() -> None:
    script = keying(["4321"], "I am nervous of needles.")
    await ring(script, [check("1001"), "Hello.", "We'll be gentle."])

    again = await ring(keying(["4321"]), [check("1001"), "Hello."], caller=None)
    before, after = (each[0]["content"] for each in again.requests)
    assert "needles" not in before
    assert "needles" in after

    same_phone = await ring(keying(["8765"]), [check("1002"), "Hello."])
    assert "needles" not in same_phone.requests[1][0]["content"]


async def test_a_busy_front_desk_comes_back_to_the_agent() -> None:
    desk = ToolCall("front_desk")
    lines, responses = ["A person, please.", "Try again."], [desk, "They're busy.", desk]
    call = await ring(lines, responses, transfers=["busy", "connected"])
    assert call.heard[1:3] == ["I'll try the front desk.", "They're busy."]
    assert (call.transfers, call.end_reason) == ([FRONT_DESK] * 2, "transferred")
