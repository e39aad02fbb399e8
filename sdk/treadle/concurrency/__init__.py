"""Logic written once as a generator, and run from a thread or under asyncio; with time limits and progress."""
