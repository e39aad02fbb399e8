"""The rows of a prompt that are embeddings and not tokens."""

from __future__ import annotations

import hashlib
import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from treadle_engine.generation.media.encoder_cache import EncoderCache, EncoderCachePin
from treadle_engine.request import EngineRequest, MediaInput
from treadle_engine.scheduling.sequence import SequenceInputs, Span
from treadle_types.errors import MediaError

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(slots=True)
class _Item:
    positions: list[int]
    pin: EncoderCachePin | None = None
    rows: Tensor | None = None  # [len(positions), width]


class MediaRows:
    """A request's media items. It describes them to the scheduler in `inputs`, and updates that as they encode."""

    def __init__(self, request: EngineRequest, inputs: SequenceInputs, bidirectional: bool) -> None:
        self._inputs = inputs
        self._given = [_scoped(item, request.cache_scope) for item in request.media]
        self._items = [_Item(list(map(int, item.positions))) for item in request.media]
        if bidirectional:
            pictures = (item for item, given in zip(self._items, self._given, strict=True) if not given.is_sound)
            inputs.spans = sorted(span for item in pictures for span in runs(item.positions))
        hashes: dict[int, int] = {}
        for given, item in zip(self._given, self._items, strict=True):
            rope = b"" if request.rope_positions is None else request.rope_positions[item.positions].tobytes()
            hashes.update(zip(item.positions, itertools.count(_content_hash(given.key.encode() + rope) << 32, -1)))
        if request.prompt_embeddings is not None:  # hashed row by row, so that prompts can share a prefix
            rows = np.asarray(request.prompt_embeddings, np.float32)
            hashes.update(enumerate(_content_hash(row.tobytes()) for row in rows))
            self._given.append(MediaInput("", (), embedding=rows))
            self._items.append(_Item(list(range(len(rows)))))
        inputs.media_hashes = hashes
        self.end = max(hashes, default=-1) + 1

    def hold(self, cache: EncoderCache, device: torch.device) -> None:
        """Pin each item in the encoder cache, or copy its given embedding to the device."""
        import torch

        for given, item in zip(self._given, self._items, strict=True):
            if given.embedding is None:
                item.pin = cache.hold(given)
            else:
                item.rows = torch.from_numpy(np.array(given.embedding, np.float32)).to(device)
        self._given = []  # the cache keeps tensors only until they are encoded
        self.collect()

    def collect(self) -> bool:
        """Take the embeddings that have been made since the last call. True if there were any."""
        for item in self._items:
            if item.rows is None and item.pin and (rows := item.pin.entry.embedding) is not None:
                if len(rows) != len(item.positions):
                    raise MediaError(f"a media item has {len(rows)} rows for {len(item.positions)} prompt positions")
                item.rows = rows
        before = len(self._inputs.unencoded)
        self._inputs.unencoded = [item.positions for item in self._items if item.rows is None]
        return len(self._inputs.unencoded) < before

    def wanted(self, start: int) -> EncoderCachePin | None:
        """The first item that must be encoded for the prompt to be computed from `start` on."""
        return next((item.pin for item in self._items if item.rows is None and item.positions[-1] >= start), None)

    def rows(self, start: int, end: int, first_row: int) -> Iterator[tuple[list[int], Tensor]]:
        """Yield, for a chunk at a step's `first_row`, row indices and the [rows, width] embeddings for them."""
        for item in self._items:
            low, high = bisect_left(item.positions, start), bisect_left(item.positions, end)
            if low < high:
                assert item.rows is not None
                yield [first_row + position - start for position in item.positions[low:high]], item.rows[low:high]

    def release(self) -> None:
        while self._items:
            if pin := self._items.pop().pin:
                pin.release()


def runs(positions: Sequence[int]) -> Iterator[Span]:
    for _, group in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        yield run[0], run[-1] + 1


def _scoped(item: MediaInput, scope: str) -> MediaInput:
    """Adds the cache scope to an item's tensors, for a tower that reuses work between items."""
    if not (scope and item.tensors):
        return item
    return replace(item, tensors={**item.tensors, "scope": np.frombuffer(ascii(scope).encode(), np.uint8)})


def _content_hash(content: bytes) -> int:
    return -1 - int.from_bytes(hashlib.sha256(content).digest())
