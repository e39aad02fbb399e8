"""The append-only file under every job that resumes: `map(checkpoint=)`, `treadle extract -o` and `treadle batch`.

A record is a line, added in one write, so a crash can only tear the last. Each job has its own format for the lines.
"""

import os
from collections.abc import Iterable, Iterator
from fcntl import LOCK_EX, LOCK_NB, flock
from pathlib import Path
from typing import BinaryIO

from treadle_types.errors import RequestError
from treadle_types.system.atomic import atomic_write, sync
from treadle_types.system.file_modes import make_private, private_opener


class Journal:
    """A file of lines. A new one is private to its owner. Methods raise `OSError` if the disk fails them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._locked: int | None = None  # the descriptor that holds the lock

    def lock(self, output: Path) -> None:
        """Create the file if need be, and hold it until `close`. Raises `RequestError` if another run holds it."""
        with self._open("a+b") as file:
            try:
                flock(file, LOCK_EX | LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    raise BlockingIOError  # the run that held it has just replaced it
            except (BlockingIOError, FileNotFoundError):
                raise RequestError(f"another run is writing {output}") from None
            self._locked = os.dup(file.fileno())

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset. A torn last line has no newline."""
        with self._open("rb") as file:
            offset = file.seek(0)
            for line in file:
                yield offset, line
                offset += len(line)

    def line_at(self, offset: int, limit: int = -1) -> bytes:
        with self._open("rb") as file:
            file.seek(offset)
            return file.readline(limit)

    def append(self, line: bytes, *, durable: bool = False) -> int:
        """Add a line, and return its offset. It survives a kill, and if `durable` a power cut too."""
        with self._open("ab") as file:
            offset = file.tell()
            file.write(line)
            if durable:
                sync(file)
        return offset

    def truncate(self, size: int) -> None:
        with self._open("ab") as file:
            file.truncate(size)

    def rewrite(self, lines: Iterable[bytes]) -> list[int]:
        """Replace all lines in one step, and return their offsets. The new file is locked before it has the name."""
        offsets, unused = [], None
        try:
            with atomic_write(self.path) as file:
                flock(unused := os.dup(file.fileno()), LOCK_EX | LOCK_NB)
                for line in lines:
                    offsets.append(file.tell())
                    file.write(line)
            self._locked, unused = unused, self._locked
        finally:
            if unused is not None:
                os.close(unused)
        return offsets

    def make_private(self) -> None:
        with self._open("rb") as file:
            make_private(file)

    def close(self, *, remove_if_empty: bool = False) -> None:
        """Release the lock."""
        if self._locked is not None:
            if remove_if_empty and not os.fstat(self._locked).st_size:
                self.path.unlink(missing_ok=True)
            os.close(self._locked)
            self._locked = None

    def _open(self, mode: str) -> BinaryIO:
        """A locked journal stays with its file, even if that is renamed."""
        file = self.path if self._locked is None else os.dup(self._locked)
        return open(file, mode, opener=private_opener)  # type: ignore[return-value]
