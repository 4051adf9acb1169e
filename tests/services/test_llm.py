import pytest
import trio

from pipeflow import (
    ErrorFrame,
    InterruptionFrame,
    LLMContext,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    MetricsFrame,
    PipelineError,
    PipelineParams,
)
from pipeflow.services.base import ServiceError
from pipeflow.services.llm import LLMService
from pipeflow.testing import At, Pause, ScriptedLLM, assert_frames, run_frames

ASK = LLMContextFrame(LLMContext())


class Counter(LLMService):
    closed_at = None

    async def generate(self, context):
        try:
            for number in "123":
                await trio.sleep(1)
                yield number
        finally:
            self.closed_at = trio.current_time()


async def test_a_provider_is_one_method():
    run = await run_frames(Counter(), [ASK], params=PipelineParams(enable_metrics=True))
    tokens = [At(int(number), LLMTextFrame(number)) for number in "123"]
    measured = MetricsFrame("Counter", "ttfb", 1)
    assert_frames(
        run.downstream, [LLMFullResponseStartFrame, measured, *tokens, LLMFullResponseEndFrame]
    )


async def test_an_interruption_closes_the_provider_at_once():
    run = await run_frames(llm := Counter(), [ASK, Pause(1.5), InterruptionFrame()])
    assert (run.downstream.texts, llm.closed_at) == (["1"], 1.5)


@pytest.mark.parametrize(
    ("response", "options", "error"),
    [
        (["Half", OSError("key=abc")], {}, "the provider raised OSError"),
        (ServiceError("overloaded"), {}, "overloaded"),
        (" ", {}, "the response had neither text nor a tool call"),
        ("Slow words", {"token_delay": 4, "timeout": 3}, "no answer for 3 s"),
    ],
)
async def test_trouble_is_one_error_and_the_response_is_closed(response, options, error):
    run = await run_frames(ScriptedLLM([response], **options), [ASK])
    assert run.upstream == [ErrorFrame(error)]
    assert run.downstream[-1] == LLMFullResponseEndFrame()


async def test_a_provider_can_call_its_trouble_fatal():
    with pytest.raises(PipelineError, match="ScriptedLLM: bad key"):
        await run_frames(ScriptedLLM([ServiceError("bad key", fatal=True)]), [ASK])
