import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import trio
from commands import metrics, phoning, until_metric
from lines import serving, until

from pipeflow import FrameProcessor, StartFrame, open_pipeline
from pipeflow.server.load import Load
from pipeflow.server.watchdog import Watchdog


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if "blocked the" in each.getMessage()]


async def test_a_blocking_handler_is_named_with_its_line_and_call(caplog):
    ids = []

    def look_up_order():
        deadline = time.monotonic() + 20
        while not warnings(caplog) and time.monotonic() < deadline:
            threading.Event().wait(0.7)  # blocks in a library, which is not the one to name

    class Orders(FrameProcessor):
        async def process_frame(self, frame, direction):
            if isinstance(frame, StartFrame):
                look_up_order()

    async def agent(transport):
        ids.append(transport.call.id)
        async with open_pipeline([transport.input(), Orders(), transport.output()]) as pipeline:
            await pipeline.wait()

    async with serving(agent, unauthenticated=True) as server, phoning(server.url):
        await until(lambda: warnings(caplog))
        await until_metric(server.url, "errors_total blocked_loop", 1)
        counts = await metrics(server.url)
    [warning] = warnings(caplog)
    place = re.escape(f"({__file__}, line {look_up_order.__code__.co_firstlineno + 3})")
    assert re.match(rf"\[call {ids[0]}\] \S+look_up_order {place}", warning)
    assert counts["loop_lag_seconds_count"] > counts["loop_lag_seconds_bucket 0.5"]
    assert "pipeflow watchdog" not in [each.name for each in threading.enumerate()]


@pytest.fixture
async def blocks(nursery):
    load, found = Load(), []
    nursery.start_soon(load.measure)
    nursery.start_soon(Watchdog(load, lambda: found.append(True)).run)
    await trio.sleep(0.01)
    return found


async def test_a_handler_that_holds_the_gil_is_named(blocks, caplog):
    size = 22
    with trio.fail_after(60):
        while not blocks:  # each try takes twice as long, so any machine gets there
            re.fullmatch("(a+)+", "a" * (size := size + 1) + "b")
            await trio.sleep(0.15)
    assert warnings(caplog)[0].startswith("test_a_handler_that_holds_the_gil_is_named (")


async def test_a_loop_that_is_late_from_many_short_steps_blames_none(blocks):
    async def step():
        time.sleep(0.01)

    async with trio.open_nursery() as nursery:
        for _ in range(80):
            nursery.start_soon(step)
    await trio.sleep(0.15)
    assert blocks == []


async def test_a_handler_is_not_blamed_for_another_thread_that_holds_the_gil(blocks):
    thread = threading.Thread(target=ctypes.PyDLL(None).usleep, args=(700_000,))
    thread.start()
    time.sleep(0.02)
    thread.join()
    await trio.sleep(0.15)
    assert blocks == []


PAUSED = """
import os, signal, time, trio
from pipeflow.server.load import Load
from pipeflow.server.watchdog import Watchdog

async def main():
    async with trio.open_nursery() as nursery:
        nursery.start_soon((load := Load()).measure)
        nursery.start_soon(Watchdog(load, lambda: print("blamed")).run)
        await trio.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.02)
        await trio.sleep(0.15)
        nursery.cancel_scope.cancel()

trio.run(main)
"""


def test_a_handler_is_not_blamed_when_the_whole_process_was_held_up():
    with subprocess.Popen([sys.executable, "-c", PAUSED], stdout=subprocess.PIPE) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(0.7)
        process.send_signal(signal.SIGCONT)
        assert (process.stdout.read(), process.wait()) == (b"", 0)


STARVED = """
import os, threading, time, trio
from hashlib import pbkdf2_hmac
from pipeflow.server.load import Load
from pipeflow.server.watchdog import Watchdog

async def main():
    async with trio.open_nursery() as nursery:
        nursery.start_soon((load := Load()).measure)
        nursery.start_soon(Watchdog(load, lambda: print("blamed")).run)
        await trio.sleep(0.01)
        # Only this thread loses its core, to one that computes without the GIL.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        threading.Thread(target=pbkdf2_hmac, args=("sha1", b"", b"", 10**9), daemon=True).start()
        os.nice(15)
        until = time.monotonic() + 0.8
        while time.monotonic() < until:
            pbkdf2_hmac("sha1", b"", b"", 5000)
        await trio.sleep(0.15)
        os._exit(0)

trio.run(main)
"""


def test_a_handler_is_not_blamed_for_waiting_for_a_core():
    assert subprocess.check_output([sys.executable, "-u", "-c", STARVED]) == b""
