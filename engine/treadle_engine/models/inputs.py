"""The fixed index buffers that recorded passes read, and how a step plan fills them."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk


class InputBuffers:
    """The int32 inputs of a step, on the host. A buffer that the model does not need is None."""

    def __init__(
        self, rows: int, entries: int, *, axes: int, windows: bool, spans: bool, slots: bool, unread: bool = False
    ) -> None:
        self.tokens, self.positions, self.tables, self.adapters = (_indices(rows) for _ in range(4))  # each [rows]
        self.pages = _indices(entries)  # page tables, end to end
        self.window_pages = _indices(entries) if windows else None  # the same for sliding-window layers
        self.reach = _indices(rows) if spans else None  # the last position that each row attends to
        self.slots = _indices(rows) if slots else None  # each row's recurrent state
        self.unread = _indices(rows) if unread else None  # 1 for each chunk's `unread` rows
        self.axes = _indices(rows, axes) if axes > 1 else None  # positions for multi-axis rope
        self.long = _indices(rows) if axes == 2 else None  # LongRoPE: 1 for the rows of long sequences

    def batch(self, rows: int, windowed: bool = False) -> Batch:
        pages = self.window_pages if windowed and self.window_pages is not None else self.pages
        columns = (first_rows(column, rows) for column in (self.reach, self.slots, self.unread))
        return Batch(
            torch.from_numpy(self.positions[:rows]),
            torch.from_numpy(self.tables[:rows]),
            torch.from_numpy(pages),
            *columns,
        )

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Writes a step's chunks into the buffers, and returns the number of rows."""
        tokens: list[int] = []
        pages, counts, entries = array("i"), [], []
        for chunk in chunks:
            tokens += chunk.tokens
            counts.append(count := len(chunk.tokens))
            entries.append(len(pages))
            used = -(-(chunk.start + count) // PAGE_TOKENS)
            pages.extend(chunk.pages if len(chunk.pages) == used else chunk.pages[:used])
        rows = len(tokens)
        self.tokens[:rows], self.pages[: len(pages)] = tokens, pages
        if rows == len(chunks) and all(counts):  # a row each
            self.positions[:rows], self.tables[:rows] = [chunk.start for chunk in chunks], entries
        else:
            self.positions[:rows] = [
                position for chunk in chunks for position in range(chunk.start, chunk.start + len(chunk.tokens))
            ]
            self.tables[:rows] = np.repeat(entries, counts)
        if self.unread is not None:
            self.unread[:rows] = [index < chunk.unread for chunk in chunks for index in range(len(chunk.tokens))]
        self._fill_extras(chunks, counts, rows)
        return rows

    def keep(self, rows: NDArray[np.intp]) -> None:
        """Moves these rows to the front of the buffers that layers read."""
        for column in (self.positions, self.tables, self.adapters, self.reach, self.slots, self.unread):
            if column is not None:
                column[: len(rows)] = column[rows]

    def _fill_extras(self, chunks: Sequence[Chunk], counts: list[int], rows: int) -> None:
        positions = self.positions[:rows]
        if self.window_pages is not None:
            pages = array("i")
            for chunk, count in zip(chunks, counts, strict=True):
                window_pages = chunk.pages if chunk.window_pages is None else chunk.window_pages
                pages.extend(window_pages[: -(-(chunk.start + count) // PAGE_TOKENS)])
            self.window_pages[: len(pages)] = pages
        if self.slots is not None:
            self.slots[:rows] = np.repeat([chunk.slot for chunk in chunks], counts)
        if self.reach is not None:
            self.reach[:rows] = positions
            for chunk, count, stop in zip(chunks, counts, accumulate(counts), strict=True):
                for start, end in chunk.spans:
                    own_positions = positions[stop - count : stop]
                    inside = (own_positions >= start) & (own_positions < end)
                    self.reach[stop - count : stop][inside] = min(end - 1, own_positions[-1])
        if self.axes is not None and self.long is not None:
            self.long[:rows] = long = np.repeat([chunk.long for chunk in chunks], counts)
            self.axes[:rows, 0], self.axes[:rows, 1] = positions * (1 - long), positions * long
        elif self.axes is not None:
            self.axes[:rows] = positions[:, None]
            for chunk, count, stop in zip(chunks, counts, accumulate(counts), strict=True):
                if chunk.rope_positions is not None:
                    self.axes[stop - count : stop] = chunk.rope_positions


def first_rows(column: NDArray[np.int32] | None, rows: int) -> Tensor | None:
    return None if column is None else torch.from_numpy(column[:rows])


def _indices(*shape: int) -> NDArray[np.int32]:
    return np.zeros(shape, np.int32)
