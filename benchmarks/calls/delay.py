"""How long a caller waits for a reply when the services are as slow as good hosted ones."""

from statistics import median

from attrs import frozen

from benchmarks.calls.scripted import (
    FIRST_AUDIO_TAKES,
    FIRST_TOKEN_TAKES,
    NEXT_TOKEN_TAKES,
    REPLY,
    STT_TAKES,
)
from benchmarks.calls.trial import Setup, run_trial
from benchmarks.tables import table

CALLS = 9
# The silence after which both libraries' voice detection reports a pause.
PAUSE = 0.2
FIRST_SENTENCE_TOKENS = len(REPLY.partition(".")[0].split())


@frozen
class Delay:
    """Median seconds from the phrase's end to the first audio. `floor` is the services' own."""

    name: str
    floor: float
    ours: float
    theirs: float


def delays() -> list[Delay]:
    return [
        _measure("TTS takes sentences", ("slow",), FIRST_SENTENCE_TOKENS),
        _measure("TTS takes words", ("slow", "words"), 1),
    ]


def _measure(name: str, options: tuple[str, ...], tokens_awaited: int) -> Delay:
    services = STT_TAKES + FIRST_TOKEN_TAKES + FIRST_AUDIO_TAKES
    trials = [run_trial(Setup(each, options=options), CALLS) for each in ("pipeflow", "pipecat")]
    if not all(each.replies_are_whole for each in trials):
        raise RuntimeError("a phrase did not get its whole reply")
    floor = PAUSE + services + (tokens_awaited - 1) * NEXT_TOKEN_TAKES
    return Delay(name, floor, *(median(each.delays) for each in trials))


def delay_table(rows: list[Delay]) -> str:
    def cells(row: Delay) -> list[str]:
        return [row.name, *(f"{each:.2f} s" for each in (row.floor, row.ours, row.theirs))]

    return table(["Reply delay", "Floor", "pipeflow", "Pipecat"], map(cells, rows))
