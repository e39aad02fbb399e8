"""Reads a call's files and URLs once, so that the model, its retries and `Reply.messages` all have the same bytes.

Replies may be kept by the thousand, so their copies share a memory budget. Past it, the oldest copies are replaced by
a digest, against which the source is checked if it is read again.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

from treadle.concurrency.flow import Flow, Item, Task, in_thread
from treadle.types.media import Snapshot, fetched, is_url, is_volatile
from treadle.types.request import Request, Turn
from treadle_types.errors import MediaError
from treadle_types.media import Media
from treadle_types.system.threads import ThreadPool

if TYPE_CHECKING:
    from treadle.types.reply import Reply
    from treadle_multimodal import Content, MediaPolicy

AnyReply = TypeVar("AnyReply", bound="Reply")

MAX_COPY_BYTES = 32 << 20  # a larger file is read in place
BUDGET_BYTES = 256 << 20

_REMOTE_OR_DATA_URL = re.compile(r"data:|(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)

_downloads = ThreadPool(32, "treadle-download")  # separate, so that slow hosts do not hold up local work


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


class RequestSnapshots:
    """The snapshots of one request.

    `policy` is the model's. It is None for a model that reads no media, such as a scripted one: URLs are then left
    alone, so that a test needs no network.
    """

    def __init__(self, policy: "MediaPolicy | None") -> None:
        self._policy = policy
        self._snapshots: dict[Media, Snapshot] = {}  # by the item that the model gets

    def take(self, request: Request, download: bool = True) -> Task[Request]:
        """The request with the content of every source that could change. Without `download`, URLs are left."""
        if any(_is_local_file(item) or _is_mutable(item) for item in request.media):
            request = yield from in_thread(self._read_all, request, self._read_local)
        return (yield from self._download_all(request)) if download else request

    def run(self, work: Callable[[Request], Flow[Item, AnyReply]], request: Request) -> Flow[Item, AnyReply]:
        """Download the URLs that `take` left, and then do `work`."""
        return (yield from work((yield from self._download_all(request))))

    def attach(self, reply: AnyReply) -> AnyReply:
        """Put snapshots, whose memory can be freed, in place of the bytes in the reply's history."""
        for choice in reply.choices if self._snapshots else ():
            choice._turns = self._with_snapshots(choice._turns)
        return reply

    def _download_all(self, request: Request) -> Task[Request]:
        if self._policy is None or not any(map(is_url, request.media)):
            return request
        return (
            yield from in_thread(self._read_all, request, self._download, pool=_downloads, status="downloading media")
        )

    def _read_all(self, request: Request, read: Callable[[Media, "MediaPolicy"], Media]) -> Request:
        from treadle_multimodal import MediaPolicy

        policy = self._policy or MediaPolicy()
        policy.check_items(len(request.media))
        taken = {item: read(item, policy) for item in dict.fromkeys(request.media)}
        return request.with_media(taken.__getitem__)

    def _download(self, item: Media, policy: "MediaPolicy") -> Media:
        from treadle_multimodal import locate_item

        if not is_url(item):
            return item
        content = locate_item(item, policy)
        return self._keep(item, content, content, policy)

    def _read_local(self, item: Media, policy: "MediaPolicy") -> Media:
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
        return self._keep(item, file, copy, policy)

    def _keep(self, item: Media, located: "Content", copy: "Content | None", policy: "MediaPolicy") -> Media:
        taken = replace(item, source=copy or located)
        snapshot = self._snapshots[taken] = Snapshot(item, located, copy, policy)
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
    """Read the request's files and URLs now, and do `work` on those bytes."""
    snapshots = RequestSnapshots(policy)
    return snapshots.attach((yield from work((yield from snapshots.take(request)))))


def _is_local_file(item: Media) -> bool:
    source = item.source
    return isinstance(source, PathLike) or (isinstance(source, str) and not _REMOTE_OR_DATA_URL.match(source))


def _is_mutable(item: Media) -> bool:
    return is_volatile(item) or isinstance(item.source, bytearray | memoryview)
