"""deploy/nginx.conf on real nginx, with two servers and PostgreSQL behind it."""

import os
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
import trio
from commands import SILENCE, calling, get, started
from lines import serving, until
from memory.conftest import postgres, postgres_server  # noqa: F401

from pipeflow.server.http import RefusalError, Response

CONFIGURATION = Path(__file__).parents[2] / "deploy/nginx.conf"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed: apt install nginx")


class Nginx:
    def __init__(self, folder):
        with ExitStack() as stack:
            spare = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            self.port, *self.upstreams = [each.getsockname()[1] for each in spare]
        self.url, self.folder = f"https://127.0.0.1:{self.port}", folder
        certificate = "req -x509 -newkey ed25519 -nodes -keyout privkey.pem -out fullchain.pem"
        name = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(f"openssl {certificate} {name}".split(), cwd=folder, check=True)
        self.tls = ssl.create_default_context(cafile=folder / "fullchain.pem")

    def configuration(self):
        """Only what belongs to a machine is changed."""
        text = CONFIGURATION.read_text()
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        changes = {
            "listen 443": f"listen 127.0.0.1:{self.port}",
            ":8001 ": f":{self.upstreams[0]} ",
            ":8002 ": f":{self.upstreams[1]} ",
            "http {": "http {" + "".join(f"{each}_temp_path {self.folder};" for each in kinds),
            **dict.fromkeys(["/run/", "/var/log/nginx/", "/etc/ssl/pipeflow/"], f"{self.folder}/"),
        }
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        return text

    def logs(self):
        return "".join(each.read_text() for each in self.folder.glob("*.log"))


@pytest.fixture
async def nginx(tmp_path):
    (folder := tmp_path / "nginx").mkdir()
    nginx = Nginx(folder)
    (folder / "nginx.conf").write_text(nginx.configuration())
    with subprocess.Popen([NGINX, "-c", folder / "nginx.conf", "-g", "daemon off;"]) as process:
        try:
            await until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield nginx
        finally:
            process.terminate()


async def test_a_rolling_restart_drops_no_call_and_either_server_remembers(nginx, postgres):  # noqa: F811
    visits, is_over = {key: [] for key in "12345678"}, False

    async def stream_audio(phone):
        while True:
            with trio.CancelScope(shield=True):  # a write that is cut breaks a TLS connection
                await phone.send("media", payload=SILENCE)
            await trio.sleep(0.02)

    async def keep_calling(key):
        """Any refusal, lost connection or missing reply raises."""
        while not is_over:
            async with calling(nginx.url, ssl=nginx.tls) as phone:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(stream_audio, phone)
                    prompt = await phone.press(key)
                    await trio.sleep(int(key) / 10)
                    await phone.press(key)
                    nursery.cancel_scope.cancel()
                await phone.hang_up()
            visits[key].append((phone.pid, prompt))

    async def until_called(server):
        await until(lambda: any(each and each[-1][0] == server.process.pid for each in lists), 60)

    lists = visits.values()
    with ExitStack() as stack:

        def start(port):
            arguments = "keypad", "--unauthenticated", f"--port={port}"
            return stack.enter_context(
                started(*arguments, environment={"KEYPAD_DATABASE": postgres})
            )

        old = [start(port) for port in nginx.upstreams]
        for server in old:
            await server.ready()
        async with trio.open_nursery() as nursery:
            for key in visits:
                nursery.start_soon(keep_calling, key)
            for server, port in zip(old, nginx.upstreams, strict=True):
                await until_called(server)
                server.process.terminate()
                assert await server.status() == 0
                assert "Stopping once 0 calls" not in server.log
                await until_called(start(port))
            is_over = True

    assert len({pid for each in lists for pid, _ in each}) == 4
    for key, calls in visits.items():
        moves = [(was, prompt) for (was, _), (pid, prompt) in pairwise(calls) if pid != was]
        assert moves
        assert all(f'caller: "{key} calls process {was}."' in prompt for was, prompt in moves)
        assert not any(f'"{other} calls' in calls[-1][1] for other in visits if other != key)


async def test_a_refused_post_goes_to_the_other_server_with_the_public_address(nginx):
    refusals, requests = [], []

    async def refuse(request):
        refusals.append(request)
        raise RefusalError(503, "full")

    async def accept(request):
        requests.append(request)
        return Response("taken")

    first, second = (socket.create_server(("127.0.0.1", port)) for port in nginx.upstreams)
    async with serving(print, sock=first) as full, serving(print, sock=second) as free:
        full.app.routes["POST", "/hook"], free.app.routes["POST", "/hook"] = refuse, accept
        async with httpx.AsyncClient(verify=nginx.tls, trust_env=False) as client:
            for _ in range(4):
                headers = {"origin": nginx.url, "x-forwarded-proto": "forged"}
                response = await client.post(f"{nginx.url}/hook", content="a=b", headers=headers)
                assert response.text == "taken"
        assert (await get(f"{nginx.url}/health")).status_code == 200
        for path in "/metrics", "//metrics", "/%6detrics", "/metrics?x":
            assert (await get(nginx.url + path)).status_code == 404
    assert refusals
    assert [each.body for each in requests] == [b"a=b"] * 4
    assert requests[0].headers["host"] == f"127.0.0.1:{nginx.port}"
    assert requests[0].headers["x-forwarded-proto"] == "https"


async def test_no_log_holds_a_token_even_when_the_servers_are_down(nginx):
    response = await get(f"{nginx.url}/ws?token=SECRET", referer=f"{nginx.url}/?token=SECRET")
    assert response.status_code == 502
    await until(lambda: '"GET /ws" 502' in nginx.logs())
    assert "SECRET" not in nginx.logs()
