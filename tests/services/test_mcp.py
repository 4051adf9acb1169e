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
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.errorlog, config.graceful_timeout = ["127.0.0.1:0"], None, 0.1
    serve = partial(hypercorn.trio.serve, shutdown_trigger=stop.wait)
    async with trio.open_nursery() as nursery:
        (url,) = await nursery.start(serve, shop().streamable_http_app(), config)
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


async def test_a_program_that_dies_costs_only_its_tools():
    async with open_mcp(STDIO, only=["pid"]) as tools:
        (pid,) = await use(tools, ToolCall("pid"))
        os.kill(int(pid), signal.SIGTERM)
        assert "may have had some effect" in (await use(tools, ToolCall("pid")))[0]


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
