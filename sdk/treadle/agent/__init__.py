"""`run`: the agent loop, and the tools that it calls."""
