"""Threads for tools and other work that may hang. They are daemons, so they cannot keep the program from ending."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []
os.register_at_fork(after_in_child=_loops.clear)  # the loop's thread is not copied


def background_loop() -> asyncio.AbstractEventLoop:
    """The event loop for async tools. There is one for the process, since tools may share a client across calls."""
    with _lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_keep_running, args=_loops, name="treadle-tools", daemon=True).start()
        return _loops[0]


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # a tool's own; it reaches the caller through its future
            loop.run_forever()


def on_thread(work: Callable[[], Result], name: str) -> Future[Result]:
    """Run `work` on a new daemon thread, with the caller's context variables."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name=f"treadle-{name}", daemon=True).start()
    return future
