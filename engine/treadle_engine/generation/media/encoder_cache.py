"""Media embeddings by content, under a byte budget. Safe on any thread."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle_engine.request import MediaInput
from treadle_types.errors import RequestError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    Tensors = Mapping[str, NDArray[Any]]


@dataclass(slots=True)
class CachedEmbedding:
    """One media item: its tensors until it is encoded, and then its embedding."""

    key: str
    tensors: Tensors | None  # until it is encoded
    embedding: Tensor | None = None  # [media tokens, width]
    pins: int = 0


class EncoderCachePin:
    """Keeps an item's embedding, or the tensors that make it, from being dropped."""

    def __init__(self, cache: EncoderCache, entry: CachedEmbedding) -> None:
        self._cache = cache
        self._entry: CachedEmbedding | None = entry
        entry.pins += 1

    @property
    def entry(self) -> CachedEmbedding:
        assert self._entry is not None
        return self._entry

    def release(self) -> None:
        """Releasing twice is harmless."""
        with self._cache._lock:
            entry, self._entry = self._entry, None
            if entry is not None:
                entry.pins -= 1
                self._cache._on_release(entry)


class EncoderCache:
    """Pinned items stay whatever the budget; the others leave least recently used first."""

    def __init__(self, budget: int) -> None:
        self.size = 0
        self.encoded = 0
        self.reused = 0
        self._budget = budget
        self._entries: dict[str, CachedEmbedding] = {}
        self._unpinned: OrderedDict[str, int] = OrderedDict()  # the bytes of each
        self._lock = threading.RLock()

    def pin(self, key: str) -> EncoderCachePin | None:
        with self._lock:
            self._unpinned.pop(key, None)
            return EncoderCachePin(self, self._entries[key]) if key in self._entries else None

    def hold(self, item: MediaInput) -> EncoderCachePin:
        """Pin a request's item, keeping its tensors unless an equal item came first."""
        with self._lock:
            if pin := self.pin(item.key):
                self.reused += 1
                return pin
            if item.tensors is None:
                raise RequestError("a media item has no tensors, and its embedding is not pinned")
            self._entries[item.key] = entry = CachedEmbedding(item.key, item.tensors)
            return EncoderCachePin(self, entry)

    def store(self, entry: CachedEmbedding, embedding: Tensor) -> None:
        with self._lock:
            self.encoded += 1
            if entry.pins:  # otherwise it was dropped while it was being encoded
                entry.embedding, entry.tensors = embedding, None
                self.size += embedding.nbytes
                self._evict()

    def resize(self, budget: int) -> None:
        with self._lock:
            self._budget = budget
            self._evict()

    def _on_release(self, entry: CachedEmbedding) -> None:
        if entry.pins:
            return
        if entry.embedding is None:
            del self._entries[entry.key]
        else:
            self._unpinned[entry.key] = entry.embedding.nbytes
            self._evict()

    def _evict(self) -> None:
        while self.size > self._budget and self._unpinned:
            key, size = self._unpinned.popitem(last=False)
            del self._entries[key]
            self.size -= size
