"""The tools of an MCP server, through the official SDK."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import trio

from pipeflow.conversation.tools.runner import lone
from pipeflow.extras import needs_extra
from pipeflow.frames.messages import Tool
from pipeflow.functions.tools import (
    VALID_NAME,
    FunctionTool,
    Handler,
    ToolError,
    ToolOptions,
    legal_name,
)
from pipeflow.runtime.errors import logger, unless_cancelled
from pipeflow.services.requests import ServiceError

with needs_extra("mcp"):
    import mcp
    import mcp_types

__all__ = ["open_mcp"]


@asynccontextmanager
async def open_mcp(
    server: Any,
    *,
    only: Collection[str] | None = None,
    prefix: str = "",
    timeout: float = 30.0,
    cancel_on_interruption: bool = False,
    connect_timeout: float = 30.0,
    **client_options: Any,
) -> AsyncIterator[list[Tool]]:
    """Connect for the length of the block, and yield tools that any number of contexts may offer.

    `server` and `client_options` go to `mcp.Client`: a URL, `mcp.StdioServerParameters`, or a
    server object. `only` picks tools by the server's own names.
    """
    if isinstance(only, str):
        raise TypeError("only must be a list of names, not one string")
    if prefix and not VALID_NAME.fullmatch(prefix):
        raise ValueError(f"the prefix {prefix!r} must be ASCII letters, then any digits, _ and -")
    options = {"timeout": timeout, "cancel_on_interruption": cancel_on_interruption}
    ToolOptions(timeout=timeout)  # so that a bad one fails before connecting
    if isinstance(server, str):
        if not server.startswith(("http://", "https://")):
            raise ValueError(
                "a server's URL starts with http; for a command, use StdioServerParameters"
            )
        client_options.setdefault("keep_open_on_network_error", True)
    client, done, failure = mcp.Client(server, **client_options), trio.Event(), None
    # The client has a task of its own, so that its trouble and the block's never mix.
    async with trio.open_nursery() as nursery:
        try:
            listed = await _connect(nursery, client, done, connect_timeout)
            yield [_as_tool(client, each, prefix, options) for each in _chosen(listed, only)]
        except BaseException as error:
            failure = unless_cancelled(error)
        finally:
            done.set()
    if failure:
        raise failure  # outside the nursery, so that it is not put in a group


async def _connect(
    nursery: trio.Nursery, client: mcp.Client, done: trio.Event, timeout: float
) -> list[mcp_types.Tool]:
    try:
        with trio.move_on_after(timeout):
            listed: list[mcp_types.Tool] = await nursery.start(_hold, client, done)
            return listed
    except Exception as error:
        # Only the type, since the text may have a URL with a key in it.
        problem = f"connecting to the MCP server failed with {type(lone(error)).__name__}"
        raise ServiceError(problem) from error
    raise ServiceError(f"the MCP server did not list its tools within {timeout:g} s")


async def _hold(
    client: mcp.Client, done: trio.Event, task_status: trio.TaskStatus[list[mcp_types.Tool]]
) -> None:
    listed = None
    try:
        async with client:
            task_status.started(listed := await _list_tools(client))
            await done.wait()
    except Exception as error:
        if listed is None:
            raise
        logger.error("The connection to an MCP server was lost", exc_info=error)


async def _list_tools(client: mcp.Client) -> list[mcp_types.Tool]:
    tools: dict[str, mcp_types.Tool] = {}
    cursor, seen = None, set[str | None]()
    while cursor not in seen:  # None comes again at the end, and any cursor in a loop of pages
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


def _chosen(listed: list[mcp_types.Tool], only: Collection[str] | None) -> list[mcp_types.Tool]:
    names = {each.name for each in listed}
    if missing := [name for name in only or () if name not in names]:
        raise ValueError(f"the MCP server has no tool {missing[0]!r}; it has {sorted(names)}")
    return [each for each in listed if only is None or each.name in only]


def _as_tool(
    client: mcp.Client, tool: mcp_types.Tool, prefix: str, options: dict[str, Any]
) -> Tool:
    handler = Handler.of(partial(_call, client, tool.name), **options)
    parameters = {"type": "object", "properties": {}, **tool.input_schema}
    return FunctionTool(legal_name(prefix + tool.name), tool.description or "", parameters, handler)


async def _call(client: mcp.Client, name: str, /, **arguments: Any) -> Any:
    try:
        result = await client.call_tool(name, arguments)
    except mcp.MCPError as error:
        if error.code == mcp_types.INVALID_PARAMS:
            raise ToolError(f"Bad arguments: {error.message}") from error
        raise
    text = "\n".join(map(_text_of, result.content))
    if result.is_error:  # the protocol means this text for the model
        raise ToolError(text or "The tool failed.")
    return text if text or result.structured_content is None else result.structured_content


def _text_of(block: mcp_types.ContentBlock) -> str:
    if isinstance(block, mcp_types.ResourceLink):
        return f"[{block.name}: {block.uri}]"
    inner = block.resource if isinstance(block, mcp_types.EmbeddedResource) else block
    return getattr(inner, "text", f"[{block.type} left out]")
