"""An output that knows what the caller heard from the audio alone."""

import trio

from pipeflow.testing import speech
from pipeflow.testing.echo import EchoingLine
from pipeflow.testing.simulator.facts import Facts, words_of
from pipeflow.testing.transport import SimulatedOutput

BYTES_PER_SECOND = 2 * speech.SAMPLE_RATE


class Ear(SimulatedOutput):
    def __init__(self, facts: Facts, line: EchoingLine | None) -> None:
        super().__init__(line)
        self._facts = facts
        self._unfinished = b""

    async def write_audio(self, audio: bytes) -> None:
        starts = self._next_audio_starts()
        await super().write_audio(audio)
        carried, audio = len(self._unfinished), self._unfinished + audio
        end = 0
        for word, end in speech.words_and_ends(audio):
            heard_at = starts + (end - carried) / BYTES_PER_SECOND
            self._facts.heard += [(each, heard_at) for each in words_of(word)]
        self._unfinished = audio[end:][-2000:]

    async def clear_audio(self, unheard: float) -> None:
        self._fall_silent()
        await super().clear_audio(unheard)

    async def cleanup(self) -> None:
        self._fall_silent()
        await super().cleanup()

    def _fall_silent(self) -> None:
        now = trio.current_time()
        self._facts.heard = [each for each in self._facts.heard if each[1] <= now + 1e-6]
        self._unfinished = b""
