"""Times recall with a million stored turns, and prints a Markdown table.

With no argument it measures SQLite in a temporary folder. Given the URL of an empty PostgreSQL
database, it measures that, and leaves it full.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

import trio

from pipeflow.memory import MemoryStore, SQLiteStore, Turn

REGULAR = "+15550000000"
TURNS_PER_CALLER = 100
SAMPLES = 300

chance = random.Random(0)
# Both vocabularies follow Zipf's law, as speech does.
WORDS = [
    "".join(chance.choices("abcdefghilmnoprstu", k=2 + min(n // 20, 5))) for n in range(20_000)
]
HANZI = [chr(0x4E00 + n) for n in range(len(WORDS))]
ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def sentence(words: int = 10) -> str:
    return " ".join(chance.choices(WORDS, cum_weights=ZIPF, k=words))


def chinese() -> str:
    return "".join(chance.choices(HANZI, cum_weights=ZIPF, k=14))


def turns(count: int) -> list[Turn]:
    return [Turn("caller", sentence() if n % 10 else chinese()) for n in range(count)]


async def milliseconds(job: Awaitable[object]) -> float:
    began = time.perf_counter()
    await job
    return (time.perf_counter() - began) * 1000


def report(name: str, times: list[float]) -> None:
    slow = statistics.quantiles(times, n=100)[98]
    print(f"| {name} | {statistics.median(times):.1f} | {slow:.1f} |", flush=True)


async def measure(store: MemoryStore, total: int) -> None:
    """Half of the turns are one caller's. The other half are spread over many."""
    callers = [f"+1666{n:07}" for n in range(total // 2 // TURNS_PER_CALLER)]
    for caller in callers:
        await store.save(caller, turns(TURNS_PER_CALLER))
        await store.save(REGULAR, turns(TURNS_PER_CALLER))
    queries = {
        "a sentence": sentence,
        "the 10 commonest words": lambda: " ".join(WORDS[:10]),
        "100 words": lambda: sentence(100),
        "Chinese": chinese,
    }
    print(f"| ms, with {total:,} turns | Median | 99th percentile |\n| --- | --- | --- |")
    for who, pool in {f"{TURNS_PER_CALLER}": callers, f"{total // 2:,}": [REGULAR]}.items():
        for name, query in queries.items():
            jobs = (store.recall(chance.choice(pool), query()) for _ in range(SAMPLES))
            report(f"Caller with {who} turns, {name}", [await milliseconds(job) for job in jobs])
    jobs = (store.save(REGULAR, [turn]) for turn in turns(SAMPLES))
    report("Saving a turn", [await milliseconds(job) for job in jobs])
    jobs = (store.forget(caller) for caller in callers[:SAMPLES])
    report(f"Forgetting {TURNS_PER_CALLER} turns", [await milliseconds(job) for job in jobs])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("postgres", nargs="?")
    parser.add_argument("--turns", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store: MemoryStore = SQLiteStore(Path(folder, "memory.sqlite3"))
        if options.postgres:
            from pipeflow.memory.postgres import PostgresStore

            store = PostgresStore(options.postgres)
        async with store:
            await measure(store, options.turns)


trio.run(main)
