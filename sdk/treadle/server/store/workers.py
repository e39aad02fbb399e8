"""Which batch workers are alive: each has a file that is locked for as long as it lives."""

from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, flock
from pathlib import Path
from typing import IO


class WorkerRegistry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._locks: dict[str, IO[str]] = {}

    def register(self, worker: str) -> None:
        """Mark a worker as alive until `unregister`, or the end of this process."""
        if worker not in self._locks:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            lock = (self.folder / worker).open("w")
            flock(lock, LOCK_EX)
            self._locks[worker] = lock

    def unregister(self, worker: str) -> None:
        if lock := self._locks.pop(worker, None):
            (self.folder / worker).unlink(missing_ok=True)
            lock.close()


def is_alive(folder: Path, worker: str) -> bool:
    """Whether some process holds the worker's lock. A dead worker's file is removed."""
    try:
        with (folder / worker).open() as lock:
            flock(lock, LOCK_SH | LOCK_NB)
            (folder / worker).unlink()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
