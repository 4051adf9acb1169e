"""An MCP server, for tests to import or to run as a program."""

import os

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def shop():
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool(name="stock.count")
    async def count(name: str) -> str:
        """Count an item."""
        if name != "tea":
            raise ToolError(f"We do not sell {name}.")
        return "3 left"

    @server.tool()
    async def dawdle() -> str:
        await anyio.sleep(60)

    @server.tool()
    async def pid() -> int:
        return os.getpid()

    return server


if __name__ == "__main__":
    shop().run()
