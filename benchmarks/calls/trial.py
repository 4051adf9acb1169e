"""One trial: a new server on one core, and callers with any providers on another."""

import asyncio
import gc
import itertools
import math
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import uvloop
from attrs import frozen
from websockets.exceptions import ConnectionClosed, InvalidStatus

from benchmarks.calls.callers import CYCLE, PHRASE, Caller, Turn, Twilio

# In seconds. First phrases are spread over most of a cycle. After the warm-up, which ends about
# when the last of them begins, every moment is like the same moment of any later cycle.
FIRST_PHRASE, SPREAD, WARM_UP_SHORTFALL = 0.5, 7.0, 1.3
REPLY, EARLIEST_REPLY, LATEST_REPLY = 4.0, 0.4, 0.7
MAY_MISS, SATURATED = 0.01, 0.97
# Callers take turns within a packet's time, as unrelated calls do.
PHASES = 10


@frozen
class Setup:
    """`options` are the server's. With "providers", those are started too."""

    library: str
    caller: type[Caller] = Twilio
    options: tuple[str, ...] = ()


@frozen
class Trial:
    calls: int
    cpu_share: float
    mb_per_call: float
    # From the end of each phrase to its reply's first audio, in seconds, sorted.
    delays: list[float]
    replies_are_whole: bool
    share_that_ran_dry: float

    @property
    def cpu_ms_per_call_second(self) -> float:
        return 1000 * self.cpu_share / self.calls

    @property
    def fell_behind(self) -> bool:
        """Then it did less work than it was given, and its cost is too low."""
        return not self.replies_are_whole or self.cpu_share > SATURATED

    @property
    def share_missed(self) -> float:
        """Of replies, those that were late or had a gap. One that is short or early spoils all."""
        if not self.replies_are_whole or self.delays[0] < EARLIEST_REPLY:
            return 1.0
        late = sum(each > LATEST_REPLY for each in self.delays)
        return max(late / len(self.delays), self.share_that_ran_dry)

    @property
    def is_held(self) -> bool:
        return self.share_missed <= MAY_MISS


def run_trial(setup: Setup, calls: int, cycles: int = 1) -> Trial:
    with ExitStack() as stack:
        servers_core = stack.enter_context(_leaving_a_core())
        options = [
            f"{each}={stack.enter_context(_running(each))[1]}" if each == "providers" else each
            for each in setup.options
        ]
        script = f"{setup.library}_server"
        server, port = stack.enter_context(_running(script, *options, cores=servers_core))
        trial = uvloop.run(_place_calls(setup.caller, calls, cycles, server, port))
    print(
        f"{setup.library} {setup.caller.__name__} {' '.join(setup.options)}: {calls} calls, "
        f"{trial.cpu_share:.0%} of a core, slowest reply {trial.delays[-1]:.2f} s",
        file=sys.stderr,
    )
    return trial


@contextmanager
def _leaving_a_core() -> Iterator[list[int]]:
    """Keep this process, and those that it starts, off the core that this yields."""
    me = psutil.Process()
    if not hasattr(me, "cpu_affinity"):  # macOS
        yield []
        return
    cores = me.cpu_affinity()
    me.cpu_affinity(cores[:-1] or cores)
    try:
        yield cores[-1:]
    finally:
        me.cpu_affinity(cores)


@contextmanager
def _running(
    script: str, *options: str, cores: list[int] | None = None
) -> Iterator[tuple[psutil.Process, int]]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name(f"{script}.py"), str(port), *options]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            if cores:
                process.cpu_affinity(cores)  # before it starts any thread
            while not _is_listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{script}.py did not start")
                time.sleep(0.05)
            yield process, port
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_listening(port: int) -> bool:
    """By a whole request, since a server may listen before it has loaded its model."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        return bool(connection.recv(1))
    return False


async def _place_calls(
    dialect: type[Caller], calls: int, cycles: int, server: psutil.Process, port: int
) -> Trial:
    idle_mb = server.memory_info().rss / 1e6
    starts = [FIRST_PHRASE + SPREAD * number / calls for number in range(calls)]
    callers = [dialect(start) for start in starts]
    for caller in callers:
        await _dial(caller, port)
    gc.freeze()  # a pause here would count against the server
    tasks = [asyncio.create_task(each.listen()) for each in callers]
    tasks.append(asyncio.create_task(_keep_talking(callers)))
    try:
        await asyncio.sleep(max(starts[-1] - WARM_UP_SHORTFALL, FIRST_PHRASE + PHRASE + 1))
        began, cpu_before = time.monotonic(), _cpu_seconds(server)
        for cycle in range(1, cycles + 1):
            await asyncio.sleep(began + cycle * CYCLE - time.monotonic())
            cpu, mb = _cpu_seconds(server) - cpu_before, server.memory_info().rss / 1e6 - idle_mb
            trial = _judge(callers, began, cpu, mb)
            if trial.share_missed * cycle > MAY_MISS * cycles:  # no later cycle can make up for it
                break
        for task in filter(asyncio.Task.done, tasks):
            with suppress(ConnectionClosed):  # a call that was dropped lacks its replies
                task.result()
    finally:
        gc.unfreeze()
        server.suspend()  # or it would report every hang-up
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(each.hang_up() for each in callers))
    return trial


def _judge(callers: list[Caller], began: float, cpu: float, mb: float) -> Trial:
    calls, ended = len(callers), time.monotonic()

    def turns_reaching(age: float) -> list[Turn]:
        turns = (turn for caller in callers for turn in caller.turns)
        return [each for each in turns if began <= each.phrase_ended + age < ended]

    answered, finished = turns_reaching(2 * LATEST_REPLY), turns_reaching(CYCLE - PHRASE)
    delays = sorted(each.delay for each in answered)
    return Trial(
        calls,
        cpu / (ended - began),
        mb / calls,
        delays,
        delays[-1] < math.inf and all(each.seconds_heard >= 0.95 * REPLY for each in finished),
        sum(each.ran_dry for each in answered) / len(answered),
    )


async def _dial(caller: Caller, port: int) -> None:
    """pipeflow turns calls away while it is busy setting up a burst of them."""
    for _ in range(10):
        with suppress(InvalidStatus):
            return await caller.dial(port)
        await asyncio.sleep(0.3)
    await caller.dial(port)


async def _keep_talking(callers: list[Caller]) -> None:
    began, step_seconds = time.monotonic(), callers[0].packet_seconds / PHASES
    for step in itertools.count():
        await asyncio.sleep(began + step * step_seconds - time.monotonic())
        now = time.monotonic()
        for caller in callers[step % PHASES :: PHASES]:
            caller.tick(now)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
