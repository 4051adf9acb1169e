import wave

import numpy as np
import pytest
import trio
from lines import FakeLine

from pipeflow import UserStoppedSpeakingFrame
from pipeflow.audio import mulaw
from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.path import AudioPath
from pipeflow.audio.silero import SileroVAD
from pipeflow.audio.vad import VAD
from pipeflow.server.sockets import BEAT
from pipeflow.testing import Pause, run_frames
from pipeflow.transports.base import CallInfo
from pipeflow.transports.remote import RemoteTransport


def speech(jfk, rate, gain, noise, seed):
    with wave.open(str(jfk)) as file:
        pcm = AudioConverter(rate).convert(file.readframes(16000 * 6), 16000, 1)
    samples = np.frombuffer(pcm, "<i2")[seed * 100 :] * gain
    samples += np.random.default_rng(seed).normal(0, noise, len(samples))
    return samples.clip(-32768, 32767).astype("<i2").tobytes()


class Listener:
    def __init__(self, vad):
        self.audio, self.changes, self.errors = b"", [], []
        self.path = AudioPath(vad, self.deliver, lambda _, error: self.errors.append(error))
        vad.load()
        self.path.start()

    def deliver(self, audio, changes):
        self.audio += audio
        self.changes += [(started, len(self.audio)) for started in changes]


@pytest.mark.parametrize("rate", [8000, 16000])
async def test_a_batch_decides_as_each_call_would_alone(jfk, rate, autojump_clock):
    kinds = [(1.0, 0), (0.05, 0), (1.0, 1500), (0.2, 400), (0.0, 300)]
    calls = [speech(jfk, rate, *kind, seed) for seed, kind in enumerate(kinds)]
    listeners, packet, window = (
        [Listener(SileroVAD()) for _ in calls],
        rate // 25,
        rate * 64 // 1000,
    )
    for start in range(0, len(calls[0]), packet):
        for listener, audio in zip(listeners, calls, strict=True):
            listener.path.add(audio[start : start + packet], rate)
        await trio.sleep(0.02)
    for listener, audio in zip(listeners, calls, strict=True):
        listener.path.flush()
        alone = SileroVAD()
        expected = [
            (started, start + window)
            for start in range(0, len(audio), window)
            for started in alone.feed(audio[start : start + window], rate, 1)
        ]
        assert (listener.changes, listener.audio) == (expected, audio)
    assert [bool(each.changes) for each in listeners] == [True] * 4 + [False]


class Constant(VAD):
    def __init__(self, score):
        super().__init__()
        self._score = score

    def speech_probability(self, window, sample_rate):
        return 1 / self._score


async def test_a_burst_or_a_broken_detector_holds_up_no_other_call(autojump_clock):
    burst, broken, other = listeners = [Listener(Constant(each)) for each in (1, 0, 1)]
    for listener, size in zip(listeners, (320_000, 512, 1536), strict=True):
        listener.path.add(bytes(size), 8000)
    await trio.sleep(0.01)
    assert (len(other.audio), len(broken.errors), len(burst.audio) < 5000) == (1536, 1, True)
    await trio.sleep(3)
    assert len(burst.audio) == 320_000 - 512  # the odd window waits for its pair, or a flush
    burst.path.flush()
    assert len(burst.audio) == 320_000


async def test_polling_and_batching_delay_a_decision_by_20_ms_at_most(autojump_clock):
    delays = []

    async def call(begins):
        def deliver(audio, changes):
            delays.extend(trio.current_time() - read_at for _ in changes)

        path = AudioPath(Constant(1), deliver, pytest.fail)
        path.start()
        await trio.sleep(begins)
        for _ in range(3):  # the third window starts the speech
            read_at = trio.current_time()
            path.add(bytes(512), 8000)
            await trio.sleep(0.032)

    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(call, number * 0.0007)
    assert len(delays) == 50
    assert 0 < max(delays) <= 0.02 - BEAT  # a packet may have waited that long to be read


def test_mu_law_agrees_with_libsndfile(tmp_path):
    import soundfile

    codes, options = bytes(range(256)), {"format": "RAW", "subtype": "ULAW", "samplerate": 8000}
    (path := tmp_path / "codes").write_bytes(codes)
    samples, _ = soundfile.read(path, dtype="int16", channels=1, **options)
    assert mulaw.decode(codes) == samples.tobytes()
    assert mulaw.decode(mulaw.encode(samples.tobytes())) == samples.tobytes()
    every = np.arange(-32768, 32768).astype("<i2")
    again = np.frombuffer(mulaw.decode(mulaw.encode(every.tobytes())), "<i2")
    assert np.all(np.abs(again - every.astype(int)) <= np.abs(every.astype(int)) / 30 + 5)


async def test_audio_that_stops_in_the_middle_of_speech_ends_it(jfk, autojump_clock):
    options = {"sample_rate": 8000, "chunk": 1, "lead": 1}
    transport = RemoteTransport(FakeLine(), CallInfo(), SileroVAD(), **options)
    with wave.open(str(jfk)) as file:
        transport.hear(file.readframes(16000), 16000)
    run = await run_frames(transport.input(), [Pause(9)])
    assert run.downstream.times_of(UserStoppedSpeakingFrame) == [pytest.approx(2, abs=0.1)]
