"""A file's bytes, in memory or still on disk."""

import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO, cast

from treadle_multimodal.io.policy import one_line
from treadle_types.errors import MediaError

HEAD_BYTES = 8192  # enough to tell a file's type
DIGEST_CACHE_MIN_BYTES = 64 << 20  # a larger local file is hashed again only if its stamp has changed


@dataclass(frozen=True)
class Content:
    """A file's bytes, or the path of a local file that has not been read."""

    name: str  # how errors refer to it
    data: bytes = field(default=b"", repr=False)
    path: Path | None = None
    stamp: tuple[int, ...] = ()  # `file_stamp(path)`, to detect a change between hashing and decoding

    def open(self) -> BinaryIO:
        """Opens the bytes for reading. Raises `MediaError` if a local file has changed since it was located."""
        if self.path is None:
            return io.BytesIO(self.data)
        try:
            if file_stamp(self.path) != self.stamp:
                raise MediaError(f"{self.name} changed while it was being read")
            return self.path.open("rb")
        except OSError as error:
            raise MediaError(f"cannot read {self.name}: {one_line(error)}") from error

    @property
    def size(self) -> int:
        return self.stamp[0] if self.path else len(self.data)

    @cached_property
    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the whole file."""
        if self.path is None:
            return hashlib.sha256(self.data).hexdigest()
        return _cached_digest(self) if self.size > DIGEST_CACHE_MIN_BYTES else _digest(self)


def _digest(content: Content) -> str:
    with content.open() as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


_cached_digest = lru_cache(maxsize=256)(_digest)


def file_stamp(path: Path) -> tuple[int, ...]:
    """Returns values that change when the file does. The first is its size."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino  # `cp -p` keeps the mtime
