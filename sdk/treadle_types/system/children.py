"""Subprocesses for work that may hang or crash. None outlives this process, or holds up its exit."""

import concurrent.futures.thread  # noqa: F401  (so that its exit hook, which joins threads, runs after ours)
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
        read_end, write_end = os.pipe()
        self._parent_pipe = os.fdopen(write_end, "wb", buffering=0)
        try:
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {module}; {module}.serve(*{arguments!r})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[read_end],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # so that Ctrl-C reaches only this process
            )
            # However this process dies, the pipe closes, and SIGIO ends the child even inside native code.
            fcntl.fcntl(read_end, fcntl.F_SETOWN, self.process.pid)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(read_end)
        _running.add(self)

    @contextmanager
    def killed_after(self, seconds: float) -> Iterator[threading.Event]:
        """Kill the child if the block takes longer than this. The event is set if it was killed."""
        timed_out = threading.Event()

        def expire() -> None:
            timed_out.set()
            self.process.kill()

        timer = call_later(seconds, expire)
        try:
            yield timed_out
        finally:
            timer.cancel()

    def stop(self) -> None:
        _running.discard(self)
        with suppress(OSError), self._parent_pipe, self.process:
            self.process.kill()


def take_stdout() -> BinaryIO:
    """In a child, take standard output for its answers. Anything that libraries print goes to standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return answers


def call_later(seconds: float, action: Callable[[], None]) -> threading.Timer:
    """Call `action` after a delay, on a daemon thread."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def check_not_exiting() -> None:
    if _exiting.is_set():
        raise ServerError("the program is exiting")


def _kill_all() -> None:
    _exiting.set()
    for child in list(_running):
        child.process.kill()
        child.process.wait()


def _forget_children() -> None:
    """In a forked process, let go of the parent's children, which must still end with the parent."""
    while _running:
        _running.pop()._parent_pipe.close()


# `atexit` is too late: by then Python has waited for the threads that wait for the children.
with suppress(RuntimeError):  # first imported while exiting
    threading._register_atexit(_kill_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_children)
