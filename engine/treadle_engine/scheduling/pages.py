"""The cache's bookkeeping: which pages and state slots are held, and which tokens can be found again in them."""

import hashlib
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from treadle_engine.scheduling.plan import PAGE_TOKENS

Content = tuple[int, ...]  # a page's tokens; a media row stands as a negative number made from its item's key


class _Listing(NamedTuple):
    parent: bytes
    content: Content
    digest: bytes  # of the scope and all content up to this page's end: the next page's parent


class Match(NamedTuple):
    page: int
    length: int  # tokens in common
    digest: bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def scope_digest(scope: str) -> bytes:
    """The parent of every first page in a scope."""
    return hashlib.sha256(f"scope {scope!a}".encode()).digest()


class Pool:
    """Pages with reference counts. A page that nobody holds is idle while it is listed, and otherwise blank."""

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self._idle_limit = size if idle_limit is None else idle_limit
        self._holders: list[int] = []  # grows as pages are first touched
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._listings: dict[int, _Listing] = {}
        self._children: dict[bytes, list[tuple[Content, int]]] = {}

    @property
    def touched(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - len(self._holders) + len(self._blank) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self) -> int:
        """Take one of the `available` pages. An untouched one costs memory, so it comes last, within reason."""
        if self._blank:
            page = self._blank.pop()
        elif len(self._idle) > self._idle_limit or self.touched == self.size:
            page, _ = self._idle.popitem(last=False)
            self._unlist(page)
        else:
            page = self.touched
            self._holders.append(0)
        self._holders[page] = 1
        return page

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so a sequence is evicted from its end, and its start stays useful
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._listings:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _unlist(self, page: int) -> None:
        if listing := self._listings.pop(page, None):
            siblings = self._children[listing.parent]
            del siblings[bisect_left(siblings, (listing.content,))]
            if not siblings:
                del self._children[listing.parent]

    def _list(self, page: int, listing: _Listing) -> None:
        siblings = self._children.setdefault(listing.parent, [])
        siblings.insert(bisect_left(siblings, (listing.content,)), (listing.content, page))
        self._listings[page] = listing


class PagePool(Pool):
    """Whole and partial pages are listed under the digest of what precedes them.

    Each such list is sorted and no entry begins another, so the longest match for some content is next to where that
    content would go.
    """

    def find(self, parent: bytes, content: Content) -> Match | None:
        """The listed page that starts with the most of `content`."""
        siblings = self._children.get(parent, ())
        place = bisect_left(siblings, (content,))
        best, length = 0, 0
        for listed, page in siblings[max(place - 1, 0) : place + 1]:
            if (common := _common_length(listed, content)) > length:
                best, length = page, common
        return Match(best, length, self._listings[best].digest) if length else None

    def publish(self, page: int, parent: bytes, content: Content) -> bytes:
        """List what has been computed so far in a held page, and return its digest."""
        digest = hashlib.sha256(parent + repr(content).encode()).digest()
        self._unlist(page)
        if match := self.find(parent, content):
            if match.length == len(self._listings[match.page].content):
                self._unlist(match.page)  # this page has all that the other has, and is fresher
                if match.page in self._idle:
                    del self._idle[match.page]
                    self._blank.append(match.page)
            elif match.length == len(content):
                return digest
        self._list(page, _Listing(parent, content, digest))
        return digest


class SlotPool(Pool):
    """A slot holds a recurrent state, which serves only a sequence that has every token it was made from."""

    def find(self, parent: bytes, content: Content) -> Match | None:
        """The listed state that has read the most of `content`, and nothing else, since `parent`."""
        for listed, slot in reversed(self._children.get(parent, ())):
            if listed == content[: len(listed)]:
                return Match(slot, len(listed), parent)
        return None

    def publish(self, slot: int, parent: bytes, content: Content) -> None:
        """List a held slot, which must not be written from now on."""
        match = self.find(parent, content)
        if match is None or match.length < len(content):
            self._list(slot, _Listing(parent, content, parent))


def _common_length(first: Content, second: Content) -> int:
    if first != second:
        for length, (one, other) in enumerate(zip(first, second, strict=False)):
            if one != other:
                return length
    return min(len(first), len(second))
