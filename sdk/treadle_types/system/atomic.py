"""Replaces a file in one step, so that a reader, a crash or a full disk never meets half of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from treadle_types.system.file_modes import private_opener


@contextmanager
def atomic_write(path: Path, *, is_cache: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds, and is removed if it fails.

    Args:
        path: The file to replace. It keeps its mode, and a new one is private to its owner.
        is_cache: For a file that has a checksum, and that several processes may write at once. Each gets its own
            temporary file, `*.partial`, and none waits for the disk. Otherwise the temporary file's name is fixed,
            so that one left by a killed process is reused.
    """
    temporary = path.with_name(f"{os.urandom(8).hex()}.partial" if is_cache else f".{path.name}.draft")
    try:
        with open(temporary, "w+b", opener=private_opener) as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            yield file
            if not is_cache:
                sync(file)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def sync(file: BinaryIO) -> None:
    """Wait until what was written to a file is on the disk."""
    file.flush()
    os.fsync(file.fileno())
