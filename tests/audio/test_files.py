import random
import shutil
import struct
import subprocess
import tracemalloc
import wave
from contextlib import closing

import numpy as np
import pytest
import soundfile

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.files import AudioFileError, AudioFileReader, WavWriter


@pytest.fixture
def encode(jfk, tmp_path):
    """Encodes the speech sample with ffmpeg, into a file or through a pipe."""
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")

    def encode(name, options="", *, piped=False):
        path = tmp_path / name
        output = ["-f", path.suffix[1:], "-"] if piped else [path]
        command = ["ffmpeg", "-nostdin", "-v", "error", "-i", jfk, *options.split(), *output]
        written = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        if piped:
            path.write_bytes(written)
        return path

    return encode


def read_all(path, seconds=0.02):
    """The file's samples, as 16 kHz mono."""
    converter = AudioConverter(16000)
    with closing(AudioFileReader(path)) as reader:
        blocks = iter(lambda: reader.read(seconds), b"")
        pieces = [converter.convert(b, reader.sample_rate, reader.num_channels) for b in blocks]
    return np.frombuffer(b"".join(pieces) + converter.flush(), "<i2").astype(int)


def read_wav(path):
    with wave.open(str(path)) as wav:
        return wav.getframerate(), wav.getnchannels(), wav.readframes(wav.getnframes())


def assert_refused(path, cause):
    with pytest.raises(AudioFileError, match=cause) as raised:
        read_all(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)


def test_plain_wav_is_read_exactly_in_blocks_of_the_size_asked(jfk):
    with closing(AudioFileReader(jfk)) as reader:
        blocks = [reader.read(4) for _ in range(5)]
    assert [len(block) for block in blocks] == [128000, 128000, 96000, 0, 0]
    assert (reader.sample_rate, reader.num_channels, b"".join(blocks)) == read_wav(jfk)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("8.wav", "-c:a pcm_u8"),
        ("24.wav", "-c:a pcm_s24le -ar 96000"),
        ("32.wav", "-c:a pcm_s32le -ar 22050"),
        ("float.wav", "-c:a pcm_f32le -ar 44100 -ac 2"),
        ("mulaw.wav", "-c:a pcm_mulaw -ar 8000"),
        ("odd-rate.flac", "-ar 12345 -ac 2"),
        ("vorbis.ogg", "-c:a libvorbis -ar 44100 -ac 2"),
        ("opus.ogg", "-c:a libopus -ar 48000"),
        ("mono.mp3", ""),
        ("stereo.mp3", "-ar 44100 -ac 2 -q:a 4"),
    ],
)
def test_every_format_gives_the_same_speech(encode, jfk, name, options, capfd):
    path = encode(name, options)
    decoded, original = read_all(path), read_all(jfk)
    assert len(decoded) == pytest.approx(len(original), abs=2)
    # ffmpeg lowers mono by 3 dB when it makes stereo.
    gain = 0.5**0.5 if "-ac 2" in options else 1
    assert np.std(decoded[: len(original)] / gain - original) < 0.15 * np.std(original)
    assert np.abs(decoded - read_all(path, seconds=60)).max() <= 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [".wav", ".raw", ""])
def test_content_decides_the_format(encode, suffix):
    path = encode("speech.mp3")
    expected = read_all(path)
    assert np.array_equal(read_all(path.rename(path.with_suffix(suffix))), expected)


@pytest.mark.parametrize("name", ["piped.wav", "piped.flac"])
def test_file_written_through_a_pipe_is_read_whole(encode, jfk, name):
    assert np.array_equal(read_all(encode(name, piped=True)), read_all(jfk))


@pytest.mark.parametrize("options", ["", "-q:a 4", "-q:a 4 -id3v2_version 0"])
def test_mp3_that_states_no_length_is_read_whole(encode, options, capfd):
    # Starting in mid-word gives the first frame a high bit rate.
    path = encode("piped.mp3", f"-ss 0.5 -ar 44100 {options}", piped=True)
    assert len(read_all(path)) / 16000 == pytest.approx(10.5, abs=0.1)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("riff_size", "data_size"),
    [(0, 0), (36, 0), *((n, n) for n in (0x7FFF0000, 0x7FFFF000, 2**31 - 1, 2**31, 2**32 - 1))],
)
def test_wav_with_placeholder_sizes_is_read_whole(jfk, tmp_path, riff_size, data_size):
    path = tmp_path / "streamed.wav"
    soundfile.write(path, read_all(jfk).astype("int16"), 16000)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 4, riff_size)
    struct.pack_into("<I", content, 40, data_size)
    path.write_bytes(content)
    assert np.array_equal(read_all(path), read_all(jfk))


def test_floats_out_of_range_are_clipped(tmp_path):
    path = tmp_path / "loud.wav"
    soundfile.write(path, np.array([0.5, 1, 1e38, -np.inf, np.nan]), 16000, "FLOAT")
    assert list(read_all(path)) == [16384, 32767, 32767, -32768, 0]


def test_long_file_is_never_loaded_whole(tmp_path):
    path = tmp_path / "long.wav"
    soundfile.write(path, np.ones(5_000_000, "int16"), 16000)
    tracemalloc.start()
    try:
        with closing(AudioFileReader(path)) as reader:
            size = sum(map(len, iter(lambda: reader.read(1), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 10_000_000
    assert peak < 1_000_000


def test_missing_file_and_directory_are_refused(tmp_path):
    assert_refused(tmp_path / "missing.wav", "No such file")
    assert_refused(tmp_path, "Is a directory")


@pytest.mark.parametrize("name", ["x.wav", "x.mp3", "x.au"])
@pytest.mark.parametrize(("content", "cause"), [(b"", "is empty"), (b"Dear Sir" * 500, "not WAV")])
def test_file_that_is_not_audio_is_refused_quietly(tmp_path, name, content, cause, capfd):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)
    assert capfd.readouterr().err == ""


def test_file_without_samples_is_refused_on_opening(tmp_path):
    path = tmp_path / "blank.wav"
    WavWriter(path, 16000, 1).close()
    with pytest.raises(AudioFileError, match="no samples"):
        AudioFileReader(path)


@pytest.mark.parametrize("name", ["x.flac", "x.ogg", "x.opus", "x.mp3"])
def test_damage_midway_is_reported(encode, name):
    path = encode(name)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(random.Random(0).randbytes(5000))
    assert_refused(path, "the audio is damaged")


@pytest.mark.parametrize("name", ["x.flac", "x.mp3"])
def test_file_cut_short_of_its_stated_length_is_reported(encode, name):
    path = encode(name)
    path.write_bytes(path.read_bytes()[:20000])
    assert_refused(path, "the audio is damaged")


@pytest.mark.parametrize("kept", [20_000, -100])
@pytest.mark.parametrize(
    ("name", "options"),
    [("x.wav", ""), ("x.wav", "-c:a pcm_mulaw -rf64 always"), ("x.ogg", ""), ("x.opus", "")],
)
def test_truncated_wav_or_ogg_is_refused(encode, jfk, name, options, kept):
    path = encode(name, options)
    assert len(read_all(path)) == pytest.approx(len(read_all(jfk)), abs=2)
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(path, "cut short")


def test_ogg_needs_its_last_page_and_may_have_a_tag_after_it(encode, jfk):
    whole = (path := encode("x.ogg", piped=True)).read_bytes()
    path.write_bytes(whole + b"TAG" + bytes(125))
    assert len(read_all(path)) == len(read_all(jfk))
    for extra in 0, 3, 10:
        path.write_bytes(whole[: whole.rindex(b"OggS") + extra])
        assert_refused(path, "cut short")


def test_wav_is_valid_after_every_write(tmp_path):
    path = tmp_path / "out.wav"
    with closing(WavWriter(path, 24000, 2)) as writer:
        assert read_wav(path) == (24000, 2, b"")
        for chunk, stored in (b"abcd", b"abcd"), (b"efg", b"abcd"), (b"hij", b"abcdefgh"):
            writer.write(chunk)
            assert read_wav(path) == (24000, 2, stored)
    assert path.stat().st_size == 44 + 8


def test_unwritable_path_is_refused(tmp_path):
    with pytest.raises(AudioFileError, match=r"Cannot write .*out\.wav: No such file"):
        WavWriter(tmp_path / "missing" / "out.wav", 16000, 1)
    with pytest.raises(AudioFileError, match="Is a directory"):
        WavWriter(tmp_path, 16000, 1)
