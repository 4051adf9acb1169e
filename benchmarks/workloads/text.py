"""Sentence splitting with no pipeline, and a TTS service whose provider answers at once."""

import time
from collections.abc import AsyncIterator
from functools import partial
from itertools import cycle, islice
from typing import Any

from benchmarks.workloads.aggregators import call, per_turn
from benchmarks.workloads.harness import Flag, Workload, is_pipecat, lib, load

load(
    pipeflow=("services.tts",),
    pipecat=("services.tts_service", "utils.text.simple_text_aggregator"),
)

PROSE = (
    "Thanks for waiting, I have your booking in front of me now.",
    "Your flight leaves Lisbon on Friday at 7:45 and gets in a little after noon.",
    "Would you like me to add a checked bag?",
    "It costs $38.50 each way, and you can pay with the card that we have on file.",
    "I see that Mr. Okafor is travelling with you, so I have put you in the same row.",
    "Great!",
    "You should get a confirmation by email within a few minutes.",
    "If it doesn't arrive, look in your spam folder, or call us back and we'll send it again.",
)
WORDS = 4000
SOUND = bytes(9600)  # 0.2 s


def pieces(text: str) -> list[str]:
    return [" " + word for word in text.split()]


async def splitting(text: str, length: int) -> float:
    """Seconds for each word of a response, given a word at a time."""
    response, repeats = list(islice(cycle(pieces(text)), length)), max(WORDS // length, 1)
    aggregator, units, began = lib.SimpleTextAggregator(), [], time.process_time()
    for _ in range(repeats):
        for word in response:
            async for unit in aggregator.aggregate(word):
                units.append(unit)
        units.append(await aggregator.flush())
    seconds = time.process_time() - began
    assert sum(len(unit.text.split()) for unit in units if unit) == length * repeats
    return seconds / (length * repeats)


class Voice(lib.TTSService):
    """Ten pieces of audio for each sentence."""

    sentences = 0

    async def synthesize(self, text: str) -> AsyncIterator[bytes]:
        self.sentences += 1
        for _ in range(10):
            yield SOUND

    async def run_tts(self, text: str, context_id: str) -> AsyncIterator[Any]:
        async for audio in self.synthesize(text):
            yield lib.TTSAudioRawFrame(audio, 24_000, 1, context_id=context_id)


async def speaking(sentences: int) -> float:
    options = {"push_start_frame": True, "push_stop_frames": True} if is_pipecat else {}
    voice, replies = Voice(sample_rate=24_000, **options), 80 // sentences
    said = pieces(" ".join(islice(cycle(PROSE), sentences)))
    async with call([voice]) as caller:

        async def reply() -> None:
            text = map(lib.LLMTextFrame, said)
            frames = [lib.LLMFullResponseStartFrame(), *text, lib.LLMFullResponseEndFrame(), Flag()]
            await caller.tally.after(caller.push_all(*frames), Flag)

        seconds = await per_turn(reply, replies)
        assert caller.tally.counts[lib.TTSAudioRawFrame] == 10 * voice.sentences == 800
    return seconds / sentences


UNBROKEN = " ".join(PROSE).lower().translate(str.maketrans("", "", ".!?"))

WORKLOADS = [
    Workload("Splitting prose", "word, of {}", (100, 1000), partial(splitting, " ".join(PROSE))),
    Workload(
        "Splitting text with no stop", "word, of {}", (400, 4000), partial(splitting, UNBROKEN)
    ),
    Workload("`TTSService`", "sentence, of {}", (4, 40), speaking),
]
