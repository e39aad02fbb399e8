"""A small MCP server, on standard input and output, that `agent.py` starts."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

SHELVES = {"LAMP-7": 9, "KETTLE-2": 40, "CHAIR-5": 0}

server = MCPServer("warehouse", log_level="WARNING")


@server.tool()
def count_stock(product_code: str) -> dict[str, int]:
    """Count the units of a product that are in the warehouse."""
    if product_code not in SHELVES:
        raise ToolError(f"no product has the code {product_code}; take the code from the order")
    return {"units_in_stock": SHELVES[product_code]}


if __name__ == "__main__":
    server.run()
