"""Real speech from Piper, and what rooms and lines do to it. Samples are at 16-bit scale."""

from functools import cache

import numpy as np
import trio

from pipeflow.audio.convert import AudioConverter
from pipeflow.audio.pcm import FULL_SCALE, to_pcm, to_samples
from pipeflow.services.local.models import PiperVoice

RATE = 8000
BOT, PERSON = "en_US-ljspeech-medium", "en_US-john-medium"


def resampled(samples, source, target):
    converter = AudioConverter(target)
    return to_samples(converter.convert(to_pcm(samples), source, 1) + converter.flush())


def at(decibels, samples):
    return samples * (FULL_SCALE * 10 ** (decibels / 20) / samples.std())


@cache
def spoken(text, voice=BOT, rate=RATE):
    """At -22 dBFS. It runs trio, so call it from a plain test or a thread."""

    async def speak():
        piper = await PiperVoice.load(voice)
        pieces = [each async for each in piper.synthesize(text, repeatable=True)]
        return resampled(to_samples(b"".join(pieces)), piper.sample_rate, rate)

    return at(-22, trio.run(speak))


def hiss(decibels, size, seed=0):
    return at(decibels, np.random.default_rng(seed).normal(size=size))


def room(ring, reflected, rate=RATE):
    """An impulse response that falls by 60 dB in `ring` s. `reflected` is relative to direct."""
    times = np.arange(round(ring * rate)) / rate
    response = np.random.default_rng(7).normal(size=len(times)) * 10 ** (-3 * times / ring)
    response *= np.sqrt(reflected) / np.linalg.norm(response)
    response[0] = 1
    return response / np.linalg.norm(response)


def across_the_room(decibels, samples, rate=RATE):
    return at(decibels, np.convolve(samples, room(0.45, 2.5, rate)))


def mixed(seconds, *sounds, rate=RATE):
    """Each sound is (when it begins, samples), over the noise of a quiet line."""
    track = hiss(-70, round(seconds * rate))
    for start, samples in sounds:
        stretch = track[round(start * rate) :][: len(samples)]
        stretch += samples[: len(stretch)]
    return track
