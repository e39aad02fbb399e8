"""What has been learned of files, by their content, so that a file seen before is not opened again."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from treadle_multimodal.io.content import Content
from treadle_multimodal.io.isolation import decoded
from treadle_multimodal.io.policy import MediaPolicy


class ContentCache:
    """Values under a budget of bytes; the least recently used leave first."""

    def __init__(self, budget: int, most_entries: int = sys.maxsize) -> None:
        self._room, self._most_entries = budget, most_entries
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int = 0) -> None:
        size += 1024  # the key, and Python's own
        with self._lock:
            self._room += self._entries.pop(key, (None, 0))[1] - size
            self._entries[key] = value, size
            while self._room < 0 or len(self._entries) > self._most_entries:
                self._room += self._entries.popitem(last=False)[1][1]


_surveys = ContentCache(32 << 20, most_entries=1024)  # four prompts' worth; a header is quick to read again


def survey(reader: Callable[..., Iterable[Any]], content: Content, policy: MediaPolicy, *args: Hashable) -> list[Any]:
    """All that `reader(content, policy, *args)` yields. It runs as a decoder, and once."""
    key = (reader, (content.path, content.stamp) if content.path else content.digest, policy, args)
    found: list[Any] | None = _surveys.get(key)
    if found is None:
        found = list(decoded(policy, content.name, reader, content, policy, *args))
        _surveys.put(key, found, sum(i.nbytes if isinstance(i, np.ndarray) else len(repr(i)) for i in found))
    return found
