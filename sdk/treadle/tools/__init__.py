"""The tools that a model may call: typed Python functions, and those of MCP servers."""
