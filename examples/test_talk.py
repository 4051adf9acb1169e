"""Tests the agent in talk.py, unchanged. Run: pytest examples"""

import pytest
from talk import agent

from pipeflow.testing import Caller, ScriptedLLM, ScriptedSTT, ScriptedTTS, chat, simulate_call


@pytest.mark.trio
async def test_speaking_over_a_reply_leaves_only_the_heard_words() -> None:
    async def script(caller: Caller) -> None:
        await caller.say("Book me a table.")
        await caller.barge_in("No, Saturday.", after=1.45)
        await caller.listen()

    llm = ScriptedLLM(["Your table is booked for Friday.", "Saturday it is."], delay=0.3)
    call = await simulate_call(agent, script, stt=ScriptedSTT(), llm=llm, tts=ScriptedTTS())
    assert call.heard == ["Your table is", "Saturday it is."]
    assert call.requests[1][-2] == {"role": "assistant", "content": "Your table is"}


@pytest.mark.trio
async def test_the_real_model_knows_the_capital_of_france() -> None:
    call = await chat(agent, ["What is the capital of France?"])
    assert "Paris" in call.heard[0]
