import json
import re

import httpx
import pytest
import trio
from browsers import frame_of
from lines import serving
from websockets.exceptions import InvalidStatus
from websockets.trio.client import connect

from pipeflow.server import CallApp
from pipeflow.server.http import Request
from pipeflow.transports.browser import codec


async def idle(transport):
    await trio.sleep_forever()


async def ask(app, method, path, *, root="", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return await app.respond(Request(method, path, "", {"host": "here:1"} | headers, root=root))


async def test_the_page_needs_nothing_from_elsewhere_and_serves_only_its_own_files():
    app = CallApp(idle)
    page = await ask(app, "GET", "/")
    assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    links = re.findall(r'(?:src|href)="(.*?)"', page.content.decode())
    assert {(await ask(app, "GET", f"/{link}")).status for link in links} == {200}
    assert (await ask(app, "GET", "/page/../access.py")).status == 404


async def test_start_leads_an_authorised_caller_to_an_agent_that_knows_them():
    calls = []

    async def agent(transport):
        calls.append(transport.call)

    async with serving(agent, vad=lambda: None) as server, httpx.AsyncClient() as http:
        token = server.app.token("robin", parameters={"lesson": 3})
        bearer = {"authorization": f"Bearer {token}"}
        answer = (await http.post(f"{server.url}/start", headers=bearer)).json()
        assert answer == {"wsUrl": f"ws://127.0.0.1:{server.port}/ws", "token": token}
        async with connect(f"{answer['wsUrl']}?token={token}&lesson=9") as socket:
            await socket.send(frame_of("client-ready"))
            assert json.loads(codec.decode(await socket.recv()))["type"] == "bot-ready"
            await socket.wait_closed()
        with pytest.raises(InvalidStatus, match="401"):
            async with connect(answer["wsUrl"]):
                pass
    [call] = calls
    assert (call.kind, call.caller, call.parameters) == ("browser", "robin", {"lesson": 3})


async def test_start_gives_nothing_without_a_good_token():
    app = CallApp(idle)
    for token in ["", app.token(expires_in=-5), CallApp(idle).token()]:
        response = await ask(app, "POST", "/start", authorization=f"Bearer {token}")
        assert response.status == 401
        assert b"wsUrl" not in response.content


@pytest.mark.parametrize(
    ("public_url", "request_has", "url"),
    [
        (None, {"root": "/voice"}, "ws://here:1/voice/ws"),
        (None, {"x_forwarded_proto": "https"}, "wss://here:1/ws"),
        ("https://example.com/a/", {"root": "/voice"}, "wss://example.com/a/ws"),
    ],
)
async def test_the_sockets_address_is_the_one_from_outside(public_url, request_has, url):
    app = CallApp(idle, public_url=public_url, unauthenticated=True)
    assert json.loads((await ask(app, "POST", "/start", **request_has)).content) == {"wsUrl": url}


async def test_only_listed_origins_can_read_the_answer():
    app = CallApp(idle, origins=[listed := "https://app.example"])
    bearer = {"authorization": f"Bearer {app.token()}"}
    for method, headers, status in [("OPTIONS", {}, 200), ("POST", bearer, 200), ("POST", {}, 401)]:
        ours = await ask(app, method, "/start", origin=listed, **headers)
        assert (ours.status, ours.headers["access-control-allow-origin"]) == (status, listed)
        theirs = await ask(app, method, "/start", origin="https://other.example", **headers)
        assert (theirs.status, theirs.headers) == (403, {})
