import pytest
import trio
from stages import Probe, Speaker, audio

from pipeflow import (
    InputTextRawFrame,
    InterruptionFrame,
    LLMContextAggregatorPair,
    LLMContextFrame,
    MetricsFrame,
    PipelineParams,
    TranscriptionFrame,
    TTSSpeakFrame,
    TurnDelayFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.services.stt import STTService
from pipeflow.testing import Pause, ScriptedLLM, ScriptedSTT, ScriptedTTS, ToolCall, run_frames

SPEECH = [UserStartedSpeakingFrame(), *[audio()] * 50, UserStoppedSpeakingFrame()]
TIMES, USAGE = PipelineParams(enable_metrics=True), PipelineParams(enable_usage_metrics=True)


async def measured(params, frames=SPEECH, responses=("Hi there.",), *, stt=0.1, extra=()):
    async def look():
        await trio.sleep(2)

    user, assistant = LLMContextAggregatorPair()
    user.name = "turn"
    llm = ScriptedLLM(responses, delay=0.5, token_delay=0.1, name="llm")
    user.context.set_tools([look])
    listening = [ScriptedSTT(["Are you there?", ""], delay=stt, name="stt"), Probe(), user, *extra]
    speaking = [ScriptedTTS(delay=0.2, name="tts"), Speaker(), assistant]
    return (await run_frames([*listening, llm, *speaking], frames, params=params)).downstream


def values(log):
    return {f"{each.stage} {each.name}": each.value for each in log.of(MetricsFrame)}


def delays(log):
    return [
        (round(each.total, 6), {name: round(part, 6) for name, part in each.parts.items()})
        for each in log.of(TurnDelayFrame)
    ]


async def test_nothing_is_measured_unless_asked_for():
    assert not (await measured(PipelineParams())).of(MetricsFrame | TurnDelayFrame)


async def test_each_service_gives_its_time_to_first_byte():
    expected = {"stt ttfb": 0.1, "llm ttfb": 0.5, "tts ttfb": 0.2}
    assert values(await measured(TIMES)) == pytest.approx(expected)


async def test_each_service_gives_what_it_used():
    expected = {"llm input_tokens": 3, "llm output_tokens": 2, "tts characters": 9}
    assert values(await measured(USAGE)) == pytest.approx(expected | {"stt audio_seconds": 1})


async def test_an_interrupted_response_still_gives_its_tokens():
    frames = [InputTextRawFrame("Count"), Pause(0.65), InterruptionFrame()]
    assert values(await measured(USAGE, frames, ["a b c d e"]))["llm output_tokens"] == 2


@pytest.mark.parametrize(
    ("stt", "expected"),
    [
        (0.1, (1.2, {"stt": 0.1, "turn": 0.2, "llm": 0.7, "tts": 0.2})),
        (1, (1.9, {"stt": 1, "llm": 0.7, "tts": 0.2})),
    ],
)
async def test_the_delay_is_split_by_stage_and_overlap_counts_once(stt, expected):
    log = await measured(TIMES, stt=stt)
    assert delays(log) == [expected]
    assert log.times_of(TurnDelayFrame) == [expected[0]]


async def test_tools_and_slow_stages_get_their_part_of_the_delay():
    recall = Probe({LLMContextFrame: 0.4}, name="recall")
    log = await measured(
        TIMES, [InputTextRawFrame("Hi")], [ToolCall("look"), "Yes."], extra=[recall]
    )
    assert delays(log) == [(3.8, {"recall": 0.4, "llm": 1.2, "tools": 2, "tts": 0.2})]


async def test_only_an_answer_to_words_has_a_delay():
    frames = [TTSSpeakFrame("Hello."), Pause(5), *SPEECH, Pause(5), *SPEECH, Pause(5)]
    assert len(delays(await measured(TIMES, [*frames, TTSSpeakFrame("Still there?")]))) == 1


async def test_words_with_no_speaking_signals_start_the_wait():
    [(total, _)] = delays(await measured(TIMES, [Pause(3), TranscriptionFrame("Hi")]))
    assert total == 0.9  # the silence passes while the answer is being made


async def test_a_stream_is_timed_from_the_pause_and_all_its_audio_is_counted():
    class Streaming(STTService):
        async def recognize(self, audio):
            await trio.sleep(0.25)
            await self.push_transcript("Hi")
            async for _ in audio:
                pass

    params = PipelineParams(enable_metrics=True, enable_usage_metrics=True)
    run = await run_frames(Streaming(), [*SPEECH, Pause(1), audio()], params=params)
    found = [(each.name, each.value) for each in run.downstream.of(MetricsFrame)]
    assert found == [("ttfb", 0.25), ("audio_seconds", 1), ("audio_seconds", 0.02)]
