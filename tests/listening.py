"""A streaming recogniser of the test kit's speech, with faults, and frames that speak to it."""

import trio

from pipeflow import InputAudioRawFrame, UserStartedSpeakingFrame, UserStoppedSpeakingFrame
from pipeflow.services.stt import Signal, STTService
from pipeflow.testing import Pause, speech


def speaking(text):
    frames = [UserStartedSpeakingFrame()]
    for word in speech.words_of(text):
        frames += [InputAudioRawFrame(speech.sound_of(word, 0.5), speech.SAMPLE_RATE), Pause(0.5)]
    return [*frames, UserStoppedSpeakingFrame()]


class Listener(STTService):
    """`faults` maps the count of words read so far to "drop" or "stall"."""

    takes_signals = True
    setting_names = ("language",)

    def __init__(self, faults=None, always=None, **options):
        super().__init__(sample_rate=speech.SAMPLE_RATE, **options)
        self.faults, self.always = dict(faults or {}), always
        self.connections = self.words_read = 0
        self.languages = []

    async def recognize(self, audio):
        self.connections += 1
        self.languages.append(self.language)
        self.seconds_read, heard = 0, bytearray()
        async for item in audio:
            if item is Signal.PAUSED:
                await self.push_transcript(speech.words_in(heard), until=self.seconds_read)
                heard.clear()
            elif isinstance(item, bytes):
                heard += item
                self.seconds_read += len(item) / 2 / self.sample_rate
                self.words_read += bool(speech.words_in(item))
                fault = self.faults.pop(self.words_read, self.always)
                if fault == "drop":
                    raise ConnectionError
                if fault == "stall":
                    await trio.sleep_forever()
        await self.push_transcript(speech.words_in(heard))
