import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from wheels import from_wheel

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import to_pcm
from pipeflow.audio.silero import BUNDLED_MODEL, SileroVAD

RATE = 16000
SECOND = np.arange(RATE) / RATE
SILENCE = np.zeros(RATE)
# Where the level of jfk.wav rises after a pause, in seconds.
ONSETS = [0.32, 3.28, 5.41, 8.19]


def noise(level, size):
    return np.random.default_rng(0).normal(0, level, size)


def sine(hertz):
    return 8000 * np.sin(2 * np.pi * hertz * SECOND)


@pytest.fixture
def speech(jfk):
    return soundfile.read(jfk)[0] * 32768


def listen(*parts, rate=RATE, channels=1, vad=None):
    """The times at which speech started, and those at which it stopped."""
    vad = vad or SileroVAD()
    audio = AudioConverter(rate, channels).convert(to_pcm(np.concatenate(parts)), RATE, 1)
    step = rate // 100 * channels * 2
    times = {True: [], False: []}
    for number, start in enumerate(range(0, len(audio), step), 1):
        for change in vad.feed(audio[start : start + step], rate, channels):
            times[change].append(number / 100)
    return times[True], times[False]


def starts_within(lag, onsets, starts):
    return all(any(0 < start - onset < lag for start in starts) for onset in onsets)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (44100, 2)])
def test_each_phrase_starts_promptly_and_stops(speech, rate, channels):
    starts, stops = listen(speech, SILENCE, rate=rate, channels=channels)
    assert len(starts) == 5  # he pauses for 0.2 s between "ask" and "not"
    assert starts_within(0.15, ONSETS, starts)
    assert stops == pytest.approx([2.4, 4.0, 4.6, 7.8, 10.7], abs=0.15)


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize(("gain", "noise_share"), [(0.01, 0), (1, 1)], ids=["quiet", "noisy"])
def test_quiet_or_noisy_speech_is_heard(speech, rate, gain, noise_share):
    audio = speech * gain + noise(speech.std() * noise_share, len(speech))
    starts, stops = listen(audio, SILENCE, rate=rate)
    assert starts_within(0.3, ONSETS, starts)
    assert len(stops) == len(starts)


def test_quiet_speech_is_heard_after_minutes_of_silence(speech):
    starts, _ = listen(np.zeros(120 * RATE), speech / 10, rate=8000)
    assert starts_within(0.3, [120 + onset for onset in ONSETS], starts)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_quick_no_is_heard(tmp_path, rate):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    subprocess.run(["espeak-ng", "-s", "300", "-w", tmp_path / "no.wav", "no"], check=True)
    word, word_rate = soundfile.read(tmp_path / "no.wav", dtype="int16")
    word = np.frombuffer(AudioConverter(RATE).convert(word.tobytes(), word_rate, 1), "<i2")
    starts, stops = listen(SILENCE, word, SILENCE, rate=rate)
    assert len(starts) == len(stops) == 1


OTHER_SOUNDS = {
    "silence": SILENCE,
    "click": np.full(4, 30000),
    "knock": sine(200) * np.exp(-60 * SECOND),
    "noise": noise(5000, 3 * RATE),
    "tone": sine(440),
    "keypad": sine(697) + sine(1209),
}


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize("sound", OTHER_SOUNDS)
def test_other_sounds_are_not_speech(sound, rate):
    assert listen(SILENCE, OTHER_SOUNDS[sound], SILENCE, rate=rate) == ([], [])


def test_longer_stop_after_bridges_the_pauses(speech):
    starts, stops = listen(speech, SILENCE, SILENCE, vad=SileroVAD(stop_after=1.5))
    assert len(starts) == len(stops) == 1


def test_instances_share_no_state_and_reset_clears_it(speech):
    def scores(vad, meanwhile=lambda: None):
        for window in (speech[: 40 * 512] / 32768).astype("float32").reshape(40, 512):
            meanwhile()
            yield vad.speech_probability(window, RATE)

    vad, other = SileroVAD(), SileroVAD()
    alone = list(scores(vad))
    vad.reset()
    assert list(scores(vad, lambda: other.feed(to_pcm(noise(5000, 512)), RATE, 1))) == alone


def test_rate_may_change_in_mid_call(speech):
    vad = SileroVAD()
    for rate in 16000, 8000, 48000:
        starts, _ = listen(speech, SILENCE, rate=rate, vad=vad)
        assert starts_within(0.3, ONSETS, starts)


def test_named_model_is_loaded_once_for_all_calls(speech, tmp_path):
    model = shutil.copy(BUNDLED_MODEL, tmp_path / "copy.onnx")
    vads = [SileroVAD(model=model) for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(SileroVAD.load, vads))
    assert len({id(vad._session) for vad in vads}) == 1
    assert listen(speech, vad=vads[0]) == listen(speech)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_the_rewired_model_scores_a_batch_as_the_makers_file_scores_each_call(speech, rate):
    sha256 = "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"
    original = from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", sha256)
    assert original.read_bytes() != BUNDLED_MODEL.read_bytes()
    calls = [speech, speech / 100, speech + noise(speech.std(), len(speech))]
    size = rate * 32 // 1000
    windows = np.stack(calls)[:, :: RATE // rate][:, : 340 * size] / 32768
    windows = windows.astype(np.float32).reshape(len(calls), -1, size)
    batch = [SileroVAD() for _ in calls]
    ours = np.transpose([SileroVAD.score(batch, each, rate) for each in windows.swapaxes(0, 1)])
    for call, scores in zip(windows, ours, strict=True):
        alone = SileroVAD(model=original)
        expected = np.array([alone.speech_probability(window, rate) for window in call])
        assert scores == pytest.approx(expected, abs=1e-4)
        assert list(scores >= 0.5) == list(expected >= 0.5)
        assert min(scores) < 0.5 < max(scores)


def test_bad_model_is_named(tmp_path, jfk):
    with pytest.raises(FileNotFoundError, match=r"missing\.onnx"):
        SileroVAD(model=tmp_path / "missing.onnx").load()
    with pytest.raises(ValueError, match=r"jfk\.wav is not an ONNX model"):
        SileroVAD(model=jfk).load()
