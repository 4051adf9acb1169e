"""Made-up calls, prepared phrases and a provider's own methods reach no provider either."""

import socket

import pytest
from stages import make_agent

from pipeflow import LLMContext
from pipeflow.services.base import ServiceError
from pipeflow.services.cartesia import CartesiaTTSService
from pipeflow.services.openai import OpenAILLMService, OpenAITTSService
from pipeflow.testing import ScriptedLLM, ScriptedTTS, ToolCall, check_calls, simulate_call

ASIDE = LLMContext([{"role": "user", "content": "Sum up."}])


@pytest.fixture
def nowhere():
    """Options that lead to a port of our own, which refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}/v1"
        yield {"base_url": url, "api_key": "unused", "retries": 0}


def test_made_up_calls_answer_completions(nowhere):
    answers = []

    async def agent(transport):
        async def think():
            return await llm.complete(ASIDE)

        llm = OpenAILLMService("any", **nowhere)
        answers.append(await llm.complete(ASIDE))
        await make_agent(llm, tools=[think])(transport)

    check_calls(agent, range(10), tool_calls=[ToolCall("think")])
    assert len(answers) == 10 and all(answers)


async def test_a_service_with_a_stand_in_sends_nothing(nowhere):
    async def agent(transport):
        llm, tts = OpenAILLMService("any", **nowhere), OpenAITTSService("any", **nowhere)
        await tts.prepare("Welcome.")
        with pytest.raises(ServiceError, match="has a stand-in"):
            await anext(llm.generate(ASIDE))
        on_a_socket = CartesiaTTSService("any", **nowhere)
        with pytest.raises(ServiceError, match="has a stand-in"):
            await anext(on_a_socket.synthesize("Hello."))
        await make_agent(llm, tts=tts)(transport)

    call = await simulate_call(agent, ["Hi."], llm=ScriptedLLM(["Hello."]), tts=ScriptedTTS())
    assert call.heard == ["Hello."]
