"""What the readers of one file and of all the files inside it share: the caller's options, and the limits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

MAX_NAME_LENGTH = 200  # of a folder's or a file's own name, whose end is kept


class LimitError(MediaError):
    """A limit that nested files share was passed, so the outermost file is refused."""


@contextmanager
def as_media_error() -> Iterator[None]:
    """Raises a `LimitError` as the public class, since a server names an error to its client by its class."""
    try:
        yield
    except LimitError as error:
        raise MediaError(str(error)) from None


class Attachment(NamedTuple):
    """A file inside a mail, an archive or a PDF."""

    name: str
    data: bytes


@dataclass
class UnpackState:
    """The options for a file, and how much has been unpacked from it so far."""

    name: str  # of the outermost file
    policy: MediaPolicy
    password: str | None = None
    encoding: str | None = None
    files: int = 0
    size: int = 0  # in bytes

    @property
    def bytes_left(self) -> int:
        return self.policy.max_unpacked_bytes - self.size

    def count(self, files: int = 0, size: int = 0) -> None:
        """Counts what is about to be unpacked. Raises `LimitError` if that is too much."""
        self.files += files
        self.size += size
        if self.files > self.policy.max_attachments:
            raise self.too_many_files()
        if self.bytes_left < 0:
            raise self.too_large()

    def check_depth(self, depth: int) -> None:
        if depth > self.policy.max_depth:
            raise LimitError(f"{self.name} has files nested deeper than the limit of {self.policy.max_depth}")

    def too_many_files(self) -> LimitError:
        return LimitError(f"{self.name} holds more than the limit of {self.policy.max_attachments:,} files")

    def too_large(self) -> LimitError:
        return LimitError(f"{self.name} unpacks to more than the limit of {self.policy.max_unpacked_bytes:,} bytes")


class UniqueNames:
    """Makes the names in one container into relative paths that are printable and differ from each other."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def add(self, given: str) -> str:
        printable = "".join(letter if letter.isprintable() else " " for letter in given)
        steps = (step.strip()[-MAX_NAME_LENGTH:] for step in re.split(r"[/\\]", printable))
        name = first = "/".join(step for step in steps if step not in ("", ".", "..")) or "attachment"
        while name in self._repeats:
            self._repeats[first] += 1
            suffix = PurePosixPath(first).suffix
            name = f"{first.removesuffix(suffix)} ({self._repeats[first]}){suffix}"
        self._repeats[name] = 1
        return name
