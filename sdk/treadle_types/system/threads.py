"""A pool of threads for a module to keep."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial


class ThreadPool(ThreadPoolExecutor):
    """It starts afresh in a forked child, where a plain pool would queue work for threads that are not there."""

    def __init__(self, threads: int, name: str, initializer: Callable[[], object] | None = None) -> None:
        start = partial(super().__init__, threads, name, initializer)
        start()
        os.register_at_fork(after_in_child=start)
