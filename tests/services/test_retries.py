import pytest
import trio
from stages import make_agent, said

from pipeflow import ErrorFrame, LLMContext, LLMContextFrame, PipelineParams, TTSSpeakFrame
from pipeflow.services.base import ServiceError
from pipeflow.testing import Pause, ScriptedLLM, ToolCall, run_frames, simulate_call

ASK = LLMContextFrame(LLMContext())
APOLOGY = PipelineParams().apology


def busy(retry_after=0):
    return ServiceError("busy", transient=True, retry_after=retry_after)


@pytest.mark.parametrize(
    ("failures", "answered_at"),
    [([busy()], 0.25), ([busy(), busy()], 1.25), ([busy(7)], 7), ([" "], 0.25)],
)
async def test_transient_trouble_is_retried_with_backoff_and_is_no_error(failures, answered_at):
    run = await run_frames(ScriptedLLM([*failures, "Sure."]), [ASK])
    assert ("".join(run.downstream.texts).strip(), run.duration) == ("Sure.", answered_at)
    assert not run.upstream


async def test_when_retries_run_out_there_is_one_error_and_the_caller_hears_an_apology():
    call = await simulate_call(make_agent(ScriptedLLM([busy()] * 3 + ["Yes."])), ["Hi", "Hello?"])
    assert (call.heard, call.errors) == ([APOLOGY, "Yes."], [ErrorFrame("busy")])
    assert said(call.requests[1]) == [("user", "Hi"), ("assistant", APOLOGY), ("user", "Hello?")]


@pytest.mark.parametrize(("apology", "spoken"), [(None, []), ("Pardon.", ["Pardon."])])
async def test_the_apology_can_be_changed(apology, spoken):
    run = await run_frames(ScriptedLLM([OSError()]), [ASK], params=PipelineParams(apology=apology))
    assert [frame.text for frame in run.downstream.of(TTSSpeakFrame)] == spoken


async def test_text_that_has_gone_out_is_never_asked_for_again():
    call = await simulate_call(make_agent(llm := ScriptedLLM([["It is open.", busy()]])), ["Hi"])
    assert (" ".join(call.heard), len(llm.requests)) == (f"It is open. {APOLOGY}", 1)


async def test_a_call_from_a_failed_attempt_is_not_run():
    call = await simulate_call(make_agent(ScriptedLLM([[ToolCall("a"), busy()], "Ok."])), ["Hi"])
    assert (call.tool_calls, call.heard) == ([], ["Ok."])


async def test_a_long_retry_after_is_not_waited_for_and_holds_back_later_requests():
    llm = ScriptedLLM([busy(60), "Back."])
    run = await run_frames(llm, [ASK, Pause(10), ASK, Pause(45), ASK])
    assert run.downstream.times_of(TTSSpeakFrame) == [0, 10]
    assert (len(llm.requests), run.downstream.texts, run.duration) == (2, ["Back."], 60)


async def test_slow_attempts_are_not_retried_for_longer_than_a_caller_would_wait():
    run = await run_frames(ScriptedLLM(["x"] * 9, delay=99, timeout=10, retries=8), [ASK])
    assert run.duration == 20.25


async def test_a_stall_has_its_own_limit_and_signs_of_life_put_it_off():
    class Thinker(ScriptedLLM):
        async def generate(self, context):
            await trio.sleep(4)
            for _ in range(5):
                yield None
                await trio.sleep(1)
            yield "Well"
            await trio.sleep(3)

    run = await run_frames(Thinker([], timeout=5, stall_timeout=2), [ASK])
    assert (run.downstream.texts, run.upstream) == (["Well"], [ErrorFrame("no answer for 2 s")])
