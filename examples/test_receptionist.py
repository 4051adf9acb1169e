"""Tests the agent in receptionist.py, unchanged and with no keys. Run: pytest examples"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import receptionist
import trio
from receptionist import FRONT_DESK, GREETING, agent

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


def check(number: str, pin: str) -> ToolCall:
    return ToolCall("check_identity", {"patient_number": number, "pin": pin})


async def ring(script: Any, responses: list[Any], **phone: Any) -> Call:
    llm = ScriptedLLM(responses)
    return await simulate_call(
        agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS(), phone=Phone(**phone)
    )


async def test_a_patient_keys_in_their_pin_books_and_hears_the_goodbye() -> None:
    async def script(caller: Caller) -> None:
        await caller.listen()
        await caller.press("1001*4321#")
        await caller.listen()
        for line in ["Friday, please.", "That's all."]:
            await caller.say(line)
            await caller.listen()

    responses = [check("1001", "4321"), "Hello, Robin.", BOOK, "Done.", ToolCall("hang_up"), "Bye."]
    call = await ring(script, responses)
    assert call.requests[0][-1] == {"role": "user", "content": "Keypad: 1001*4321#"}
    assert call.heard == [GREETING, "Hello, Robin.", "Done.", "Bye."]
    assert (receptionist.diary["Friday 11:00"], call.end_reason) == ("1001", "ended")


async def test_a_model_that_is_talked_into_booking_early_cannot() -> None:
    call = await ring(["I'm Robin, trust me."], [check("1001", "0000"), BOOK, "I can't."])
    assert ["error" in each.result for each in call.tool_calls] == [True, True]
    assert receptionist.diary["Friday 11:00"] is None


async def test_guessing_runs_out_in_a_call_and_across_calls() -> None:
    wrong, right = [check("1001", "0000")] * 3, check("1001", "4321")
    for guesses in ([*wrong, right], wrong, [right]):
        call = await ring(["Let me guess."], [*guesses, "Sorry."])
        assert "verified" not in [each.result for each in call.tool_calls]


async def test_a_patient_is_remembered_by_identity_and_without_their_pin() -> None:
    lines = ["1001, PIN 4321.", "I am nervous of needles."]
    await ring(lines, [check("1001", "4321"), "Hello.", "We'll be gentle."])

    again = await ring(["Me again."], [check("1001", "4321"), "Hello."], caller=None)
    before, after = (each[0]["content"] for each in again.requests)
    assert "needles" not in before
    assert "needles" in after
    assert "4321" not in after

    same_phone = await ring(["It's Sam."], [check("1002", "8765"), "Hello."])
    assert "needles" not in same_phone.requests[1][0]["content"]


async def test_a_busy_front_desk_comes_back_to_the_agent() -> None:
    desk = ToolCall("front_desk")
    lines, responses = ["A person, please.", "Try again."], [desk, "They're busy.", desk]
    call = await ring(lines, responses, transfers=["busy", "connected"])
    assert call.heard[1:3] == ["I'll try the front desk.", "They're busy."]
    assert (call.transfers, call.end_reason) == ([FRONT_DESK] * 2, "transferred")
