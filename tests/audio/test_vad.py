import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeflow.audio.vad import VAD


class LevelVAD(VAD):
    """Takes a window's level as its probability, so that a test can spell out the scores."""

    def speech_probability(self, window, sample_rate):
        self.last_window = (len(window), sample_rate)
        return float(window.mean())


def windows(*levels, size=512):
    return (np.repeat(levels, size) * 32767).astype("<i2").tobytes()


def changes_by_window(vad, levels):
    return {i: c for i, level in enumerate(levels) for c in vad.feed(windows(level), 16000, 1)}


def test_speech_starts_and_stops_after_the_set_times():
    vad = LevelVAD(start_after=0.064, stop_after=0.1)
    assert changes_by_window(vad, [0, 1, 1, 1, 0, 0, 0, 0, 0]) == {2: True, 6: False}


def test_zero_delays_follow_each_window():
    vad = LevelVAD(start_after=0, stop_after=0)
    assert changes_by_window(vad, [0, 1, 1, 0, 0]) == {1: True, 3: False}


def test_brief_sounds_and_brief_gaps_change_nothing():
    vad = LevelVAD()
    assert vad.feed(windows(*[1, 1, 0] * 5), 16000, 1) == []
    assert vad.feed(windows(1, 1, 1, *[0, 0, 0, 0, 0, 1] * 5), 16000, 1) == [True]
    assert vad.speaking


def test_score_just_under_the_threshold_keeps_speech_but_starts_none():
    levels = [0.7] * 10 + [0.9] * 3 + [0.7] * 10 + [0.5] * 7
    assert changes_by_window(LevelVAD(threshold=0.8), levels) == {12: True, 28: False}


@given(size=st.integers(50, 70000))
def test_chunking_never_changes_the_result(size):
    audio = windows(*([1] * 3 + [0] * 7) * 3)
    vad = LevelVAD()
    chunks = [audio[i : i + size] for i in range(0, len(audio), size)]
    assert [c for chunk in chunks for c in vad.feed(chunk, 16000, 1)] == [True, False] * 3


def test_only_8_khz_input_is_scored_at_8_khz():
    vad = LevelVAD()
    for rate, window in (8000, (256, 8000)), (44100, (512, 16000)), (11025, (512, 16000)):
        audio = windows(1, 0, size=rate)
        assert vad.feed(audio, rate, 2) == [True, False]
        assert vad.last_window == window


def test_reset_forgets_speech_and_the_progress_towards_it():
    vad = LevelVAD()
    assert vad.feed(windows(1, 1, 1), 16000, 1) == [True]
    vad.reset()
    assert not vad.speaking
    vad.feed(windows(1, 1, 1)[:-2], 16000, 1)
    vad.reset()
    assert vad.feed(windows(1, 1, 1)[:-2], 16000, 1) == []


@pytest.mark.parametrize(
    ("name", "value"), [("threshold", 50), ("start_after", -1), ("stop_after", float("nan"))]
)
def test_impossible_setting_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        LevelVAD(**{name: value})


def test_base_class_does_not_need_onnxruntime():
    code = "import sys, pipeflow.audio.vad; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
