"""Frames through ten stages, opening and closing them, and the import."""

import time
from typing import Any

from benchmarks.workloads import bare
from benchmarks.workloads.harness import Relay, Workload, cost, import_time, lib, running


def relays(stages: int = 10) -> list[Any]:
    return [Relay() for _ in range(stages - 1)]  # `running` adds the last


def text(frames: int) -> list[Any]:
    return [lib.TextFrame("word ") for _ in range(frames)]


def sound() -> list[Any]:
    return [lib.InputAudioRawFrame(audio=bytes(640), sample_rate=16000, num_channels=1)]


async def burst(frames: int) -> float:
    return await cost(relays, lambda: text(frames), 5000 // frames)


async def one_at_a_time(stages: int) -> float:
    return await cost(lambda: relays(stages), lambda: text(1), 20_000 // stages)


async def many_pipelines(pipelines: int) -> float:
    return await cost(relays, sound, 5000 // pipelines, pipelines)


async def open_and_close(stages: int) -> float:
    count, began = 500 // stages, time.process_time()
    for _ in range(count):
        async with running(relays(stages)):
            pass
    return (time.process_time() - began) / count


async def importing(_: int) -> float:
    return import_time


WORKLOADS = [
    Workload("Burst through ten stages", "frame, of {}", (500, 5000), burst),
    Workload("One frame at a time", "frame, {} stages", (10, 100), one_at_a_time),
    Workload(
        "One item at a time, on bare trio", "item, {} tasks", (10, 100), bare.one_at_a_time, False
    ),
    Workload("Audio through ten stages", "frame, {} pipelines", (10, 100), many_pipelines),
    Workload("Open and close", "pipeline, {} stages", (10, 100), open_and_close),
    Workload(
        "Open and close, on bare trio", "nursery, {} tasks", (10, 100), bare.open_and_close, False
    ),
    Workload("Import", "process", (1,), importing),
]
