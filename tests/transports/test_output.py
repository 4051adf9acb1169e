import numpy as np
import pytest
import trio
from stages import Note, Probe, Speaker

from pipeflow import (
    BotStartedSpeakingFrame,
    BotStoppedSpeakingFrame,
    HeardFrame,
    InterruptionFrame,
    OutputAudioRawFrame,
    ReplyEndFrame,
    TextFrame,
    TTSSentenceEndFrame,
    TTSSpeakFrame,
    TTSStartedFrame,
    TTSStoppedFrame,
    TTSTextFrame,
)
from pipeflow.audio.convert import AudioConverter
from pipeflow.testing import At, Pause, ScriptedTTS, assert_frames, run_frames

FOUR = "word word word word"


def sound(seconds):
    return OutputAudioRawFrame(b"\x10" * round(seconds * 16000), 8000)


async def test_audio_plays_in_real_time_and_other_frames_wait_their_turn():
    run = await run_frames(speaker := Speaker(), [sound(1), Note(), sound(1)])
    assert speaker.writes == pytest.approx([0, *np.arange(19) / 10])
    expected = [At(0, BotStartedSpeakingFrame), At(1, Note), At(2, BotStoppedSpeakingFrame)]
    assert_frames(run.downstream, expected)
    assert_frames(run.upstream, expected[::2])


@pytest.mark.parametrize("latency", [0, 0.3])
async def test_each_word_is_released_both_ways_once_it_has_been_heard(latency):
    run = await run_frames([ScriptedTTS(), Speaker(latency=latency)], [TTSSpeakFrame("Good bye")])
    heard = [At(0.4 + latency, TTSTextFrame("Good")), At(0.9 + latency, TTSTextFrame(" bye"))]
    assert_frames(
        run.downstream, [*heard, At(1 + latency, ReplyEndFrame())], only=(TextFrame, ReplyEndFrame)
    )
    reports = [report.frame for report in run.upstream.of(HeardFrame)]
    assert reports == [TTSTextFrame("Good"), TTSTextFrame(" bye"), ReplyEndFrame()]


async def test_an_interruption_stops_at_once_and_releases_the_survivors():
    frames = [TTSSpeakFrame(FOUR), Note(), Pause(1.05), InterruptionFrame(), Pause(1)]
    run = await run_frames([ScriptedTTS(), speaker := Speaker()], frames)
    assert (speaker.clears, len(speaker.played) / 16000) == ([1.05], 1.05)
    assert max(speaker.writes) < 1.05
    after = [ReplyEndFrame(interrupted=True), BotStoppedSpeakingFrame, Note]
    assert_frames(run.downstream, [..., InterruptionFrame, *(At(1.05, each) for each in after)])


@pytest.mark.parametrize("text_first", [True, False])
async def test_without_timings_words_are_spread_over_the_audio(text_first):
    sentence = [TTSTextFrame(FOUR), sound(4)][:: 1 if text_first else -1]
    run = await run_frames(Speaker(), [TTSStartedFrame(), *sentence, TTSStoppedFrame()])
    assert run.downstream.times_of(TextFrame) == [1, 2, 3, 4]


async def test_a_sentence_still_being_synthesised_is_not_taken_as_heard_whole():
    frames = [TTSStartedFrame(), TTSTextFrame(FOUR * 5), sound(1), Pause(3), InterruptionFrame()]
    assert 1 <= len((await run_frames(Speaker(), frames)).downstream.texts) <= 3


async def test_a_gap_in_the_audio_delays_the_words_after_it():
    frames = [TTSTextFrame("one"), sound(1), TTSSentenceEndFrame(), Pause(3)]
    run = await run_frames(Speaker(), [TTSStartedFrame(), *frames, *frames])
    assert run.downstream.times_of(TextFrame) == [1, 4]


async def test_formats_are_converted_as_if_in_one_piece():
    tone = (9000 * np.sin(np.arange(24000) * 2 * np.pi * 440 / 24000)).astype("<i2").tobytes()
    chunks = [OutputAudioRawFrame(tone[at : at + 960], 24000) for at in range(0, len(tone), 960)]
    await run_frames(speaker := Speaker(8000, 2), [*chunks[:25], Pause(0.8), *chunks[25:]])
    whole = AudioConverter(8000, 2)
    assert speaker.played == whole.convert(tone, 24000, 1) + whole.flush()
    assert len(speaker.played) == 8000 * 4


async def test_a_long_reply_holds_up_its_producer_and_does_not_time_out_the_drain():
    run = await run_frames([before := Probe(), Speaker()], [sound(1)] * 300, drain_timeout=2)
    assert (run.duration, before.times[-2] > 150) == (300, True)


async def test_a_write_under_way_is_finished_and_then_cleared():
    class Slow(Speaker):
        async def write_audio(self, audio):
            await trio.sleep(2)
            await super().write_audio(audio)

    frames = [TTSSpeakFrame(FOUR), Pause(1), InterruptionFrame()]
    run = await run_frames([ScriptedTTS(), speaker := Slow()], frames)
    assert (speaker.writes, speaker.clears, speaker.played) == ([2], [2], b"")
    assert run.downstream.texts == []


async def test_a_gap_does_not_set_back_words_that_are_still_on_their_way_to_the_ear():
    stages = [ScriptedTTS(delay=0.65), Speaker(latency=0.3)]
    run = await run_frames(stages, [TTSSpeakFrame("One! Two!")])
    assert run.downstream.times_of(TextFrame) == [1.35, 2]
