"""An MCP server for the tests, on standard input and output."""

import base64
import os

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test")


@server.tool()
def double(n: int) -> int:
    """Twice a number."""
    return 2 * n


@server.tool()
def process() -> int:
    return os.getpid()


@server.tool()
def picture(data: str) -> Image:
    return Image(data=base64.b64decode(data), format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
