"""Reads a call's local files once, so that the model, its retries and `Reply.messages` all have the same bytes.

Replies may be kept by the thousand, so their copies share a budget of memory. Past it, the oldest copies of files
that have not changed give way to a digest.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

from treadle.concurrency.flow import Flow, Item, Wait, in_thread
from treadle.types.media import fetched, is_volatile
from treadle.types.request import Request, Turn
from treadle_types.errors import MediaError
from treadle_types.media import Media

if TYPE_CHECKING:
    from treadle.types.reply import Reply
    from treadle_multimodal import Content, MediaPolicy

AnyReply = TypeVar("AnyReply", bound="Reply")

MAX_COPY_BYTES = 32 << 20  # a larger file is read in place
BUDGET_BYTES = 256 << 20

_REMOTE_OR_DATA_URL = re.compile(r"data:|(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Snapshot:
    """A local file as the model was given it."""

    def __init__(self, file: "Content", copy: "Content | None") -> None:
        self._file, self._copy = file, copy
        self._digest: str | None = None  # of a copy that was released

    def content(self) -> "Content":
        """Raises `MediaError` if there is no copy, and the file is no longer the same."""
        if copy := self._copy:
            return copy
        with suppress(MediaError):
            if self._digest is None:
                self._file.open().close()  # checks its size, time and inode
                return self._file
            if (current := self._read_again()).digest == self._digest:
                return current
        raise MediaError(
            f"{self._file.name} has changed or gone since the model saw it, so it cannot be in the history"
        )

    def release(self) -> None:
        """Free the copy, unless it is the only one left."""
        with suppress(MediaError):
            if self._copy and self._read_again().data == self._copy.data:
                self._digest = self._copy.digest
                self._copy = None

    def _read_again(self) -> "Content":
        from treadle_multimodal import fetch

        return fetch(self._file.path)


class _Budget:
    """Releases a copy once `BUDGET_BYTES` of later ones have been made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: deque[tuple[ref[Snapshot], int]] = deque()
        self._bytes = 0

    def add(self, snapshot: Snapshot, size: int) -> None:
        size += 4096  # so that tiny files cannot make the queue long
        oldest = []
        with self._lock:
            self._copies.append((ref(snapshot), size))
            self._bytes += size
            while self._bytes > BUDGET_BYTES:
                reference, freed = self._copies.popleft()
                self._bytes -= freed
                oldest.append(reference())
        for old in filter(None, oldest):
            old.release()


_budget = _Budget()


class Snapshots:
    """Those of one request. Files are read under `policy`, which must be the model's."""

    def __init__(self, policy: "MediaPolicy | None") -> None:
        self._policy = policy
        self._snapshots: dict[Media, Snapshot] = {}  # by the item that the model gets

    def take(self, request: Request) -> Generator[Wait, None, Request]:
        """The request with the content of every source that the caller could change or close."""
        if not any(_is_local_file(item) or _is_mutable(item) for item in request.media):
            return request
        return (yield from in_thread(self._take_all, request))

    def attach(self, reply: AnyReply) -> AnyReply:
        """Makes the reply's history hold snapshots, whose memory can be freed, in place of the bytes."""
        for choice in reply.choices if self._snapshots else ():
            choice._turns = self._with_snapshots(choice._turns)
        return reply

    def _take_all(self, request: Request) -> Request:
        from treadle_multimodal import MediaPolicy

        policy = self._policy or MediaPolicy()
        policy.check_items(len(request.media))
        taken = {item: self._take(item, policy) for item in dict.fromkeys(request.media)}
        return request.with_media(taken.__getitem__)

    def _take(self, item: Media, policy: "MediaPolicy") -> Media:
        from treadle_multimodal import fetch, locate_item

        if not _is_local_file(item):
            return fetched(item, policy) if _is_mutable(item) else item
        try:
            file = locate_item(item, policy)
        except MediaError:
            with suppress(OSError, ValueError):
                if not Path(item.source).is_fifo():  # a pipe cannot be read a second time
                    return item  # a model raises the same error in its turn, and a scripted one needs no file
            raise
        if file.path is None:
            return replace(item, source=file)
        copy = fetch(file, policy) if file.size <= min(MAX_COPY_BYTES, policy.max_bytes) else None
        taken = replace(item, source=copy or file)
        snapshot = self._snapshots[taken] = Snapshot(file, copy)
        if copy:
            _budget.add(snapshot, copy.size)
        return taken

    def _with_snapshots(self, turns: Sequence[Turn]) -> list[Turn]:
        def swap(part: Any) -> Any:
            return replace(part, source=self._snapshots[part]) if part in self._snapshots else part

        return [replace(turn, parts=tuple(map(swap, turn.parts))) for turn in turns]


def with_snapshots(
    request: Request, policy: "MediaPolicy | None", work: Callable[[Request], Flow[Item, AnyReply]]
) -> Flow[Item, AnyReply]:
    """Does `work` on the request as its files are now."""
    snapshots = Snapshots(policy)
    return snapshots.attach((yield from work((yield from snapshots.take(request)))))


def resolved(item: Media) -> Media:
    """An item of a reply's history, with its content."""
    return replace(item, source=item.source.content()) if isinstance(item.source, Snapshot) else item


def _is_local_file(item: Media) -> bool:
    source = item.source
    return isinstance(source, PathLike) or (isinstance(source, str) and not _REMOTE_OR_DATA_URL.match(source))


def _is_mutable(item: Media) -> bool:
    return is_volatile(item) or isinstance(item.source, bytearray | memoryview)
