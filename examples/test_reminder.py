"""Tests reminder.py, unchanged and with no keys. Run: pytest examples"""

import json
from typing import Any

import pytest
from carrier import CALLER, OURS, rest_api
from reminder import MESSAGE, NOT_ANSWERED, agent, remind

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

APPOINTMENT = {"name": "Robin", "time": "Friday at 11"}


@pytest.fixture(autouse=True)
def voice(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CARTESIA_VOICE", "any")


async def answer(script: Any, responses: list[Any], phone: Phone) -> Call:
    llm = ScriptedLLM(responses)
    return await simulate_call(
        agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS(), phone=phone
    )


async def test_a_person_is_asked_and_their_answer_recorded(
    capsys: pytest.CaptureFixture[str],
) -> None:
    phone = Phone(direction="outbound", answered_by="person", parameters=APPOINTMENT)
    responses = ["Can you come on Friday?", ToolCall("record_answer", {"will_come": True}), "Bye."]
    call = await answer(["Speaking.", "Yes."], responses, phone)
    assert call.heard[0].endswith("Is that Robin?")
    assert "Friday at 11" in call.requests[0][0]["content"]
    assert json.loads(capsys.readouterr().out) == APPOINTMENT | {"will_come": True}
    assert (call.heard[-1], call.end_reason) == ("Bye.", "ended")


async def test_a_machine_gets_the_whole_message_whatever_noise_it_makes() -> None:
    async def machine(caller: Caller) -> None:
        await caller.cough(1)
        await caller.listen()

    phone = Phone(direction="outbound", answered_by="machine", parameters=APPOINTMENT)
    call = await answer(machine, [], phone)
    assert (call.heard, call.end_reason) == ([MESSAGE], "ended")


async def test_someone_who_calls_back_is_sent_to_the_desk() -> None:
    assert (await answer([], [], Phone())).heard == [NOT_ANSWERED]


async def test_running_it_twice_rings_once() -> None:
    async with rest_api(["busy"]) as twilio:
        for _ in range(2):
            url = "https://agent.example/twilio"
            result = await remind(CALLER, OURS, url, **APPOINTMENT, account=twilio.account)
            assert result.outcome == "busy"
    assert len(twilio.created) == 1
