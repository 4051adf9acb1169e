"""Speech as one beep a word, which can still be counted after resampling or a lossy codec."""

import numpy as np

from pipeflow.services.tts import TTSService, WordTiming

RATE, SOUND, GAP = 24000, 0.12, 0.08


def tone(seconds, rate):
    return (
        (8000 * np.sin(np.arange(seconds * rate) * 2 * np.pi * 440 / rate)).astype("<i2").tobytes()
    )


def count_tones(samples, rate):
    loud = np.flatnonzero(samples > 2000)
    return int(np.sum(np.diff(loud, prepend=-rate) > rate * GAP / 2))


class ToneTTS(TTSService):
    def __init__(self):
        super().__init__(sample_rate=RATE)

    async def synthesize(self, text):
        words = text.split()
        for index, word in enumerate(words):
            yield WordTiming(word, index * (SOUND + GAP) + SOUND)
        yield (tone(SOUND, RATE) + bytes(2 * round(GAP * RATE))) * len(words)
