"""Reads a checkpoint's tensors by name, checks their shapes, and hands matrices to a backend."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from treadle_engine.backends.base import Backend, Matrix, Norm
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.formats import FLOAT_TYPES, MatrixFormat, Weight, round_up
from treadle_engine.weights.quantize import quantize
from treadle_engine.weights.store import PackStore
from treadle_types.errors import ModelError

STORED_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
INT8_SHARE = 0.065  # of an int4 model's weights, which brings 4.5 bits a weight to just under 4.75
DERIVED = (".inv_freq", ".position_ids")  # buffers that older checkpoints saved


class Loader:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, dtype: str, quantization: str | None) -> None:
        self.backend = backend
        self._model = checkpoint.name
        files = checkpoint.weight_files()
        self._store = PackStore(files)
        self._read: set[str] = set()
        self._files: dict[str, Path] = {}
        self._stored: dict[str, tuple[str, tuple[int, ...]]] = {}
        for file in files:
            with self._open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    part = tensors.get_slice(name)
                    self._files[name], self._stored[name] = file, (part.get_dtype(), tuple(part.get_shape()))
        sizes = {name: torch.Size(shape).numel() for name, (_, shape) in self._stored.items()}
        largest = self._stored[max(sizes, key=sizes.__getitem__)][0] if sizes else ""
        self.dtype = STORED_TYPES.get(largest, "float32") if dtype == "auto" else dtype
        self._spare_weights = INT8_SHARE * sum(sizes.values())
        self.forms: list[MatrixFormat] = []  # of the matrices made so far
        self._number = quantization or self.dtype
        # A log gets a line now and then, and only from a load that is really long.
        pause = 0.5 if sys.stderr.isatty() else 15
        bar = partial(tqdm, desc="Loading weights", unit="", unit_scale=True, leave=False)
        self.progress = bar(total=sum(sizes.values()), delay=2 * pause, mininterval=pause)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def first_of(self, *names: str) -> str:
        """Of the names that a tensor has had in published checkpoints, the one that this checkpoint uses."""
        return next((name for name in names if name in self), names[0])

    def table(self, name: str, *shape: int) -> Tensor:
        """A tensor as stored. It maps the file, so only the rows that are read take memory."""
        self._check(name, shape)
        with self._open(self._files[name]) as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.table(name, size).to(self.backend.device, torch.float32, copy=True)

    def norm(self, name: str, size: int, eps: float, centred: bool = False) -> Norm:
        bias = self.vector(f"{name}.bias", size) if centred else None
        return Norm(self.vector(f"{name}.weight", size), eps, bias, centred)

    def linear(
        self, layers: Mapping[str, int], inputs: int, *, gated: bool = False, bias: bool = False, delicate: bool = False
    ) -> Matrix:
        """One matrix from one or more layers that share an input, given by name with their output sizes."""
        rows = sum(layers.values())
        number = "int8" if delicate and self._afford_int8(rows * inputs) else self._number
        biases = torch.cat([self.vector(f"{name}.bias", size) for name, size in layers.items()]) if bias else None
        shapes = {f"{name}.weight": (size, inputs) for name, size in layers.items()}
        return self.matrix(shapes, MatrixFormat(number, rows // (2 if gated else 1), inputs, gated), biases)

    def experts(self, name: str, count: int, outputs: int, inputs: int, *, gated: bool = False) -> Matrix:
        form = MatrixFormat(self._number, outputs, inputs, gated, count)
        return self.matrix({name: (count, form.rows, inputs)}, form)

    def head(self, name: str, vocabulary: int, inputs: int) -> list[tuple[slice, Matrix]]:
        """The output matrix, in parts that each give a range of token ids."""
        # Tokenizers number tokens by frequency, so the first quarter holds nearly all of the probability.
        common = round_up(vocabulary // 4, 32)
        if common >= vocabulary or not self._afford_int8(common * inputs):
            common = 0
        parts = [("int8", slice(0, common)), (self._number, slice(common, vocabulary))]
        shapes = {name: (vocabulary, inputs)}
        return [
            (ids, self.matrix(shapes, MatrixFormat(number, ids.stop - ids.start, inputs), head_rows=ids))
            for number, ids in parts
            if ids.stop > ids.start
        ]

    def matrix(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        form: MatrixFormat,
        bias: Tensor | None = None,
        head_rows: slice | None = None,
    ) -> Matrix:
        def load() -> Weight:
            parts = [self.table(name, *shape).reshape(-1, form.inputs) for name, shape in shapes.items()]
            weight = torch.cat(parts) if len(parts) > 1 else parts[0][head_rows or slice(None)]
            if not form.quantized:
                return weight.to(FLOAT_TYPES[form.number])
            # A head's large columns meet large inputs, so they have nothing to hand over.
            quantized = quantize(weight, form, balance=head_rows is None)
            if not quantized.scales.isfinite().all():
                raise ModelError(f"{next(iter(shapes))} of {self._model} holds values that are not finite")
            return quantized

        for name, shape in shapes.items():
            self._check(name, shape)
        # Packing floats is only a copy, so a second copy on disk would buy little.
        shelf = partial(self._store.fetch, f"{list(shapes)} {form} {head_rows}") if form.quantized else None
        matrix = self.backend.matrix(form, load, bias, shelf)
        self.forms.append(form)
        self.progress.update(form.experts * form.rows * form.inputs)
        return matrix

    def check_all_read(self) -> None:
        """A weight that no layer asked for means that the config describes some other model."""
        for name in self._files.keys() - self._read:
            if not name.endswith(DERIVED):
                raise ModelError(f"{self._model} has the weight {name}, for which its config has no place")

    def _afford_int8(self, weights: int) -> bool:
        """In an int4 model, the first matrices that ask stay in int8, for as long as there are bits to spare."""
        if self._number != "int4" or weights > self._spare_weights:
            return False
        self._spare_weights -= weights
        return True

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self:
            raise ModelError(f"{self._model} lacks the weight {name}")
        self._read.add(name)
        dtype, stored = self._stored[name]
        if dtype not in STORED_TYPES:
            raise ModelError(f"{name} of {self._model} is {dtype}; only float32, bfloat16 and float16 are read")
        if stored != shape:
            raise ModelError(f"{name} of {self._model} has shape {list(stored)}, but its config says {list(shape)}")

    def _open(self, file: Path) -> Any:
        try:
            return safe_open(file, framework="pt")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{file.name} of {self._model} is damaged or cut short: {error}") from error
