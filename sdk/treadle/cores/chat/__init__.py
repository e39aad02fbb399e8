"""A chat model in this process, as a core."""
