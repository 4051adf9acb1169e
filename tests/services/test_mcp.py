import gc
import json
import os
import re
import runpy
import signal
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import hypercorn
import hypercorn.trio
import mcp
import mcp_types as types
import pytest
import trio
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server
from stages import make_agent

from pipeflow.services.base import ServiceError
from pipeflow.services.mcp import open_mcp
from pipeflow.testing import ScriptedLLM, ToolCall, chat

PROGRAM = str(Path(__file__).with_name("mcp_shop.py"))
STDIO = mcp.StdioServerParameters(command=sys.executable, args=[PROGRAM])
shop = runpy.run_path(PROGRAM)["shop"]


def names(tools):
    return [each["function"]["name"] for each in tools]


async def use(tools, *calls):
    call = await chat(make_agent(ScriptedLLM([list(calls), "Done."]), tools=tools), ["Go"])
    assert call.heard == ["Done."]
    return [each["content"] for each in call.messages if each["role"] == "tool"]


@asynccontextmanager
async def serving(kind):
    if kind != "url":
        yield STDIO if kind == "stdio" else shop()
        return
    async with hosting(shop().streamable_http_app()) as url:
        yield url


@asynccontextmanager
async def hosting(app):
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.errorlog, config.graceful_timeout = ["127.0.0.1:0"], None, 0.1
    serve = partial(hypercorn.trio.serve, shutdown_trigger=stop.wait)
    async with trio.open_nursery() as nursery:
        (url,) = await nursery.start(serve, app, config)
        yield f"{url}/mcp"
        stop.set()


@pytest.mark.parametrize("kind", ["in process", "stdio", "url"])
async def test_a_servers_tools_answer_refuse_and_time_out(kind):
    async with serving(kind) as server, open_mcp(server, prefix="shop_", timeout=1) as tools:
        count, dawdle, _ = names(tools)
        assert tools[0]["function"]["description"] == "Count an item."
        assert tools[0]["function"]["parameters"]["required"] == ["name"]
        assert dawdle == "shop_dawdle"
        calls = [ToolCall(count, {"name": "gin"}), ToolCall(count), ToolCall(dawdle)]
        refused, unfit, late = (json.loads(each)["error"] for each in await use(tools, *calls))
        assert "We do not sell gin." in refused and "name" in unfit and "unknown" in late
        assert await use(tools, ToolCall(count, {"name": "tea"})) == ["3 left"]


async def test_a_cancelled_block_stops_the_program():
    with trio.CancelScope() as scope:
        async with open_mcp(STDIO) as tools:
            (pid,) = await use(tools, ToolCall("pid"))
            scope.cancel()
            await trio.sleep_forever()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


async def test_a_server_that_goes_away_costs_only_its_tools():
    async def hold(task_status):
        async with serving("url") as url:
            task_status.started(url)
            await stop.wait()
        stopped.set()

    stop, stopped = trio.Event(), trio.Event()
    async with trio.open_nursery() as nursery, open_mcp(await nursery.start(hold)) as tools:
        stop.set()
        await stopped.wait()
        assert "The tool failed." in (await use(tools, ToolCall("pid")))[0]


ODD_NAMES = ["a.b", "a/b", "a_b", "9lives", "x" * 80, "x" * 81, "天気"]


def paged(result=None, last_cursor=None):
    async def list_tools(_, params):
        at = int(params.cursor or 0) if params else 0
        tool = types.Tool(name=ODD_NAMES[at], input_schema={"type": "object"})
        cursor = str(at + 1) if at + 1 < len(ODD_NAMES) else last_cursor
        return types.ListToolsResult(tools=[tool], next_cursor=cursor)

    async def call_tool(_, params):
        if isinstance(result, Exception):
            raise result
        return result or types.CallToolResult(content=[types.TextContent(text=params.name)])

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.parametrize("last_cursor", [None, "2"])
async def test_every_page_is_read_and_every_name_made_acceptable(last_cursor):
    async with open_mcp(paged(last_cursor=last_cursor)) as tools:
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", each, re.ASCII) for each in names(tools))
        assert await use(tools, *map(ToolCall, names(tools))) == ODD_NAMES


PICTURE = types.ImageContent(data="AAAA", mime_type="image/png")
FILE = types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="Hi"))


@pytest.mark.parametrize(
    ("result", "told"),
    [
        (types.CallToolResult(content=[], structured_content={"n": 1}), '{"n": 1}'),
        (types.CallToolResult(content=[PICTURE, FILE]), "[image left out]\nHi"),
        (mcp.MCPError(types.INVALID_PARAMS, "n is odd"), "Bad arguments: n is odd"),
        (mcp.MCPError(types.INTERNAL_ERROR, "secret"), "The tool failed."),
    ],
)
async def test_each_kind_of_result_becomes_text(result, told):
    async with open_mcp(paged(result), only=["a_b"]) as tools:
        (content,) = await use(tools, ToolCall("a_b"))
    assert told in content and "secret" not in content


async def test_the_blocks_own_exception_leaves_as_itself():
    with pytest.raises(KeyError):
        async with open_mcp(shop()):
            raise KeyError


def python(code):
    return mcp.StdioServerParameters(command=sys.executable, args=["-c", code])


@pytest.mark.parametrize(
    ("server", "options", "error", "cause"),
    [
        (shop(), {"only": ["pdi"]}, ValueError, "no tool 'pdi'; it has .*'pid'"),
        (shop(), {"only": "pid"}, TypeError, "a list"),
        (shop(), {"prefix": "my shop"}, ValueError, "prefix"),
        ("python shop.py", {}, ValueError, "StdioServerParameters"),
        (python("pass"), {}, ServiceError, "connecting to the MCP server failed"),
        (python("import sys; sys.stdin.read()"), {"connect_timeout": 0.1}, ServiceError, "0.1 s"),
    ],
)
async def test_opening_fails_with_its_cause(server, options, error, cause):
    with pytest.raises(error, match=cause):
        async with open_mcp(server, **options):
            pass


BOOK = ToolCall("book")


class SessionServer:
    """Speaks the protocol of 2025, in which a server keeps a session for each client."""

    def __init__(self, unknown_status=404):
        self.unknown_status, self.result, self.is_streamed = unknown_status, "Booked.", False
        self.sessions, self.opened, self.booked, self.is_down = set(), 0, 0, False
        self.crashes = False

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in "startup", "shutdown":
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        body = (await receive()).get("body")
        session = dict(scope["headers"]).get(b"mcp-session-id")
        status, answer, session = self.answer(json.loads(body), session) if body else (405, {}, b"")
        kind, text = b"application/json", json.dumps(answer)
        if self.is_streamed and status == 200:
            kind, text = b"text/event-stream", f"data: {text}\n\n"
        headers = [(b"content-type", kind), (b"mcp-session-id", session or b"")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode()})

    def answer(self, asked, session):
        reply = {"jsonrpc": "2.0", "id": asked.get("id")}
        if self.is_down:
            return 503, {}, None
        if asked["method"] == "initialize":
            self.opened += 1
            self.sessions.add(session := b"s%d" % self.opened)
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "desk", "version": "1"}
        elif session not in self.sessions:
            error = {"code": -32000, "message": "No valid session ID"}
            return self.unknown_status if session else 400, reply | {"error": error}, None
        elif "id" not in asked:
            return 202, {}, None
        elif asked["method"] == "tools/list":
            result = {"tools": [{"name": "book", "inputSchema": {"type": "object"}}]}
        else:
            self.booked += 1
            if self.crashes:
                self.sessions.clear()
                return 502, {}, None
            result = {"content": [{"type": "text", "text": self.result}]}
        return 200, reply | {"result": result}, session


@pytest.mark.parametrize("given", [str, lambda url: partial(streamable_http_client, url)])
@pytest.mark.parametrize("status", [404, 400])
async def test_calls_on_a_forgotten_session_run_once_in_one_new_session(status, given):
    async with hosting(server := SessionServer(status)) as url, open_mcp(given(url)) as tools:
        for restarts in 1, 2:
            server.sessions.clear()
            assert await use(tools, *[BOOK] * 4) == ["Booked."] * 4
            assert (server.opened, server.booked) == (1 + restarts, 4 * restarts)


async def test_tools_work_again_after_a_server_could_not_be_reached():
    async with hosting(server := SessionServer()) as url, open_mcp(url) as tools:
        server.is_down = True
        server.sessions.clear()
        for _ in range(2):
            assert "The tool failed." in (await use(tools, BOOK))[0]
        server.is_down = False
        assert await use(tools, BOOK) == ["Booked."]


async def test_a_call_that_may_have_run_is_not_sent_again():
    async with hosting(server := SessionServer()) as url, open_mcp(url) as tools:
        server.crashes = True
        assert "may have had some effect" in (await use(tools, BOOK))[0]
        server.crashes = False
        assert (await use(tools, BOOK), server.booked) == (["Booked."], 2)


async def test_a_program_that_died_is_started_again_and_stopped_with_the_block():
    async with open_mcp(STDIO, only=["pid"]) as tools:
        (first,) = await use(tools, ToolCall("pid"))
        os.kill(int(first), signal.SIGKILL)
        second, same = await use(tools, ToolCall("pid"), ToolCall("pid"))
        assert int(first) != int(second) == int(same)
    assert "The tool failed." in (await use(tools, ToolCall("pid")))[0]
    with pytest.raises(ProcessLookupError):
        os.kill(int(second), 0)


# The SDK leaves these for trio to close, whenever it stops reading a body.
@pytest.mark.filterwarnings("ignore:Async generator 'http(core|x)2:ResourceWarning")
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("size", [2 << 20, 9 << 20])
async def test_an_oversized_answer_costs_only_that_call(size, is_streamed):
    async with hosting(server := SessionServer()) as url, open_mcp(url) as tools:
        server.result, server.is_streamed = "x" * size, is_streamed
        assert "too large" in (await use(tools, BOOK))[0][:200]
        server.result = "Booked."
        assert (await use(tools, BOOK), server.opened) == (["Booked."], 1)
    gc.collect()


async def test_an_oversized_error_is_refused_too():
    result = types.CallToolResult(content=[types.TextContent(text="x" * 10**6)], is_error=True)
    async with open_mcp(paged(result), only=["a_b"]) as tools:
        assert "too large" in (await use(tools, ToolCall("a_b")))[0][:200]
