import re
import resource
import signal
import socket
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest
import trio
from commands import COMMAND, calling, get, phoning, running, started
from lines import until
from websockets.exceptions import InvalidStatus

from pipeflow.audio import mulaw
from pipeflow.audio.convert import AudioConverter
from pipeflow.cli import main
from pipeflow.server import CallApp
from pipeflow.server.http import Request

SECRET = "a secret that two servers share"


def grant(token):
    return CallApp(print, secret=SECRET).access.grant(Request("GET", "/", f"token={token}", {}))


async def test_by_default_it_is_on_loopback_and_a_call_needs_the_token_in_its_link():
    async with running("keypad:agent", environment={"PIPEFLOW_SECRET": SECRET}) as server:
        [token] = re.findall(r"^Open http://127\.0\.0\.1:\d+/#token=(\S+) ", server.output)
        assert grant(token).identity is None
        assert token not in server.log
        with pytest.raises(InvalidStatus, match="403"):
            async with calling(server.url):
                pass


async def test_sigterm_refuses_new_calls_and_lets_the_others_finish():
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))

    async with running("keypad:app", preexec_fn=few_files) as server:
        assert "authentication is off" in server.output
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1000, 1000)
        async with calling(server.url) as phone:
            server.process.terminate()
            await until(lambda: "Stopping" in server.log)
            server.process.terminate()  # a second changes nothing
            assert (await get(f"{server.url}/ready")).status_code == 503
            assert (await get(f"{server.url}/health")).status_code == 200
            with pytest.raises(InvalidStatus, match="503"):
                async with calling(server.url):
                    pass
            await phone.press("1")
            await phone.hang_up()
        assert await server.status() == 0
        [id] = re.findall(r"\[call (\w+)\] Answering", server.log)
        assert f" keypad [call {id}] A key\\nwas pressed\n" in server.log


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
async def test_ctrl_c_or_the_drains_deadline_hangs_up_and_lets_the_agent_tidy(number, status):
    deadline = ["--drain-seconds=0.1"] if number == signal.SIGTERM else []
    async with running("keypad.py", "--unauthenticated", *deadline) as server:
        async with calling(server.url) as phone:
            server.process.send_signal(number)
            with trio.fail_after(30):
                await phone.socket.wait_closed()
        assert phone.socket.close_code == 1001
        assert await server.status() == status
        assert "Tidied up" in server.log
        assert "Traceback" not in server.log


async def test_nothing_is_accepted_while_the_agent_loads_and_sigterm_ends_that(tmp_path):
    Path(tmp_path, "slow.py").write_text(
        "import time; print('loading', flush=True); time.sleep(99)"
    )
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    with started("slow", f"--port={address[1]}", cwd=tmp_path) as server:
        await until(lambda: "loading" in server.output)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        server.process.terminate()
        assert await server.status() == 0


async def test_the_demo_is_not_served_without_its_models(tmp_path):
    nothing = {"HF_HUB_OFFLINE": "1", "HF_HOME": tmp_path, "XDG_CACHE_HOME": tmp_path}
    with started(environment=nothing) as server:
        assert await server.status() == 1
        _, failure = server.log.splitlines()
        assert failure.startswith("pipeflow: Cannot load 'openai/whisper-small'")
        assert server.output == ""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command that ends by itself in this process, and undoes what it sets there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nothing")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    monkeypatch.setattr("pipeflow.cli.serve.log_with_call_ids", lambda _: None)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("", "absent.bot:agent", "there is no module 'absent.bot' in"),
        ("", "absent.py", "there is no file absent.py"),
        ("", "a/b:agent", "neither a module's name nor a .py file"),
        ("", "bot_a", "bot_a has nothing named 'agent'"),
        ("agent = 3", "bot_b", "expected an async function or a CallApp, got int"),
        ("def agent(transport): pass", "bot_c.py", "must be defined with `async def`"),
        ("async def go(): pass", "bot_d:go", "must take one argument"),
        ("async def agent(t): pass", "bot_e --origin=example.com", "not a whole address"),
        ("async def agent(t): pass", "bot_g --fallback-number=home", "fallback_number"),
        ("async def agent(t): pass", "bot_h --ice-server=http://localhost", "stun:"),
        (
            "from pipeflow.extras import needs_extra\nwith needs_extra('local'): import absent",
            "bot_i",
            'pip install ".[local]"',
        ),
        ("async def agent(t): pass", "signal.py", "rename signal.py"),
        (
            "from pipeflow.server import CallApp; agent = CallApp(print)",
            "bot_f --unauthenticated",
            "is a CallApp, so give it unauthenticated=",
        ),
    ],
)
def test_a_mistake_gets_one_line(run, source, arguments, cause):
    if name := re.match(r"bot_\w|signal", arguments):
        Path(f"{name[0]}.py").write_text(source)
    status, _, errors = run("serve", "--port=0", *arguments.split())
    [line] = errors.splitlines()
    assert status == 1
    assert cause in line


def test_a_module_that_fails_gets_its_own_traceback(run):
    Path("broken_bot.py").write_text("\nimport its_missing_dependency")
    status, _, errors = run("serve", "--port=0", "broken_bot")
    assert status == 1
    assert 'broken_bot.py", line 2' in errors.splitlines()[1]
    assert "No module named 'its_missing_dependency'" in errors


def test_a_port_in_use_gets_one_line(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = f"pipeflow: cannot listen on 127.0.0.1 port {port}: Address already in use\n"
        assert run("serve", f"--port={port}") == (1, "", line)


@pytest.mark.parametrize("option", ["--workers=0", "--port=70000", "--drain-seconds=nan"])
def test_a_number_out_of_range_is_refused(run, capsys, option):
    with pytest.raises(SystemExit):
        run("serve", option)
    assert "must be" in capsys.readouterr().err


def test_a_token_carries_an_identity_and_needs_the_secret(run, monkeypatch):
    monkeypatch.delenv("PIPEFLOW_SECRET", raising=False)
    status, _, errors = run("token", "ada")
    assert status == 1
    assert "set PIPEFLOW_SECRET" in errors
    monkeypatch.setenv("PIPEFLOW_SECRET", SECRET)
    token = subprocess.check_output([*COMMAND, "token", "ada"], text=True).strip()
    assert grant(token).identity == "ada"


async def test_with_no_argument_the_demo_answers_a_phone_and_prints_no_words(jfk):
    audio = mulaw.encode(AudioConverter(8000).convert(jfk.read_bytes()[100:70_500], 16_000, 1))
    async with running("--unauthenticated") as server, phoning(server.url) as phone:
        await phone.send("media", payload=b64encode(audio + b"\xff" * 8000).decode())
        await phone.next("media")
        await phone.hang_up()
        assert len(server.output.splitlines()) == 1
        assert "ERROR" not in server.log
