"""Whichever LLM of the agent's is asked, and however, its stand-in answers."""

import pytest
from booking import recorded
from stages import make_agent

from pipeflow import (
    ContextSummarizer,
    LLMContext,
    LLMContextAggregatorPair,
    VisionImageFrame,
    open_pipeline,
)
from pipeflow.services.llm import LLMService
from pipeflow.services.local import LocalLLMService
from pipeflow.services.vision import VisionService
from pipeflow.testing import (
    ReplayError,
    ScriptedLLM,
    ScriptedSTT,
    ScriptedTTS,
    ToolCall,
    chat,
    replay_call,
    simulate_call,
)

ASIDE = LLMContext([{"role": "user", "content": "Sum up."}])


class Provider(LLMService):
    def __init__(self, reached):
        super().__init__()
        self._reached = reached

    async def setup(self):
        self._reached.append("setup")

    async def generate(self, context):
        self._reached.append("request")
        yield "Real."


@pytest.fixture
def reached():
    yield (reached := [])
    assert reached == []


@pytest.mark.parametrize("run", [simulate_call, chat])
async def test_completions_before_in_and_after_the_call(run, reached):
    answers = []

    async def agent(transport):
        async def think():
            answers.append(await llm.complete(ASIDE))

        llm = Provider(reached)
        answers.append(await Provider(reached).complete(ASIDE))
        await make_agent(llm, tools=[think])(transport)
        answers.append(await LocalLLMService("./no-such-model").complete(ASIDE))

    llm = ScriptedLLM(["Before.", ToolCall("think"), "In.", "Done.", "After."])
    assert (await run(agent, ["Hi."], llm=llm)).heard == ["Done."]
    assert answers == ["Before.", "In.", "After."]


async def test_a_completion_from_a_handler_that_the_caller_sets_off(reached):
    answers = []

    async def agent(transport):
        @transport.event_handler("on_client_disconnected")
        async def sum_up(*_):
            answers.append(await Provider(reached).complete(ASIDE))

        await make_agent(Provider(reached))(transport)

    await simulate_call(agent, [], llm=ScriptedLLM(["Short."]))
    assert answers == ["Short."]


@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_summary_comes_from_the_stand_in_after_the_reply(is_shared, reached):
    async def agent(transport):
        user, assistant = LLMContextAggregatorPair(context := LLMContext())
        llm = Provider(reached)
        summarizer = ContextSummarizer(
            context, llm if is_shared else Provider(reached), max_messages=4
        )
        stages = [transport.input(), ScriptedSTT(), user, summarizer, llm, ScriptedTTS()]
        async with open_pipeline([*stages, transport.output(), assistant]) as pipeline:
            await pipeline.wait()

    llm = ScriptedLLM(["A.", "B.", "C.", "They counted."])
    call = await simulate_call(agent, ["One.", "Two.", "Three."], llm=llm)
    assert (call.heard, call.errors) == (["A.", "B.", "C."], [])
    assert "They counted." in call.messages[0]["content"]


async def test_a_picture_is_described_by_the_stand_in(reached):
    async def script(caller):
        await caller.pipeline.queue_frame(VisionImageFrame("Colour?", bytes(12), (2, 2), "RGB"))
        await caller.listen()

    agent = make_agent(VisionService(Provider(reached)))
    assert (await simulate_call(agent, script, llm=ScriptedLLM(["Black."]))).heard == ["Black."]


async def test_without_a_stand_in_the_agents_own_answers():
    async def agent(transport):
        assert await Provider([]).complete(ASIDE) == "Real."
        await make_agent(Provider([]))(transport)

    assert (await chat(agent, ["Hi."])).heard == ["Real."]


async def test_a_replay_names_a_completion_or_gives_it_to_the_spare(tmp_path, reached):
    answers, path = [], tmp_path / "call.jsonl"

    async def agent(transport):
        await make_agent(llm := Provider(reached))(transport)
        answers.append(await llm.complete(ASIDE))

    await simulate_call(recorded(agent, path), ["Hi."], llm=ScriptedLLM(["Hello.", "First."]))
    with pytest.raises(ReplayError, match=r"'Sum up\.', apart from the call \(pass llm="):
        await replay_call(agent, path)
    assert (await replay_call(agent, path, llm=ScriptedLLM(["Again."]))).heard == ["Hello."]
    assert answers == ["First.", "Again."]
