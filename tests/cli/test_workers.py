import os
import re
import signal
import socket
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import trio
from commands import (
    AGENTS,
    calling,
    get,
    is_running,
    metrics,
    phoning,
    running,
    started,
    until_metric,
)
from lines import until
from websockets.exceptions import InvalidStatus

from pipeflow.cli.supervisor import Supervisor

OPEN = "keypad", "--workers=2", "--unauthenticated"


def workers_of(server):
    return [int(pid) for pid in re.findall(r"INFO (\d+) pipeflow \S+ \S+ Listening", server.log)]


async def test_a_burst_of_calls_fills_every_worker_before_one_is_refused():
    async with running(*OPEN, "--max-calls=4") as server:
        phones, done = [], trio.Event()

        async def call():
            async with calling(server.url) as phone:
                phones.append(phone)
                await done.wait()

        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        async with trio.open_nursery() as nursery:
            with socket.create_connection(address):  # one that says nothing takes no one's place
                for _ in range(8):
                    nursery.start_soon(get, f"{server.url}/health")
                    nursery.start_soon(call)
                await until(lambda: len(phones) == 8)
            assert Counter(each.pid for each in phones) == dict.fromkeys(workers_of(server), 4)
            assert (await get(f"{server.url}/ready")).status_code == 503
            with pytest.raises(InvalidStatus, match="503"):
                await call()
            counts = await metrics(server.url)
            assert counts["calls_active"] == counts["calls_started_total phone"] == 8
            assert counts["calls_refused_total 503"] == 1

            await phones[0].hang_up()
            await until_metric(server.url, "calls_active", 7)
            for _ in range(4):
                assert (await get(f"{server.url}/ready")).status_code == 200
            async with calling(server.url) as phone:
                assert phone.pid == phones[0].pid
            done.set()


CLOGGING = """
import threading, trio
from pipeflow.bridge import run_blocking
from pipeflow.server import load

load.MOST_STUCK = 1

async def agent(transport):
    with trio.move_on_after(0.5):
        await run_blocking(threading.Event().wait)
"""


async def test_a_worker_full_of_stuck_threads_is_replaced(tmp_path):
    (tmp_path / "clogging.py").write_text(CLOGGING)
    async with running("clogging", *OPEN[1:], cwd=tmp_path) as server, phoning(server.url):
        await until(lambda: "starting another" in server.log)
        assert "full of stuck threads" in server.log


async def test_a_dead_worker_is_replaced_and_sigterm_drains_them_all():
    async with running(*OPEN) as server, AsyncExitStack() as stack:
        lost, kept = [await stack.enter_async_context(calling(server.url)) for _ in range(2)]
        os.kill(lost.pid, signal.SIGKILL)
        await until(lambda: f"Worker {lost.pid} ended" in server.log)
        counts = await metrics(server.url)
        assert (counts["calls_active"], counts["calls_started_total phone"]) == (1, 2)
        await until(lambda: len(workers_of(server)) == 3, 60)
        while (new := await stack.enter_async_context(calling(server.url))).pid == kept.pid:
            await new.hang_up()  # its first report is on its way
            assert server.log.count("Answering") < 50

        server.process.terminate()
        await until(lambda: server.log.count("Stopping") == 2)
        for phone in kept, new:
            assert (await get(f"{server.url}/ready")).status_code == 503
            await phone.press("1")
            await phone.hang_up()
        assert await server.status() == 0
        assert not any(map(is_running, workers_of(server)))


async def test_a_stalled_worker_is_passed_over_and_none_outlives_a_killed_supervisor():
    async with running(*OPEN) as server, calling(server.url) as first:
        [idle] = set(workers_of(server)) - {first.pid}
        os.kill(idle, signal.SIGSTOP)
        try:
            await trio.sleep(1)  # its silence is the only sign
            async with calling(server.url) as second:
                assert second.pid == first.pid
        finally:
            os.kill(idle, signal.SIGCONT)
        server.process.kill()
        await until(lambda: not any(map(is_running, workers_of(server))))
        assert server.log.count("Tidied up") == 2


async def test_workers_share_a_secret_and_a_terminals_ctrl_c_ends_them(tmp_path):
    Path(tmp_path, "bot.py").write_text(
        "import os\n"
        "print(os.environ['PIPEFLOW_SECRET'], flush=True)\n"
        "async def agent(transport): pass"
    )
    options = {"environment": {"PIPEFLOW_SECRET": ""}, "start_new_session": True}
    async with running("bot", "--workers=2", cwd=tmp_path, **options) as server:
        first, second, link = server.output.splitlines()
        assert first == second != ""
        assert link.startswith(f"Open {server.url}/#token=")
        os.killpg(server.process.pid, signal.SIGINT)
        assert await server.status() == 130
        assert not any(map(is_running, workers_of(server)))
        assert "Traceback" not in server.log


async def test_a_mistake_is_reported_once():
    with started("absent", "--workers=3") as server:
        assert await server.status() == 1
        [line] = server.log.splitlines()
        assert "there is no module 'absent'" in line


async def test_a_worker_that_stays_stuck_is_killed(nursery, monkeypatch, caplog, capsys):
    monkeypatch.setattr("pipeflow.cli.supervisor.MOST_SILENCES", 3)
    monkeypatch.chdir(AGENTS)
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        nursery.start_soon(Supervisor(sock, 1, ["serve", *OPEN]).run)
        await until(lambda: "Open" in capsys.readouterr().out, 60)
        async with calling(f"http://127.0.0.1:{sock.getsockname()[1]}") as phone:
            os.kill(phone.pid, signal.SIGSTOP)
            await until(lambda: not is_running(phone.pid))
    assert f"Worker {phone.pid} is stuck" in caplog.text
