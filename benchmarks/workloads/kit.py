"""The test kit: a sequence of frames, a simulated call, its replay, and the simulator."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from benchmarks.workloads.harness import REPLY, Relay, Workload, is_pipecat, lib, load, tokens

load(pipeflow=("testing", "observers.frames"), pipecat=("tests.utils",))

TESTS = 20


async def sequence(frames: int) -> float:
    """Seconds for a test that sends `frames` through one stage, and checks their types."""
    expected, began = [lib.LLMTextFrame] * frames, time.process_time()
    for _ in range(TESTS):
        if is_pipecat:
            await lib.run_test(
                Relay(), frames_to_send=tokens(frames), expected_down_frames=expected
            )
        else:
            lib.assert_frames((await lib.run_frames(Relay(), tokens(frames))).downstream, expected)
    return (time.process_time() - began) / TESTS


async def agent(transport: Any, *observers: Any) -> None:
    turns = lib.LLMContextAggregatorPair()
    services = [lib.ScriptedSTT(), turns.user, lib.ScriptedLLM(lambda _: REPLY), lib.ScriptedTTS()]
    stages = [transport.input(), *services, transport.output(), turns.assistant]
    async with lib.open_pipeline(stages, observers=observers) as pipeline:
        await pipeline.wait()


def questions(turns: int) -> list[str]:
    return [f"Is there an appointment in week {week}?" for week in range(turns)]


async def per_turn(run: Callable[[], Awaitable[Any]], turns: int) -> float:
    began = time.process_time()
    call = await run()
    assert call.heard == [REPLY.strip()] * turns
    return (time.process_time() - began) / turns


async def simulated(turns: int) -> float:
    return await per_turn(partial(lib.simulate_call, agent, questions(turns)), turns)


async def replayed(turns: int) -> float:
    with TemporaryDirectory() as folder:
        recorder = lib.FrameRecorder(Path(folder, "call.jsonl"))
        await lib.simulate_call(lambda transport: agent(transport, recorder), questions(turns))
        return await per_turn(partial(lib.replay_call, agent, recorder.path), turns)


async def simulator(calls: int) -> float:
    began = time.process_time()
    await anyio.to_thread.run_sync(lib.check_calls, agent, range(calls))
    return (time.process_time() - began) / calls


WORKLOADS = [
    Workload("`run_frames`, `run_test`", "test, of {} frames", (10, 100), sequence),
    Workload("`simulate_call`", "turn, of {}", (5, 50), simulated, False),
    Workload("`replay_call`", "turn, of {}", (5, 50), replayed, False),
    Workload("`check_calls`", "call, of {}", (5, 50), simulator, False),
]
