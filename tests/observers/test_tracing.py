import logging
from contextlib import nullcontext

import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from stages import Note, Probe, boom

from pipeflow import (
    CancelFrame,
    FrameProcessor,
    HangUpFrame,
    LLMContextAggregatorPair,
    PipelineError,
    PipelineParams,
    TTSSpeakFrame,
    TurnAwareTranscriptProcessor,
    open_pipeline,
)
from pipeflow.observers.tracing import TurnTraceObserver
from pipeflow.observers.turns import TurnTrackingObserver
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS, ToolCall, simulate_call


class Spans(SpanProcessor):
    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.started, self.ended = 0, []

    def on_start(self, span, parent_context=None):
        self.started += 1

    def on_end(self, span):
        self.ended.append(span)

    def named(self, name):
        return [span for span in self.ended if span.name == name]

    def under(self, parent):
        children = [each for each in self.ended if each.parent == parent.context]
        return [each.name for each in sorted(children, key=lambda each: each.start_time)]


@pytest.fixture
def spans():
    return Spans()


def traced(spans, responses, *, first=None, tracker=None, listed=False, greeting=None, **options):
    async def look(secret):
        await trio.sleep(2)
        return "secret result"

    async def agent(transport):
        turns = tracker or TurnTrackingObserver()
        tracer = TurnTraceObserver(turns, tracer_provider=spans.provider, **options)
        user, assistant = LLMContextAggregatorPair()
        llm = ScriptedLLM(responses, delay=0.5, token_delay=0.1, name="llm")
        llm.provider, llm.model = "acme", "parrot-1"
        user.context.set_tools([look])
        listening = [transport.input(), ScriptedSTT(delay=0.4), first or FrameProcessor(), user]
        speaking = [ScriptedTTS(delay=0.2), transport.output(), assistant]
        async with open_pipeline(
            [Probe({Note: boom}), *listening, llm, *speaking],
            observers=[tracer, turns] if listed else [tracer],
            params=PipelineParams(enable_metrics=True),
        ) as pipeline:
            if greeting:
                await pipeline.queue_frame(TTSSpeakFrame(greeting))
            await pipeline.wait()

    return agent


TOOL_ROUND = [ToolCall("look", {"secret": "secret argument"}), "A secret answer."]


@pytest.mark.parametrize("first", [FrameProcessor, TurnAwareTranscriptProcessor])
@pytest.mark.parametrize("listed", [False, True])
async def test_a_conversation_has_turns_and_they_have_service_calls(spans, first, listed):
    agent = traced(spans, [*TOOL_ROUND, "Bye."], first=first(), listed=listed, greeting="Hello.")
    call = await simulate_call(agent, ["Look.", "Thanks."])
    [conversation], turns, chat = spans.named("conversation"), spans.named("turn"), "chat parrot-1"
    assert spans.under(conversation) == ["turn"] * 3
    assert [spans.under(turn) for turn in turns] == [
        ["synthesize"],
        ["transcribe", chat, "execute_tool look", chat, "synthesize"],
        ["transcribe", chat, "synthesize"],
    ]
    assert [turn.attributes["turn.number"] for turn in turns] == [1, 2, 3]
    assert (conversation.end_time - conversation.start_time) / 1e9 == pytest.approx(call.duration)
    by_id = {span.context.span_id: span for span in spans.ended}
    for span in spans.ended:
        parent = by_id[span.parent.span_id] if span.parent else span
        assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time
    assert "turn.delay" not in turns[0].attributes
    assert turns[1].attributes["turn.delay.tools"] == pytest.approx(2)
    assert turns[2].attributes["turn.delay"] == pytest.approx(0.4 + 0.6 + 0.2)


async def test_attributes_have_the_genai_names(spans):
    await simulate_call(traced(spans, TOOL_ROUND, conversation_id="call-7"), ["Look it up."])
    assert dict(spans.named("chat parrot-1")[0].attributes) == {
        "gen_ai.conversation.id": "call-7",
        "gen_ai.operation.name": gen_ai_attributes.GenAiOperationNameValues.CHAT.value,
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "parrot-1",
        "gen_ai.response.time_to_first_chunk": pytest.approx(0.5),
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 1,
        "pipeflow.stage": "llm",
    }
    used = {name for span in spans.ended for name in span.attributes if name.startswith("gen_ai")}
    known = {each for each in vars(gen_ai_attributes).values() if isinstance(each, str)}
    assert "gen_ai.tool.name" in used
    assert used <= known


async def test_the_turns_span_is_current_in_both_handlers(spans):
    transcript, tracker = TurnAwareTranscriptProcessor(), TurnTrackingObserver()

    @transcript.event_handler("on_turn_ended")
    async def add_text(processor, number, user_text, assistant_text, interrupted):
        await trio.sleep(3)  # by now the next turn is well under way
        trace.get_current_span().set_attribute("said", user_text)

    @tracker.event_handler("on_turn_ended")
    def add_number(number, duration, interrupted):
        trace.get_current_span().set_attribute("tracked", number)

    await simulate_call(traced(spans, ["A.", "B."], first=transcript, tracker=tracker), ["a", "b"])
    names = ("turn.number", "tracked", "said")
    found = [[turn.attributes[name] for name in names] for turn in spans.named("turn")]
    assert found == [[1, 1, "a"], [2, 2, "b"]]


@pytest.mark.parametrize("first", [FrameProcessor, TurnAwareTranscriptProcessor])
@pytest.mark.parametrize("ending", [HangUpFrame(), CancelFrame(), Note()])
@pytest.mark.parametrize("after", [0.6, 1.5])
async def test_every_span_is_ended_however_the_call_ends(spans, first, ending, after):
    async def script(caller):
        await caller.say("Look.")
        await caller.wait(after)
        await caller.pipeline.queue_frame(ending)
        await caller.pipeline.wait()

    crashes = isinstance(ending, Note)
    with pytest.raises(PipelineError) if crashes else nullcontext():
        await simulate_call(traced(spans, TOOL_ROUND, first=first()), script)
    [turn], [conversation] = spans.named("turn"), spans.named("conversation")
    tools = ["execute_tool look"] * (after > 1)
    assert spans.under(turn) == ["transcribe", "chat parrot-1", *tools]
    assert spans.started == len(spans.ended)
    assert conversation.status.is_ok is not crashes


async def test_spans_are_ended_even_if_a_handler_never_returns(spans):
    tracker = TurnTrackingObserver()
    tracker.add_event_handler("on_turn_ended", lambda *_: trio.sleep_forever())
    await simulate_call(traced(spans, ["Hi."], tracker=tracker), ["Hello."])
    assert [span.name for span in spans.ended[-2:]] == ["turn", "conversation"]
    assert spans.started == len(spans.ended)


async def test_a_cough_has_a_service_call_but_no_turn(spans):
    async def script(caller):
        await caller.cough()
        await caller.wait(3)

    await simulate_call(traced(spans, []), script)
    assert spans.under(*spans.named("conversation")) == ["transcribe"]


async def test_calls_under_one_span_have_a_trace_each(spans, autojump_clock):
    with spans.provider.get_tracer("server").start_as_current_span("serving"):
        async with trio.open_nursery() as nursery:
            for name in "abc":
                agent = traced(spans, ["Hi."], conversation_id=name)
                nursery.start_soon(simulate_call, agent, ["Hello."])
    pairs = {(s.context.trace_id, s.attributes.get("gen_ai.conversation.id")) for s in spans.ended}
    assert len(pairs) == len({trace_id for trace_id, _ in pairs}) == 4


@pytest.mark.parametrize("include_text", [False, True])
async def test_text_is_left_out_unless_asked_for(spans, include_text, caplog):
    caplog.set_level(logging.DEBUG)
    agent = traced(spans, TOOL_ROUND, include_text=include_text)
    await simulate_call(agent, ["A secret question."])
    assert ("secret" in "".join(span.to_json() for span in spans.ended)) is include_text
    assert "secret" not in caplog.text
    if include_text:
        [turn] = spans.named("turn")
        assert turn.attributes["turn.user_text"] == "A secret question."
        assert turn.attributes["turn.assistant_text"] == "A secret answer."


async def test_a_providers_trouble_is_recorded_by_its_type_alone(spans):
    await simulate_call(traced(spans, [["Well.", OSError("secret")]]), ["Hello."])
    [chat] = spans.named("chat parrot-1")
    assert (chat.status.is_ok, chat.attributes["error.type"]) == (False, "OSError")
    assert "secret" not in "".join(span.to_json() for span in spans.ended)


async def test_a_broken_sampler_costs_neither_the_call_nor_the_transcript(spans):
    class Broken(StaticSampler):
        def should_sample(self, parent_context, trace_id, name, *args, **kwargs):
            assert name == "conversation"
            return super().should_sample(parent_context, trace_id, name, *args, **kwargs)

    spans.provider.sampler = Broken(Decision.RECORD_AND_SAMPLE)
    transcript, turns = TurnAwareTranscriptProcessor(), []
    transcript.add_event_handler("on_turn_ended", lambda _, *turn: turns.append(turn[1]))
    call = await simulate_call(traced(spans, ["A.", "B."], first=transcript), ["a", "b"])
    assert (call.heard, turns) == (["A.", "B."], ["a", "b"])
    assert {each.stage for each in call.errors} == {"TurnTraceObserver"}


def test_the_tracker_is_checked():
    with pytest.raises(TypeError, match="expected a TurnTrackingObserver"):
        TurnTraceObserver(TurnAwareTranscriptProcessor())
