"""A new connection to a recogniser is soon level with the caller, and misses no sound."""

import numpy as np
import pytest
import trio

from pipeflow import (
    InputAudioRawFrame,
    STTUpdateSettingsFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.services.stt import Signal, STTService
from pipeflow.testing import Pause, run_frames

RATE, NOISE, VOICE = 8000, 60, 5000


def sound(seconds, level):
    chunk = np.full(RATE // 10, level, "<i2").tobytes()
    steps = [(InputAudioRawFrame(chunk, RATE), Pause(0.1)) for _ in range(round(seconds * 10))]
    return [each for step in steps for each in step]


def turn(seconds, level=VOICE):
    return [UserStartedSpeakingFrame(), *sound(seconds, level), UserStoppedSpeakingFrame()]


class Capped(STTService):
    """Like Deepgram, it takes audio at up to 1.25 times real time. Its first connection stalls."""

    takes_signals = True
    setting_names = ("language",)

    def __init__(self):
        super().__init__(sample_rate=RATE, timeout=10)
        self.connections, self.levels, self.answered_at = 0, [], []

    async def recognize(self, audio):
        self.connections += 1
        if self.connections == 1:
            self.began = trio.current_time()
            await trio.sleep_forever()
        seconds = 0
        async for item in audio:
            if item is Signal.PAUSED:
                self.answered_at.append(trio.current_time() - self.began)
                await self.push_transcript("Words", until=seconds)
            elif isinstance(item, bytes):
                self.levels.append(int.from_bytes(item[:2], "little"))
                seconds += len(item) / 2 / RATE
                await trio.sleep(len(item) / 2 / RATE / 1.25)


async def test_transcripts_are_on_time_again_after_a_stall():
    frames = [*turn(3), *sound(14, NOISE), *turn(1), *sound(3, NOISE), *turn(1), *sound(1, NOISE)]
    await run_frames(stt := Capped(), frames)
    late = [at - pause for at, pause in zip(stt.answered_at[1:], (18, 22), strict=True)]
    assert all(0 <= each < 0.5 for each in late)
    assert stt.levels.count(VOICE) == 50


async def test_new_settings_do_not_send_the_silence_again():
    frames = [*sound(5, 0), STTUpdateSettingsFrame({"language": "de"}), *turn(1), *sound(1, 0)]
    await run_frames(stt := Capped(), frames)
    assert 6 <= stt.answered_at[0] < 6.5


@pytest.mark.parametrize(
    ("frames", "level"),
    [
        ([*turn(3, NOISE + 1), *sound(3, NOISE)], NOISE + 1),
        ([*turn(1), *sound(3, NOISE), *sound(3, 200), *sound(3, NOISE)], 200),
        (sound(3, NOISE), NOISE),
    ],
    ids=["faint speech", "speech that detection missed", "no detection"],
)
async def test_nothing_that_may_be_speech_is_left_out(frames, level):
    await run_frames(stt := Capped(), [*frames, STTUpdateSettingsFrame({"language": "de"})])
    assert stt.levels.count(level) == 30
