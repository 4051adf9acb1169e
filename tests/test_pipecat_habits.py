"""Programs written the way Pipecat's users write them."""

import re
from pathlib import Path

import pytest
import trio
from stages import Probe, Speaker, boom, said

import pipeflow
from pipeflow import (
    EndFrame,
    ErrorFrame,
    Frame,
    InputTextRawFrame,
    LLMContext,
    LLMContextAggregatorPair,
    Pipeline,
    PipelineParams,
    PipelineWorker,
    SentenceAggregator,
    TextFrame,
    TTSSpeakFrame,
    WorkerRunner,
)
from pipeflow.testing import (
    ScriptedLLM,
    ScriptedSTT,
    ScriptedTTS,
    assert_frames,
    run_frames,
    simulate_call,
)


def worker_agent(customise, llm):
    async def agent(transport):
        pair = LLMContextAggregatorPair(context=LLMContext())
        stages = [transport.input(), ScriptedSTT(), pair.user(), llm, ScriptedTTS()]
        worker = PipelineWorker(
            Pipeline(processors=[*stages, transport.output(), pair.assistant()]),
            name="assistant",
            params=PipelineParams(enable_metrics=True, enable_usage_metrics=True),
            observers=[],
        )
        runner = WorkerRunner(handle_sigint=False)
        await runner.add_workers(worker)
        async with trio.open_nursery() as nursery:
            customise(transport, worker, nursery)
            await runner.run()

    return agent


async def test_a_timed_goodbye_is_spoken_whole_before_the_call_ends():
    def customise(transport, worker, nursery):
        async def say_goodbye():
            await trio.sleep(60)
            await worker.queue_frames([TTSSpeakFrame("Time is up. Goodbye!"), EndFrame()])

        nursery.start_soon(say_goodbye)

    call = await simulate_call(
        worker_agent(customise, ScriptedLLM([])), lambda caller: caller.wait(99)
    )
    assert (call.heard, call.end_reason) == (["Time is up. Goodbye!"], "ended")


async def test_transport_events_may_greet_and_may_queue_an_end_that_is_no_longer_needed():
    def customise(transport, worker, _):
        @transport.event_handler("on_client_connected")
        async def greet(transport, client):
            await worker.queue_frame(TTSSpeakFrame("Hello."))

        @transport.event_handler("on_client_disconnected")
        async def end(transport, client):
            await worker.queue_frames([EndFrame()])
            await boom()

    call = await simulate_call(worker_agent(customise, ScriptedLLM(["Sure."])), ["Hi"])
    assert (call.heard, call.end_reason) == (["Hello.", "Sure."], "hang_up")
    assert call.errors == [ErrorFrame("a handler of on_client_disconnected raised KeyError")]


async def test_the_frames_of_a_reply_come_in_the_familiar_order():
    user, _ = LLMContextAggregatorPair()
    run = await run_frames([user, ScriptedLLM(["Hi."]), ScriptedTTS()], [InputTextRawFrame("Yo")])
    names = "LLMFullResponseStart TTSStarted TTSText OutputAudioRaw LLMFullResponseEnd".split()  # noqa: SIM905
    expected = [each for name in names for each in (..., getattr(pipeflow, f"{name}Frame"))]
    assert_frames(run.downstream, expected)


async def test_pieces_of_a_sentence_become_one_frame():
    run = await run_frames(
        SentenceAggregator(), map(TextFrame, ["Well, it's", " good to see", " you."])
    )
    assert run.downstream == [TextFrame("Well, it's good to see you.")]


async def test_the_conversation_is_in_the_context_and_not_in_the_list_it_was_given():
    messages = []
    user, assistant = LLMContextAggregatorPair(LLMContext(messages))
    stages = [user, ScriptedLLM(["Hi."]), assistant, ScriptedTTS(), Speaker(), Probe({Frame: 0})]
    await run_frames(stages, [InputTextRawFrame("Yo")])
    assert (said(user.context.messages), messages) == ([("user", "Yo"), ("assistant", "Hi.")], [])


@pytest.mark.parametrize(("heading", "exists"), [("Names", True), ("Not shipped", False)])
def test_the_page_for_pipecat_users_is_right_about_what_exists(heading, exists):
    page = (Path(__file__).parents[1] / "docs/pipecat.md").read_text(encoding="utf-8")
    rows = page.split(f"## {heading}\n")[1].split("\n## ")[0].splitlines()
    names = [
        name for row in rows if "|" in row for name in re.findall(r"`([A-Z]\w+)", row.split("|")[1])
    ]
    assert len(names) > 5
    assert [name for name in names if hasattr(pipeflow, name) != exists] == []
