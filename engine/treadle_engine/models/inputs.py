"""The fixed index buffers that recorded passes read, and how a step plan fills them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk


class InputBuffers:
    """The int32 inputs of a step, on the host. A buffer that the model does not need is None."""

    def __init__(self, rows: int, entries: int, *, axes: int, windows: bool, spans: bool, slots: bool) -> None:
        self.tokens, self.positions, self.tables, self.adapters = (_indices(rows) for _ in range(4))  # each [rows]
        self.pages = _indices(entries)  # page tables, end to end
        self.window_pages = _indices(entries) if windows else None  # the same for sliding-window layers
        self.reach = _indices(rows) if spans else None  # the last position that each row attends to
        self.slots = _indices(rows) if slots else None  # each row's recurrent state
        self.axes = _indices(rows, axes) if axes > 1 else None  # positions for multi-axis rope

    def batch(self, rows: int, windowed: bool = False) -> Batch:
        pages = self.window_pages if windowed and self.window_pages is not None else self.pages
        columns = (first_rows(column, rows) for column in (self.reach, self.slots))
        return Batch(
            torch.from_numpy(self.positions[:rows]),
            torch.from_numpy(self.tables[:rows]),
            torch.from_numpy(pages),
            *columns,
        )

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Writes a step's chunks into the buffers, and returns the number of rows."""
        row = entry = 0
        extras = any(column is not None for column in (self.window_pages, self.reach, self.slots, self.axes))
        for chunk in chunks:
            end, used = row + len(chunk.tokens), pages_for(chunk.start + len(chunk.tokens))
            self.tokens[row:end] = chunk.tokens
            self.positions[row:end] = range(chunk.start, chunk.start + end - row)
            self.tables[row:end] = entry
            self.pages[entry : entry + used] = chunk.pages[:used]
            if extras:
                self._fill_extras(chunk, slice(row, end), slice(entry, entry + used))
            row, entry = end, entry + used
        return row

    def _fill_extras(self, chunk: Chunk, rows: slice, entries: slice) -> None:
        positions = self.positions[rows]
        if self.window_pages is not None:
            pages = chunk.pages if chunk.window_pages is None else chunk.window_pages
            self.window_pages[entries] = pages[: entries.stop - entries.start]
        if self.reach is not None:
            self.reach[rows] = positions
            for start, end in chunk.spans:
                self.reach[rows][(positions >= start) & (positions < end)] = min(end - 1, positions[-1])
        if self.slots is not None:
            self.slots[rows] = chunk.slot
        if self.axes is not None and self.axes.shape[1] == 2:  # LongRoPE: short and long sequences
            self.axes[rows] = positions[:, None] * [not chunk.long, chunk.long]
        elif self.axes is not None:
            self.axes[rows] = positions[:, None] if chunk.rope_positions is None else chunk.rope_positions


def first_rows(column: NDArray[np.int32] | None, rows: int) -> Tensor | None:
    return None if column is None else torch.from_numpy(column[:rows])


def _indices(*shape: int) -> NDArray[np.int32]:
    return np.zeros(shape, np.int32)
