"""Each aggregator and gate, alone in a pipeline, and parallel branches."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.workloads.harness import (
    Event,
    Flag,
    Relay,
    Workload,
    cost,
    is_pipecat,
    lib,
    load,
    running,
    tokens,
    words,
)

AGGREGATORS = (
    *("gated", "gated_llm_context", "llm_context", "llm_response", "llm_response_universal"),
    *("llm_text_processor", "sentence"),
)
load(
    pipecat=(
        *(f"processors.aggregators.{name}" for name in AGGREGATORS),
        *("processors.filters.frame_filter", "processors.text_transformer"),
        *("pipeline.parallel_pipeline", "pipeline.sync_parallel_pipeline"),
        *("services.llm_service", "turns.user_stop", "utils.sync.event_notifier"),
        "utils.context.llm_context_summarization",
    )
)

TOKENS, TURNS = 800, 60
SAID = "I would like to see the doctor on Monday."
# Seconds of silence that end a turn: short, since waiting takes no CPU, but a timer still runs.
SILENCE = 0.001


class Tally(Relay):
    """Counts frames by type, and can wait for the next of a type."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[type] = Counter()
        self._awaited: Any = None

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        self.counts[type(frame)] += 1
        if type(frame) is self._awaited:
            self._came.set()

    async def after(self, action: Awaitable[None], kind: type) -> None:
        self._awaited, self._came = kind, Event()
        await action
        await self._came.wait()


def response(length: int) -> list[Any]:
    return [lib.LLMFullResponseStartFrame(), *tokens(length), lib.LLMFullResponseEndFrame()]


async def per_token(stage: Callable[[], Any], length: int, total: int = TOKENS) -> float:
    """One more response is checked to come out, as frames or into the stage's context."""
    seconds = await cost(lambda: [stage()], lambda: [*response(length), Flag()], total // length)
    async with running([checked := stage(), tally := Tally()]) as send:
        await send([*response(40), Flag()])
    has_text = any(issubclass(kind, lib.TextFrame) for kind in tally.counts)
    assert has_text or checked.context.messages
    return seconds


def is_a(kind: type) -> Callable[[Any], bool]:
    return lambda frame: isinstance(frame, kind)


def gate() -> Any:
    opens, closes = is_a(lib.LLMFullResponseEndFrame), is_a(lib.LLMFullResponseStartFrame)
    return lib.GatedAggregator(opens, closes, True)


def branches(count: int, *, lockstep: bool) -> Any:
    each = [[Relay()] for _ in range(count)]
    if is_pipecat:
        return (lib.SyncParallelPipeline if lockstep else lib.ParallelPipeline)(*each)
    return lib.ParallelPipeline(*each, lockstep=lockstep)


async def branched(count: int, *, lockstep: bool) -> float:
    return await per_token(lambda: branches(count, lockstep=lockstep), 40, max(TOKENS // count, 40))


def history(messages: int) -> Any:
    said = [("user", SAID), ("assistant", "".join(words(20)))] * (messages // 2)
    return lib.LLMContext([{"role": role, "content": text} for role, text in said])


def pair(context: Any, **assistant: Any) -> Any:
    """Pipecat's turns end on silence, since its default would run a model."""
    if not is_pipecat:
        params = lib.LLMUserAggregatorParams(end_of_turn_silence=SILENCE)
        return lib.LLMContextAggregatorPair(context, params)
    stop = lib.SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=SILENCE)
    params = lib.LLMUserAggregatorParams(user_turn_strategies=lib.UserTurnStrategies(stop=[stop]))
    return lib.LLMContextAggregatorPair(
        context, user_params=params, assistant_params=lib.LLMAssistantAggregatorParams(**assistant)
    )


class Caller(Relay):
    """Goes first, in place of a transport and STT. `tally` goes after the stages under test."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()

    async def push_all(self, *frames: Any) -> None:
        for frame in frames:
            await self.push_frame(frame)

    async def say(self, until: type) -> None:
        started, stopped = (
            (lib.VADUserStartedSpeakingFrame, lib.VADUserStoppedSpeakingFrame)
            if is_pipecat
            else (lib.UserStartedSpeakingFrame, lib.UserStoppedSpeakingFrame)
        )
        await self.tally.after(self.push_frame(started()), started)
        transcript = lib.TranscriptionFrame(SAID, "caller", "")
        await self.tally.after(self.push_all(stopped(), transcript), until)

    async def write(self, until: type) -> None:
        """Pipecat's way is that of its own handler of typed text: interrupt, and append."""
        if is_pipecat:
            await self.broadcast_interruption()
            frame = lib.LLMMessagesAppendFrame([{"role": "user", "content": SAID}], True)
        else:
            frame = lib.InputTextRawFrame(SAID)
        await self.tally.after(self.push_frame(frame), until)


@asynccontextmanager
async def call(stages: list[Any]) -> AsyncIterator[Caller]:
    caller = Caller()
    async with running([caller, *stages, caller.tally]):
        yield caller


async def per_turn(turn: Callable[[], Awaitable[None]], turns: int = TURNS) -> float:
    began = time.process_time()
    for _ in range(turns):
        await turn()
    return (time.process_time() - began) / turns


async def user_turn(act: Callable[[Caller, type], Awaitable[None]], messages: int) -> float:
    context = history(messages)
    async with call([pair(context).user()]) as caller:
        seconds = await per_turn(lambda: act(caller, lib.LLMContextFrame))
    assert [each["content"] for each in context.messages[messages:]] == [SAID] * TURNS
    return seconds


class Answerer(Relay):
    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, lib.LLMContextFrame):
            for each in [*response(20), Flag()]:
                await self.push_frame(each)


async def exchange(turns: Any, between: list[Any], count: int = TURNS) -> float:
    async with call([turns.user(), *between, Answerer(), turns.assistant()]) as caller:
        seconds = await per_turn(lambda: caller.say(Flag), count)
    assert turns.user().context.messages[-1]["content"] == "".join(words(20)).strip()
    return seconds


async def plain_exchange(messages: int) -> float:
    return await exchange(pair(history(messages)), [])


async def transcribed_exchange(messages: int) -> float:
    transcript, ended = lib.TurnAwareTranscriptProcessor(), []
    transcript.add_event_handler("on_turn_ended", lambda *turn: ended.append(turn))
    seconds = await exchange(pair(history(messages)), [transcript])
    assert len(ended) == TURNS
    return seconds


async def trimmed_exchange(messages: int) -> float:
    context = history(messages)
    seconds = await exchange(pair(context), [lib.ContextTrimmer(context, messages)])
    assert len(context.messages) <= messages + 1
    return seconds


class Summaries(lib.LLMService if is_pipecat else object):
    async def complete(self, *_: Any, **__: Any) -> str:
        return "The caller wants an appointment on Monday."

    run_inference = complete


async def summarized_exchange(messages: int) -> float:
    """Long enough for the context to fill once."""
    context = history(messages)
    if is_pipecat:
        summary = lib.LLMContextSummaryConfig(
            llm=Summaries(), min_messages_after_summary=messages // 4
        )
        config = lib.LLMAutoContextSummarizationConfig(None, messages, summary)
        options = {"auto_context_summarization_config": config}
        turns, between = pair(context, enable_auto_context_summarization=True, **options), []
    else:
        turns = pair(context)
        between = [lib.ContextSummarizer(context, Summaries(), max_messages=messages)]
    seconds = await exchange(turns, between, max(TURNS, messages * 3 // 8))
    assert any("appointment" in each["content"] for each in context.messages)
    return seconds


async def approval(messages: int) -> float:
    notifier = (lib.EventNotifier if is_pipecat else lib.BaseNotifier)()
    context = history(messages)
    async with call([lib.GatedLLMContextAggregator(notifier=notifier)]) as caller:

        async def turn() -> None:
            await caller.tally.after(caller.push_all(lib.LLMContextFrame(context), Flag()), Flag)
            await caller.tally.after(notifier.notify(), lib.LLMContextFrame)

        return await per_turn(turn)


async def user_response(transcripts: int) -> float:
    async with call([lib.UserResponseAggregator()]) as caller:

        async def turn() -> None:
            said = [lib.TranscriptionFrame(SAID) for _ in range(transcripts)]
            frames = [lib.UserStartedSpeakingFrame(), *said, lib.UserStoppedSpeakingFrame()]
            await caller.tally.after(caller.push_all(*frames), lib.TextFrame)

        return await per_turn(turn)


async def vision(kilobytes: int) -> float:
    image = bytes(1000 * kilobytes)
    async with call([lib.VisionImageFrameAggregator()]) as caller:

        async def turn() -> None:
            frames = [lib.TextFrame(SAID), lib.ImageFrame(image, (640, 480), "JPEG")]
            await caller.tally.after(caller.push_all(*frames), lib.VisionImageFrame)

        return await per_turn(turn)


STREAMING: dict[str, Callable[[], Any]] = {
    "`SentenceAggregator`": lib.SentenceAggregator,
    "`LLMTextProcessor`": lib.LLMTextProcessor,
    "`LLMFullResponseAggregator`": lib.LLMFullResponseAggregator,
    "`StatelessTextTransformer`": lambda: lib.StatelessTextTransformer(str.upper),
    "`FrameFilter`": lambda: lib.FrameFilter((Flag, lib.TextFrame)),
    "`GatedAggregator`": gate,
    "Assistant aggregator": lambda: pair(history(0)).assistant(),
}
AFTER, LONG = "turn, after {} messages", (200, 2000)

WORKLOADS = [
    *(
        Workload(name, "token, of {}", (40, 400), partial(per_token, stage))
        for name, stage in STREAMING.items()
    ),
    Workload("Free branches", "token, {} branches", (2, 20), partial(branched, lockstep=False)),
    Workload("Lock-step branches", "token, {} branches", (2, 20), partial(branched, lockstep=True)),
    Workload("User aggregator, spoken", AFTER, LONG, partial(user_turn, Caller.say)),
    Workload("User aggregator, typed", AFTER, LONG, partial(user_turn, Caller.write)),
    Workload("`GatedLLMContextAggregator`", AFTER, LONG, approval),
    Workload("Both aggregators", AFTER, LONG, plain_exchange),
    Workload("Both, and summaries", "turn, keeping {} messages", (40, 400), summarized_exchange),
    Workload("Both, and a trimmer", "turn, keeping {} messages", LONG, trimmed_exchange, False),
    Workload("Both, and a transcript", AFTER, LONG, transcribed_exchange, False),
    Workload("`UserResponseAggregator`", "turn, of {} transcripts", (2, 20), user_response, False),
    Workload("`VisionImageFrameAggregator`", "picture, of {} kB", (100, 1000), vision, False),
]
