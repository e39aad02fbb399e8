"""A thread pool that is safe to keep at module level."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial


class ThreadPool(ThreadPoolExecutor):
    """A pool that resets in a forked child, where a plain one would queue work for threads that do not exist."""

    def __init__(self, threads: int, name: str, initializer: Callable[[], object] | None = None) -> None:
        start = partial(super().__init__, threads, name, initializer)
        start()
        os.register_at_fork(after_in_child=start)
