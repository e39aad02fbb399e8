"""Progress through a list of files: a bar on a terminal, and an occasional line in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from treadle.cli.console import notice, printable
from treadle.concurrency import progress


class FileProgress:
    """Shows progress from a thread of its own, so that it keeps updating during a slow file."""

    def __init__(self, total: int, unit: str = "file") -> None:
        self._total, self._unit = total, unit
        self._done, self._status = 0, ""
        self._started_at = self._logged_at = time.monotonic()
        self._bar = tqdm(total=total, unit=unit, file=sys.stderr, leave=False, disable=None, smoothing=0)
        self._print_lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._refresh_loop, name="treadle-progress", daemon=True)
        self._thread.start()

    def set_status(self, status: str) -> None:
        """Set the text that says what is happening to the current file."""
        self._status = status

    @contextmanager
    def step(self) -> Iterator[None]:
        """Counts one file, and keeps the bar out of the way of what is printed about it."""
        with self._print_lock:
            self._bar.clear()
            yield
            self._done, self._status = self._done + 1, ""
            self._bar.update()
            self._show()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._bar.close()

    def _refresh_loop(self) -> None:
        while not self._closed.wait(progress.REFRESH_SECONDS):
            with self._print_lock:
                self._show()

    def _show(self) -> None:
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(printable(self._status))
        elif self._done < self._total and now - self._logged_at > progress.SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = now
            status = f"; {self._status}" if self._status else ""
            notice(f"{self._done} of {self._total} {self._unit}s{status} [{progress.clock(now - self._started_at)}]")
