"""Subprocesses for work that may hang or crash. None outlives this process, or holds up its exit."""

import concurrent.futures.thread  # noqa: F401  (so that its hook at exit, which waits for the threads, follows ours)
import fcntl
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from treadle_types.errors import ServerError

_running: set["Child"] = set()
_exiting = threading.Event()


class Child:
    """Runs `module.serve(*arguments)` in a fresh Python, so that callers need no `__main__` guard."""

    def __init__(self, module: str, *arguments: str) -> None:
        check_not_exiting()
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", buffering=0)
        try:
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {module}; {module}.serve(*{arguments!r})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[watched],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is this process's business
            )
            # However this process dies, the lifeline closes, and SIGIO ends the child even inside native code.
            fcntl.fcntl(watched, fcntl.F_SETOWN, self.process.pid)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(watched)
        _running.add(self)

    @contextmanager
    def killed_after(self, seconds: float) -> Iterator[threading.Event]:
        """The event says whether it came to that."""
        late = threading.Event()

        def expire() -> None:
            late.set()
            self.process.kill()

        watch = later(seconds, expire)
        try:
            yield late
        finally:
            watch.cancel()

    def stop(self) -> None:
        _running.discard(self)
        with suppress(OSError), self._lifeline, self.process:
            self.process.kill()


def answer_channel() -> BinaryIO:
    """A child's standard output, which whatever its libraries print no longer reaches."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return answers


def later(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def check_not_exiting() -> None:
    if _exiting.is_set():
        raise ServerError("the program is exiting")


def _end_all() -> None:
    _exiting.set()
    for child in list(_running):
        child.process.kill()
        child.process.wait()


def _disown() -> None:
    while _running:
        _running.pop()._lifeline.close()


# `atexit` is too late: by then Python has waited for the threads that wait for the children.
with suppress(RuntimeError):  # first imported while exiting
    threading._register_atexit(_end_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_disown)
