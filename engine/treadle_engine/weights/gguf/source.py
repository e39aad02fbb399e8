"""A GGUF file's tensors, under transformers' names and in its order of rows."""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle_engine.quantization.formats import FLOAT_TYPES, Coded
from treadle_engine.weights.gguf.blocks import BLOCKS
from treadle_engine.weights.gguf.layout import TensorMapping
from treadle_engine.weights.gguf.names import part_paths
from treadle_engine.weights.reading import WeightFile
from treadle_engine.weights.source import FLOATS, RawRows, Shape, StoredMatrix
from treadle_types.errors import ModelError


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
        weight = self._read(entry)
        values = weight.values(BLOCKS[entry.kind].coding) if isinstance(weight, Coded) else weight
        if entry.negated_exp:
            values = values.float().neg().log()
        return (values.float() - 1 if entry.plus_one else values).view(shape)

    def matrix(self, name: str, shape: Shape, inputs: int) -> StoredMatrix:
        entry = self._claim(name, shape)
        block = BLOCKS.get(entry.kind)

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
        self._claimed.add(name)
        return entry

    def _row_bytes(self, entry: TensorMapping) -> int:
        if entry.kind in FLOATS:
            return entry.shape[-1] * FLOAT_TYPES[FLOATS[entry.kind]].itemsize
        return entry.shape[-1] // BLOCKS[entry.kind].weights * BLOCKS[entry.kind].size

    def _raw_rows(self, entry: TensorMapping) -> Tensor:
        size, part = self._row_bytes(entry), bisect(self._starts, entry.offset) - 1
        offset = entry.offset - self._starts[part] + entry.skipped_rows * size
        return self._parts[part].read(offset, math.prod(entry.shape[:-1]) * size).view(-1, size)

    def _read(self, entry: TensorMapping) -> Tensor | Coded:
        rows = self._raw_rows(entry)
        if entry.kind in FLOATS:
            rows = rows.view(FLOAT_TYPES[FLOATS[entry.kind]])
        if entry.paired_heads:
            rows = (
                rows.view(entry.paired_heads, entry.shape[0] // entry.paired_heads // 2, 2, -1)
                .transpose(1, 2)
                .reshape(rows.shape)
            )
        return rows if entry.kind in FLOATS else BLOCKS[entry.kind].read(rows)
