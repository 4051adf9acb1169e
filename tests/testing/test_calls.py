import itertools

import pytest
import trio
from stages import make_agent, said

from pipeflow import EndFrame, LLMContextAggregatorPair, PipelineError, TTSSpeakFrame, open_pipeline
from pipeflow.services.llm import LLMService
from pipeflow.services.stt import STTService
from pipeflow.services.tts import TTSService
from pipeflow.testing import (
    Echo,
    ScriptedLLM,
    ScriptedSTT,
    ScriptedTTS,
    ToolCall,
    ToolUse,
    chat,
    simulate_call,
)


class NeedsNetwork:
    async def setup(self):
        raise OSError("no network")


class HostedSTT(NeedsNetwork, STTService): ...


class HostedLLM(NeedsNetwork, LLMService): ...


class HostedTTS(NeedsNetwork, TTSService): ...


async def production_agent(transport):
    user, assistant = LLMContextAggregatorPair()
    llm = HostedLLM()
    stages = [transport.input(), HostedSTT(), user, llm, HostedTTS(), transport.output(), assistant]
    async with open_pipeline(stages) as pipeline:

        async def transfer(to):
            await pipeline.queue_frame(EndFrame("transferred"))
            return f"{to} is ringing"

        user.context.set_tools([transfer])
        await pipeline.queue_frame(TTSSpeakFrame("Hello!"))
        await pipeline.wait()


def scripted(*responses):
    return {"stt": ScriptedSTT(), "llm": ScriptedLLM(responses), "tts": ScriptedTTS()}


async def test_stand_ins_run_an_unchanged_agent_with_its_own_tools():
    services = scripted(ToolCall("transfer", {"to": "sales"}), "One moment.")
    call = await simulate_call(production_agent, ["Sales, please."], **services)
    assert call.heard == ["Hello!", "One moment."]
    assert said(call.requests[0]) == [("assistant", "Hello!"), ("user", "Sales, please.")]
    assert call.tool_calls == [ToolUse("transfer", {"to": "sales"}, "sales is ringing")]
    assert call.end_reason == "transferred"


async def test_a_ten_minute_call_repeats_exactly():
    """P10. Trio schedules tasks in a different order each time."""
    reply = "Your order left our warehouse this morning. It should reach you on Tuesday, by five."

    async def run():
        llm = ScriptedLLM(itertools.repeat(reply), delay=0.3, token_delay=0.02)
        agent = make_agent(llm, stt=ScriptedSTT(delay=0.15), tts=ScriptedTTS(delay=0.1))
        return await simulate_call(agent, ["Where is my order right now, please?"] * 51)

    first, second = await run(), await run()
    assert first.duration > 600
    assert first.heard == [reply] * 51
    assert first == second


async def test_chosen_delays_add_up_on_the_tests_own_clock(autojump_clock):
    async def script(caller):
        await caller.say("Hi")  # 0.4 of sound, and 0.2 until that is known to be over
        assert await caller.listen() == "Yes."
        assert trio.current_time() == pytest.approx(0.6 + 1 + 2 + 4 + 0.5)

    agent = make_agent(
        ScriptedLLM(["Yes."], delay=2), stt=ScriptedSTT(delay=1), tts=ScriptedTTS(delay=4)
    )
    await simulate_call(agent, script)


async def test_chat_types_and_never_sets_up_speech_services():
    async def script(caller):
        assert await caller.listen() == "Hello!"
        await caller.say("Hours?")
        assert await caller.listen() == "Nine to five."

    call = await chat(production_agent, script, llm=ScriptedLLM(["Nine to five."]))
    assert [role for role, _ in said(call.messages)] == ["assistant", "user", "assistant"]


async def test_a_failing_script_fails_the_test_with_its_own_error():
    async def script(caller):
        assert await caller.listen() == "Goodbye!"

    with pytest.raises(AssertionError, match="Goodbye"):
        await simulate_call(production_agent, script, **scripted())


async def test_a_silent_bot_a_finished_call_and_a_short_script_are_all_loud():
    with pytest.raises(AssertionError, match="said nothing for 30 s"):
        await simulate_call(
            production_agent,
            ["Hi"],
            **scripted() | {"llm": ScriptedLLM(["Hi."], delay=99, timeout=200)},
        )
    with pytest.raises(AssertionError, match="the call is over: transferred"):
        services = scripted(ToolCall("transfer", {"to": "x"}), "Bye.")
        await simulate_call(production_agent, ["Hi", "Hello?"], **services)
    with pytest.raises(PipelineError, match="no response for request 1"):
        await simulate_call(production_agent, ["Hi"], **scripted())


async def test_an_agent_that_fails_hangs_or_ignores_its_transport_is_reported():
    async def hangs(transport):
        async with open_pipeline([transport.input(), transport.output()]):
            await trio.sleep_forever()

    async def ignores(transport):
        pass

    with pytest.raises(PipelineError, match="HostedSTT|HostedLLM|HostedTTS"):  # noqa: RUF043
        await simulate_call(production_agent, [])
    with pytest.raises(AssertionError, match="the agent hung"):
        await simulate_call(hangs, [])
    with pytest.raises(AssertionError, match="without running"):
        await simulate_call(ignores, [])


@pytest.mark.parametrize("is_removed", [True, False])
async def test_an_echoing_line_sends_back_sound_that_only_the_audio_path_stops(is_removed):
    async def agent(transport):
        if not is_removed:
            transport.input().audio_path.played = None
        llm = ScriptedLLM(lambda _: "Sure.")
        await make_agent(llm, greeting="Welcome to the garden shop.")(transport)

    call = await simulate_call(agent, lambda caller: caller.wait(5), echo=Echo(delay=0.5))
    assert call.messages[0]["role"] == "assistant"
    assert [each["content"] for each in call.messages[1:2]] == ([] if is_removed else ["Welcome"])
