"""A GGUF file's tensors, under transformers' names and in its order of rows."""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle_engine.quantization.formats import FLOAT_TYPES, CodedMatrix
from treadle_engine.weights.gguf.blocks import BLOCKS
from treadle_engine.weights.gguf.names import part_paths
from treadle_engine.weights.gguf.transforms import Runs, TensorMapping
from treadle_engine.weights.reading import WeightFile
from treadle_engine.weights.source import FLOATS, RawRows, Shape, StoredMatrix
from treadle_types.errors import ModelError

PIECE = 1 << 20  # weights that are dequantized at once


class GgufSource:
    """A `WeightSource` for a GGUF file, or for all parts of which it is the first."""

    def __init__(self, model: str, file: Path, table: Mapping[str, Any]) -> None:
        """`table` is the list of tensors that `unpack_header` wrote."""
        self.files, self._model = part_paths(file), model
        self._parts, self.settings = [WeightFile(part, model) for part in self.files], ""
        self._starts = [0, *accumulate(part.stat().st_size for part in self.files[:-1])]
        self._entries = {name: TensorMapping(*entry) for name, entry in table.items()}
        self._claimed: set[str] = set()
        kinds = {entry.kind for entry in self._entries.values()}
        kinds |= {TensorMapping(*entry.keys).kind for entry in self._entries.values() if entry.keys}
        if others := kinds - BLOCKS.keys() - FLOATS.keys():
            raise ModelError(
                f"{self._model} holds {', '.join(sorted(others))}; these are supported: {', '.join(BLOCKS)}"
            )
        self.method = "gguf" if kinds & BLOCKS.keys() else None
        self.dtype = "float32" if kinds == {"F32"} else "bfloat16" if "BF16" in kinds else "float16"
        self.count = sum(math.prod(entry.shape) for entry in self._entries.values())

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> Shape:
        return tuple(self._entries[name].shape) if name in self else ()

    def finish(self) -> Iterable[str]:
        return sorted(self._entries.keys() - self._claimed)

    def floats(self, name: str, shape: Shape) -> Tensor:
        entry = self._claim(name, shape)
        values = self._values(entry)
        if entry.negated_exp:
            values = values.float().neg().log()
        return (values.float() - 1 if entry.plus_one else values).view(shape)

    def matrix(self, name: str, shape: Shape, inputs: int) -> StoredMatrix:
        entry = self._claim(name, shape)
        block = BLOCKS.get(entry.kind)
        if entry.keys:
            return StoredMatrix(partial(self._keys_and_values, entry))
        if block and entry.as_floats:
            halves = partial(self._values, entry)
            raw = RawRows(lambda: halves().view(torch.uint8), 2 * entry.width, lambda rows: rows.view(torch.float16))
            return StoredMatrix(halves, raw=raw)
        if block and entry.columns:  # blocks span several heads, so the inputs are reordered and not the codes
            return StoredMatrix(partial(self._read, entry), replace(block.coding, ordered=True), b"value heads")

        def values(rows: Tensor) -> Tensor:
            return block.read(rows).values(block.coding) if block else rows.view(FLOAT_TYPES[FLOATS[entry.kind]])

        raw = RawRows(partial(self._raw_rows, entry), self._row_bytes(entry), values)
        return StoredMatrix(partial(self._read, entry), block.coding if block else None, raw=raw)

    def transposed_matrix(self, name: str, shape: Shape) -> StoredMatrix:
        raise ModelError(f"{name} of {self._model} is stored transposed, which is not supported")

    def _claim(self, name: str, shape: Shape) -> TensorMapping:
        if name not in self:
            raise ModelError(f"{self._model} lacks the weight {name}")
        entry = self._entries[name]
        if tuple(entry.shape) != shape or (entry.paired_heads and shape[0] % (2 * entry.paired_heads)):
            raise ModelError(f"{name} of {self._model} has shape {entry.shape}, but its header says {list(shape)}")
        if entry.kind in BLOCKS and len(shape) == 1:
            raise ModelError(f"{name} of {self._model} is a vector in {entry.kind}; only matrices may be quantized")
        self._claimed.add(name)
        return entry

    def _row_bytes(self, entry: TensorMapping) -> int:
        if entry.kind in FLOATS:
            return entry.width * FLOAT_TYPES[FLOATS[entry.kind]].itemsize
        return entry.width // BLOCKS[entry.kind].weights * BLOCKS[entry.kind].size

    def _raw_rows(self, entry: TensorMapping) -> Tensor:
        """The rows' bytes, in transformers' order."""
        size, part = self._row_bytes(entry), bisect(self._starts, entry.offset) - 1
        offset = entry.offset - self._starts[part] + entry.skipped_rows * size
        count = max(map(sum, entry.rows), default=entry.row_count)
        rows = self._parts[part].read(offset, count * size).view(-1, size)
        if entry.paired_heads:
            return rows.view(entry.paired_heads, -1, 2, size).transpose(1, 2).reshape(rows.shape)
        return rows[_indices(entry.rows)] if entry.rows else rows

    def _read(self, entry: TensorMapping) -> Tensor | CodedMatrix:
        rows = self._raw_rows(entry)
        if entry.kind in FLOATS:
            floats = rows.view(FLOAT_TYPES[FLOATS[entry.kind]])
            return floats[:, _indices(entry.columns)] if entry.columns else floats
        order = _indices(entry.columns).argsort().int()[None] if entry.columns else None
        return BLOCKS[entry.kind].read(rows)._replace(order=order)

    def _values(self, entry: TensorMapping) -> Tensor:
        """The dequantized rows. A table that is `as_floats` can be gigabytes, so it is float16, and made in pieces."""
        if not (block := BLOCKS.get(entry.kind)):
            return self._raw_rows(entry).view(FLOAT_TYPES[FLOATS[entry.kind]])
        values = torch.empty(entry.row_count, entry.width, dtype=torch.float16 if entry.as_floats else torch.float32)
        step = max(1, PIECE // entry.width)
        for piece, rows in zip(values.split(step), self._raw_rows(entry).split(step), strict=True):
            piece.copy_(block.read(rows).values(block.coding))
        return values

    def _keys_and_values(self, entry: TensorMapping) -> Tensor:
        """Latent attention's `kv_b_proj`. The file has each head's keys transposed, so they cannot stay quantized."""
        keys = TensorMapping(*entry.keys)
        heads, rank, key_size = keys.shape
        values = entry._replace(shape=[entry.shape[0] - heads * key_size, rank])
        parts = self._values(keys).view(keys.shape).mT, self._values(values).view(heads, -1, rank)
        return torch.cat([part.float() for part in parts], 1).flatten(0, 1)


def _indices(runs: Runs) -> Tensor:
    return torch.cat([torch.arange(first, first + count) for first, count in runs])
