"""Caches what is read from files by their content, so that a file seen before is not opened again."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.policy import MediaPolicy


class ContentCache:
    """A thread-safe LRU cache with a budget in bytes."""

    def __init__(self, budget: int, max_entries: int = sys.maxsize) -> None:
        self._free_bytes, self._max_entries = budget, max_entries
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int = 0) -> None:
        size += 1024  # for the key and Python's object overhead
        with self._lock:
            self._free_bytes += self._entries.pop(key, (None, 0))[1] - size
            self._entries[key] = value, size
            while self._free_bytes < 0 or len(self._entries) > self._max_entries:
                self._free_bytes += self._entries.popitem(last=False)[1][1]


_probe_results = ContentCache(32 << 20, max_entries=1024)  # four prompts' worth; a header is quick to read again


def cached_probe(
    reader: Callable[..., Iterable[Any]], content: Content, policy: MediaPolicy, *args: Hashable
) -> list[Any]:
    """Returns the items of `reader(content, policy, *args)`, run as a decoder and cached by the file's content."""
    key = (reader, (content.path, content.stamp) if content.path else content.digest, policy, args)
    found: list[Any] | None = _probe_results.get(key)
    if found is None:
        found = list(run_decoder(policy, content.name, reader, content, policy, *args))
        _probe_results.put(key, found, sum(i.nbytes if isinstance(i, np.ndarray) else len(repr(i)) for i in found))
    return found
