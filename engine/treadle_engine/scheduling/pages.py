"""Pools of KV pages and recurrent-state slots, with reference counts and the prefix cache's index."""

import hashlib
import marshal
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from threading import Event
from typing import NamedTuple

from treadle_engine.scheduling.plan import PAGE_TOKENS

Content = tuple[int, ...]  # a page's tokens; a media row is a negative hash of its item's key


class _PrefixEntry(NamedTuple):
    parent: bytes
    content: Content
    digest: bytes  # of the scope and all content up to this page's end: the next page's parent


class PrefixMatch(NamedTuple):
    """A cached page that begins with the same tokens as the next page of a prompt."""

    page: int
    length: int  # tokens in common
    digest: bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def scope_digest(scope: str) -> bytes:
    """The parent of every first page in a scope."""
    return hashlib.sha256(f"scope {scope!a}".encode()).digest()


class Pool:
    """Pages with reference counts. An unreferenced page is idle if it is in the prefix cache, and otherwise free.

    Up to `idle_limit` idle pages are kept before one is evicted in preference to touching new memory. A page that has
    expired (see `keep_until`) is evicted for that at once.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self._idle_limit = size if idle_limit is None else idle_limit
        self._ref_counts: list[int] = []  # grows as pages are first touched
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._entries: dict[int, _PrefixEntry] = {}
        self._children: dict[bytes, list[tuple[Content, int]]] = {}
        self._expiry: dict[int, Event | None] = {}  # by page; None if it never expires
        self._expiring: dict[Event, dict[int, None]] = {}  # each event's pages, in order

    @property
    def touched(self) -> int:
        return len(self._ref_counts)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts) + len(self._free) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._ref_counts[page]

    def allocate(self) -> int:
        """Take one of the `available` pages: a free or expired one, else a new one or the oldest idle one."""
        if not self._free and (self._idle_limit < self.size or self.touched == self.size):
            self._free_expired()
        if self._free:
            page = self._free.pop()
        elif len(self._idle) > self._idle_limit or self.touched == self.size:
            page, _ = self._idle.popitem(last=False)
            self._unregister(page)
        else:
            page = self.touched
            self._ref_counts.append(0)
        self._ref_counts[page] = 1
        self._forget_expiry(page)
        return page

    def keep_until(self, pages: Sequence[int], event: Event | None) -> None:
        """Let pages expire once `event` is set, unless a sequence with another event, or none, has used them too."""
        for page in pages:
            if event and page not in self._expiry:
                self._expiry[page] = event
                self._expiring.setdefault(event, {})[page] = None
            elif not event or self._expiry[page] is not event:
                self._forget_expiry(page)
                self._expiry[page] = None

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._ref_counts[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so a sequence is evicted from its end, and its start stays useful
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                if page in self._entries:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def _free_expired(self) -> None:
        """Frees one page at most, the latest of its event, so that a prompt's start stays useful."""
        expired = (page for event, pages in self._expiring.items() if event.is_set() for page in reversed(pages))
        if (page := next(filter(self._idle.__contains__, expired), None)) is not None:
            del self._idle[page]
            self._unregister(page)
            self._free.append(page)

    def _forget_expiry(self, page: int) -> None:
        if event := self._expiry.pop(page, None):
            del self._expiring[event][page]
            if not self._expiring[event]:
                del self._expiring[event]

    def _unregister(self, page: int) -> None:
        if entry := self._entries.pop(page, None):
            siblings = self._children[entry.parent]
            del siblings[bisect_left(siblings, (entry.content,))]
            if not siblings:
                del self._children[entry.parent]

    def _register(self, page: int, entry: _PrefixEntry) -> None:
        siblings = self._children.setdefault(entry.parent, [])
        siblings.insert(bisect_left(siblings, (entry.content,)), (entry.content, page))
        self._entries[page] = entry


class PagePool(Pool):
    """KV pages, full or partial, indexed by the hash of the tokens before them.

    The entries under one hash are sorted and none is a prefix of another, so bisection finds the longest match.
    """

    def find(self, parent: bytes, content: Content) -> PrefixMatch | None:
        """Return the cached page after `parent` that shares the longest prefix with `content`."""
        siblings = self._children.get(parent, ())
        place = bisect_left(siblings, (content,))
        best, length = 0, 0
        for listed, page in siblings[max(place - 1, 0) : place + 1]:
            if (common := _common_length(listed, content)) > length:
                best, length = page, common
        return PrefixMatch(best, length, self._entries[best].digest) if length else None

    def publish(self, page: int, parent: bytes, content: Content) -> bytes:
        """Register a held page's computed tokens in the prefix cache, and return the page's hash."""
        # Far quicker than `repr`. Later versions of the format depend on which objects are shared.
        digest = hashlib.sha256(parent + marshal.dumps(content, 2)).digest()
        self._unregister(page)
        if match := self.find(parent, content):
            if match.length == len(self._entries[match.page].content):
                self._unregister(match.page)  # this page supersedes the other
                if match.page in self._idle:
                    del self._idle[match.page]
                    self._free.append(match.page)
            elif match.length == len(content):
                return digest
        self._register(page, _PrefixEntry(parent, content, digest))
        return digest


class SlotPool(Pool):
    """Slots of recurrent state. A state can be reused only by a sequence that starts with all of its tokens."""

    def find(self, parent: bytes, content: Content) -> PrefixMatch | None:
        """Return the cached state whose tokens after `parent` are the longest prefix of `content`."""
        for listed, slot in reversed(self._children.get(parent, ())):
            if listed == content[: len(listed)]:
                return PrefixMatch(slot, len(listed), parent)
        return None

    def publish(self, slot: int, parent: bytes, content: Content) -> None:
        """Register a held slot in the prefix cache. It must not be written afterwards."""
        match = self.find(parent, content)
        if match is None or match.length < len(content):
            self._register(slot, _PrefixEntry(parent, content, parent))


def _common_length(first: Content, second: Content) -> int:
    if first != second:
        for length, (token, other) in enumerate(zip(first, second, strict=False)):
            if token != other:
                return length
    return min(len(first), len(second))
