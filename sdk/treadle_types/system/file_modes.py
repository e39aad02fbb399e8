"""Keeps files that hold prompts, answers or documents private to their owner."""

import os
import stat
from contextlib import suppress
from typing import IO, Any

OWNER_ONLY = 0o600


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`. A file that it creates is private from the start."""
    return os.open(path, flags, OWNER_ONLY)


def make_private(file: IO[Any]) -> None:
    """Take away what other users may do with an existing file."""
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        with suppress(OSError):  # it is another user's, or the file system has no modes
            os.fchmod(file.fileno(), status.st_mode & stat.S_IRWXU)
