import itertools
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow.audio.convert import AudioConverter

RATES = [8000, 11025, 16000, 22050, 24000, 44100, 44101, 48000, 192000]
RATE_PAIRS = list(itertools.permutations(RATES, 2))


def pcm(values):
    return np.rint(values).astype("<i2").tobytes()


def samples(audio):
    return np.frombuffer(audio, "<i2").astype(int)


def tone(hertz, rate, seconds=0.2):
    return 30000 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def convert_whole(audio, source, target, source_channels=1, target_channels=1):
    converter = AudioConverter(target, target_channels)
    return converter.convert(audio, source, source_channels) + converter.flush()


def middle(values):
    return values[len(values) // 4 : -len(values) // 4]


def test_matching_format_returns_the_same_bytes():
    audio = pcm(tone(440, 16000))
    converter = AudioConverter(16000, 2)
    assert converter.convert(audio, 16000, 2) is audio
    assert converter.flush() == b""


@pytest.mark.parametrize(("source", "target"), RATE_PAIRS)
def test_tone_keeps_its_level_timing_and_length(source, target):
    hertz = 0.41 * min(source, target)
    output = samples(convert_whole(pcm(tone(hertz, source)), source, target))
    ideal = tone(hertz, target, len(output) / target)
    assert len(output) == math.ceil(round(source * 0.2) * target / source)
    assert np.abs(middle(output - ideal)).max() < 30


@pytest.mark.parametrize(("source", "target"), [(24000, 8000), (44100, 16000), (44101, 8000)])
@pytest.mark.parametrize("share", [0.505, 0.6, 1.2])
def test_tone_too_high_for_the_target_is_70_db_down(source, target, share):
    output = samples(convert_whole(pcm(tone(share * target, source)), source, target))
    assert np.abs(middle(output)).max() < 30000 * 10 ** (-70 / 20)


def test_no_more_than_4_ms_is_held_back():
    for source, target in RATE_PAIRS:
        converter = AudioConverter(target)
        converter.convert(pcm(tone(440, source, 0.02)), source, 1)
        assert 0 < len(samples(converter.flush())) / target < 0.0042


@given(
    rates=st.tuples(st.sampled_from(RATES), st.sampled_from(RATES)),
    channels=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    size=st.integers(0, 6000),
    cuts=st.lists(st.integers(0, 6000), max_size=12),
)
def test_chunking_never_changes_the_result(rates, channels, size, cuts):
    audio = np.random.default_rng(size).bytes(size)
    converter = AudioConverter(rates[1], channels[1])
    chunks = [audio[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    output = b"".join(converter.convert(chunk, rates[0], channels[0]) for chunk in chunks)
    assert output + converter.flush() == convert_whole(audio, *rates, *channels)


ANY_RATE = st.sampled_from(RATES) | st.integers(4000, 96_000)


@settings(max_examples=40)
@given(ANY_RATE, ANY_RATE, st.integers(0, 3000))
def test_any_rates_keep_the_duration_to_a_sample(source, target, count):
    output = samples(convert_whole(bytes(2 * count), source, target))
    assert abs(len(output) - count * target / source) <= 1
    assert not output.any()


@settings(max_examples=40)
@given(ANY_RATE, ANY_RATE, st.floats(0.01, 0.35))
def test_any_rates_keep_any_tone_that_both_can_carry(source, target, share):
    hertz = share * min(source, target)
    output = samples(convert_whole(pcm(tone(hertz, source)), source, target))
    expected = tone(hertz, target, len(output) / target)
    assert np.abs(middle(output - expected)).max() < 300  # 1% of the tone


def test_split_samples_are_carried_over():
    chunks = [np.random.default_rng(size).bytes(size) for size in (1001, 999, 1, 1199)]
    converter = AudioConverter(24000)
    pieces = [converter.convert(chunk, 24000, 1) for chunk in chunks]
    assert [len(piece) for piece in pieces] == [1000, 1000, 0, 1200]
    assert b"".join(pieces) == b"".join(chunks)


def test_overshoot_clips_and_does_not_wrap():
    output = samples(convert_whole(pcm([32767] * 400 + [-32768] * 400), 8000, 16000))
    assert output[:798].min() > 0 > output[800:].max()
    assert (output.min(), output.max()) == (-32768, 32767)


def test_channels_are_mixed_and_copied():
    assert AudioConverter(8000).convert(pcm([32767, 32767, 10, -30]), 8000, 2) == pcm([32767, -10])
    assert AudioConverter(8000, 2).convert(pcm([1, 2]), 8000, 1) == pcm([1, 1, 2, 2])
    assert AudioConverter(8000, 2).convert(pcm([1, 2, 6]), 8000, 3) == pcm([3, 3])


def test_stereo_channels_stay_apart():
    left, right = tone(440, 44100), tone(1000, 44100)
    output = samples(convert_whole(pcm(np.column_stack((left, right))), 44100, 16000, 2, 2))
    assert pcm(output[0::2]) == convert_whole(pcm(left), 44100, 16000)
    assert pcm(output[1::2]) == convert_whole(pcm(right), 44100, 16000)


def test_change_of_source_format_loses_nothing():
    parts = [(pcm(tone(440, rate)), rate) for rate in (24000, 16000, 8000)]
    converter = AudioConverter(16000)
    output = b"".join(converter.convert(audio, rate, 1) for audio, rate in parts)
    assert output + converter.flush() == b"".join(convert_whole(*part, 16000) for part in parts)


@pytest.mark.parametrize("end", [AudioConverter.flush, AudioConverter.reset])
def test_nothing_of_an_ended_stream_reaches_the_next(end):
    converter = AudioConverter(8000)
    converter.convert(pcm(tone(440, 24000)) + b"\x7f", 24000, 1)
    end(converter)
    assert converter.convert(bytes(600), 24000, 1) + converter.flush() == bytes(200)


def test_odd_rates_take_little_memory():
    audio = pcm(tone(440, 191999, 1))
    tracemalloc.start()
    try:
        convert_whole(audio, 191999, 48001)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40e6


@pytest.mark.parametrize(
    ("rate", "channels", "cause"),
    [(0, 1, "sample_rate"), (10**9, 1, "sample_rate"), (8000, 0, "num_channels")],
)
def test_impossible_format_is_refused(rate, channels, cause):
    with pytest.raises(ValueError, match=cause):
        AudioConverter(rate, channels)
    with pytest.raises(ValueError, match=cause):
        AudioConverter(8000).convert(b"", rate, channels)
