"""Reads a checkpoint's tensors by name, checks their shapes, and hands matrices to a backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Matrix, Norm
from treadle_engine.progress import progress_bar
from treadle_engine.quantization.formats import FLOAT_TYPES, CodedMatrix, Coding, MatrixFormat, Weight, round_up
from treadle_engine.quantization.mix import Int4Mix
from treadle_engine.quantization.quantize import quantize, quantize_fp8
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.dtypes import choose_dtype
from treadle_engine.weights.packs.prefetch import listing_path, write_listing
from treadle_engine.weights.rows import WeightRows, join
from treadle_engine.weights.safetensors.published import SafetensorsSource
from treadle_engine.weights.source import RawRows, StoredMatrix, WeightSource
from treadle_engine.weights.store import PackStore
from treadle_types.errors import ModelError
from treadle_types.system.freed_memory import release_freed_memory

LARGE_TABLE_BYTES = 32 << 20  # a smaller table is simply kept in memory
TokenTable = Tensor | Callable[[Sequence[int]], Tensor]


class WeightLoader:
    """Turns named checkpoint tensors into a backend's matrices and norms, quantizing them if asked."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, dtype: str, quantization: str | None, keep_float32: bool = False
    ) -> None:
        self.backend = backend
        self._model = checkpoint.name
        self._source = source = open_source(checkpoint)
        if quantization and source.method:
            raise ModelError(f"{checkpoint.name} is already quantized ({source.method}); leave quantization unset")
        self.quantization = quantization or source.method
        self._store = PackStore(source.files, source.settings)
        self._listing = listing_path(checkpoint.name, dtype, quantization)
        self._skipped: tuple[str, ...] = ()
        self.dtype = choose_dtype(checkpoint, backend, dtype, source.dtype, keep_float32)
        self.unread_by_all_ranks: set[str] | None = None  # if other processes load some of the model
        self.mix = Int4Mix(source.count, any_bits=backend.device.type == "cpu" and backend.name != "triton")
        self.forms: list[MatrixFormat] = []  # of the matrices made so far
        self._table_bytes = 0
        self.number = quantization or self.dtype  # the format of new matrices: a float type, "int8", "int4" or "fp8"
        self.progress = progress_bar("Loading weights", source.count)

    def __contains__(self, name: str) -> bool:
        return name in self._source

    @property
    def loaded_bytes(self) -> int:
        """What the matrices and tables take, as they were loaded."""
        return self._table_bytes + sum(form.experts * form.rows * form.row_bytes for form in self.forms)

    def first_of(self, *names: str) -> str:
        """The first of these names that the checkpoint has, or else the first."""
        return next((name for name in names if name in self), names[0])

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's stored shape, or () if there is none of exactly that name."""
        return self._source.shape(name)

    def skip(self, *prefixes: str) -> None:
        """Lets weights with these prefixes go unread without an error."""
        self._skipped += prefixes

    def table(self, name: str, *shape: int) -> Tensor:
        """A tensor as stored. Of a large one, only the rows that are read take memory."""
        if len(shape) == 2 and self.backend.device.type == "cpu":
            stored = self._source.matrix(name, shape, shape[1])
            if stored.raw and not stored.coding:
                return self._counted(stored.raw.values(self._cached_rows(name, shape[0], stored.raw)))
        return self._counted(self._source.floats(name, shape))

    def embeddings(self, name: str, rows: int, width: int) -> TokenTable:
        """A table for `embed`; or where it is quantized and the CPU computes, a function from ids to their rows."""
        stored = self._source.matrix(name, (rows, width), width)
        if stored.coding is None:
            return self.table(name, rows, width).to(self.backend.device)
        if (raw := stored.raw) and self.backend.device.type == "cpu":
            kept, values = self._counted(self._cached_rows(name, rows, raw)), raw.values
            return lambda ids: values(kept[list(ids)])
        return self._counted(
            self.floats(WeightRows(name, (rows, width))).to(self.backend.device, FLOAT_TYPES[self.dtype])
        )

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor as float32 on the device."""
        return self._source.floats(name, shape).to(self.backend.device, torch.float32, copy=True)

    def norm(self, name: str, size: int, eps: float, centred: bool = False, bias: bool = True) -> Norm:
        """An RMSNorm, or if `centred` a LayerNorm, which has a bias unless `bias` is false."""
        shift = self.vector(self.first_of(f"{name}.bias", f"{name}.beta"), size) if centred and bias else None
        return Norm(self.vector(self.first_of(f"{name}.weight", f"{name}.gamma"), size), eps, shift, centred)

    def floats(self, rows: WeightRows) -> Tensor:
        """A matrix as float32 [rows, inputs], dequantized if need be."""
        stored = self._stored(rows)
        weight = rows.pick(stored.read())
        if not isinstance(weight, CodedMatrix):
            return weight.float()
        assert stored.coding
        values = weight.values(stored.coding)
        return values if weight.order is None else values[:, weight.order[0].argsort()]

    def biases(self, parts: Sequence[WeightRows], bias: bool | Collection[str]) -> Tensor | None:
        """The parts' biases, end to end. If `bias` names the layers that have one, the others get zeros."""
        if not bias:
            return None

        def bias_of(part: WeightRows) -> Tensor:
            if bias is True or part.layer in bias:
                return part.select_rows(self.vector(f"{part.layer}.bias", part.shape[0]))
            return torch.zeros(part.count, device=self.backend.device)

        return torch.cat([bias_of(part) for part in parts])

    def coding(self, rows: WeightRows) -> Coding | None:
        """How these rows are quantized in the checkpoint, or None if they are floats."""
        return self._stored(rows).coding

    def can_fuse(self, parts: Sequence[WeightRows]) -> bool:
        """Whether the parts are quantized alike, so that they can be one matrix."""
        stored = [self._stored(part) for part in parts]
        return len({(matrix.coding and replace(matrix.coding, offsets=False), matrix.order) for matrix in stored}) == 1

    def linear(
        self,
        layers: Mapping[str, int] | Sequence[WeightRows],
        inputs: int,
        *,
        gated: bool = False,
        bias: bool | Collection[str] = False,
        sensitive: bool = False,
    ) -> Matrix:
        """Fuses layers that share an input into one matrix. `layers` may map their names to their output sizes.

        `sensitive` says that its rounding errors cost much, so an int4 model gives it 6 or 8 bits if its budget allows.
        """
        if isinstance(layers, Mapping):
            layers = [WeightRows.of(name, size, inputs) for name, size in layers.items()]
        rows = sum(part.count for part in layers)
        number = (sensitive and self._sensitive_number(rows * inputs)) or self.number
        form = MatrixFormat(number, rows // (2 if gated else 1), inputs, gated)
        return self.matrix(layers, form, self.biases(layers, bias))

    def float_linear(self, name: str, shape: tuple[int, ...], bias: Tensor | None = None) -> Matrix:
        """The weight `name` [outputs, ...], in the model's dtype whatever quantization was asked for."""
        form = MatrixFormat(self.dtype, shape[0], math.prod(shape[1:]))
        return self.matrix([WeightRows(name, shape, inputs=form.inputs)], form, bias)

    def head(
        self,
        name: str,
        vocabulary: int,
        inputs: int,
        table: Tensor | None = None,
        rank: int = 0,
        ranks: int = 1,
        bias: Tensor | None = None,
    ) -> list[tuple[slice, Matrix]]:
        """This rank's share of the output matrix, in parts that each give a range of token ids.

        `table` is the same weight, if loaded.
        """
        if table is not None and not table.is_cpu and self.number in FLOAT_TYPES:
            form = MatrixFormat(self.number, vocabulary, inputs)
            return [(slice(0, vocabulary), self.computed(name, form, lambda: table, bias))]
        # Tokenizers number tokens by frequency, so the first quarter holds nearly all of the probability.
        common = round_up(vocabulary // 4, 32)
        better = self._sensitive_number(common * inputs) if common < vocabulary else None
        common = common if better else 0
        rest = self.mix.medium if self.number == "int4" else self.number
        matrices = []
        for number, tokens in ((better or rest, range(common)), (rest, range(common, vocabulary))):
            if ids := tokens[rank * len(tokens) // ranks : (rank + 1) * len(tokens) // ranks]:
                rows, form = WeightRows(name, (vocabulary, inputs), ids), MatrixFormat(number, len(ids), inputs)
                experts = slice(ids.start, ids.stop)
                # No balancing: a head's large columns meet large inputs, so moving scale between them gains nothing.
                matrices.append(
                    (experts, self.matrix([rows], form, None if bias is None else bias[experts], balance=False))
                )
        return matrices

    def matrix(
        self, parts: Sequence[WeightRows], form: MatrixFormat, bias: Tensor | None = None, balance: bool = True
    ) -> Matrix:
        """Packs the parts' rows, end to end. Quantized weights keep their codes, and floats become `form.number`."""
        stored = [self._stored(part) for part in parts]
        key = repr([part.key for part in parts])
        codings = {matrix.coding and replace(matrix.coding, offsets=False, ordered=False) for matrix in stored}
        parts_per_expert = len(parts) // form.experts or len(parts)
        if len(codings) > 1 or any(
            matrix.order != stored[i - i % parts_per_expert].order for i, matrix in enumerate(stored)
        ):
            raise ModelError(f"{parts[0].name} of {self._model} is not quantized as the weights beside it are")

        def read() -> Tensor | CodedMatrix:
            picked = [part.pick(matrix.read(), matrix.coding) for part, matrix in zip(parts, stored, strict=True)]
            return join(picked, form.experts)

        if coding := codings.pop():
            offsets = any(matrix.coding and matrix.coding.offsets for matrix in stored)
            coding = replace(coding, offsets=offsets, ordered=any(matrix.order for matrix in stored))
            if not (coding := parts[0].coding_of_columns(coding)):
                raise ModelError(
                    f"tensor_parallel cannot cut {parts[0].name} of {self._model} as it is quantized; "
                    "add expert_parallel=True, or use pipeline_parallel"
                )
            form = replace(form, number=self.dtype, coding=coding)
        elif form.number == "int4":
            form = replace(form, number=self.mix.ordinary(parts[0].name, _before_splitting(form, parts)))
        return self.computed(key, form, read, bias, balance)

    def computed(
        self,
        key: str,
        form: MatrixFormat,
        make: Callable[[], Tensor | CodedMatrix],
        bias: Tensor | None = None,
        balance: bool = True,
    ) -> Matrix:
        """A matrix of what `make` gives, which is not called if a pack was stored under `key`."""
        if form.number == "fp8":
            form = replace(form, number=self.dtype, coding=Coding("fp8", 8, form.padded_inputs))

        def load() -> Weight:
            weight: Weight = make()
            if isinstance(weight, Tensor):
                if not form.quantized and not form.coding:
                    return weight.to(FLOAT_TYPES[form.number])
                self.progress.set_description_str("Quantizing weights", refresh=False)
                floats = weight.to(self.backend.device)
                weight = quantize_fp8(floats) if form.coding else quantize(floats, form, balance)
            if not all(part.isfinite().all() for part in (weight.scales, weight.offsets) if part is not None):
                raise ModelError(f"{key[:120]} of {self._model} holds values that are not finite")
            return weight

        # Packing floats is only a copy, so a second copy on disk would buy little.
        pack_cache = (
            partial(self._store.fetch, f"{key} {form} {form.coding}") if form.quantized or form.coding else None
        )
        matrix = self.backend.matrix(form, load, bias, pack_cache)
        self.forms.append(form)
        self.progress.update(form.experts * form.rows * form.inputs)
        return matrix

    def check_all_read(self) -> None:
        """Raises `ModelError` for a weight that no layer read, as the config then describes some other model."""
        unread = self.finish()
        if self.unread_by_all_ranks is not None:
            unread = [name for name in unread if name in self.unread_by_all_ranks]
        if unread and getattr(self.backend, "reads_matrices", True):  # the self-check's does not
            raise ModelError(f"{self._model} has the weight {unread[0]}, for which its config has no place")

    def finish(self) -> list[str]:
        """Closes the files, and returns the names of the weights that were neither read nor skipped."""
        unread = [name for name in self._source.finish() if not name.startswith(self._skipped)]
        write_listing(self._listing, self._store.fetched)
        release_freed_memory()  # what packing used
        return unread

    def _counted(self, table: Tensor) -> Tensor:
        self._table_bytes += table.nbytes
        return table

    def _stored(self, rows: WeightRows) -> StoredMatrix:
        if rows.transposed:
            return self._source.transposed_matrix(rows.name, rows.shape)
        return self._source.matrix(rows.name, rows.shape, rows.inputs or rows.shape[-1])

    def _cached_rows(self, name: str, rows: int, raw: RawRows) -> Tensor:
        """A table's bytes [rows, row_bytes]. A large one is mapped from our own copy, which nobody overwrites."""
        size = rows * raw.row_bytes
        if size < LARGE_TABLE_BYTES:
            return raw.read()
        return self._store.fetch(f"table {name}", size, lambda: raw.read().flatten(), sparse=True).view(rows, -1)

    def _sensitive_number(self, weights: int) -> str | None:
        return self.mix.sensitive(weights) if self.number == "int4" else None


def open_source(checkpoint: Checkpoint) -> WeightSource:
    """A checkpoint's tensors, of which only the list is read so far."""
    if checkpoint.gguf is None:
        return SafetensorsSource(checkpoint)
    from treadle_engine.weights.gguf.header import TABLE
    from treadle_engine.weights.gguf.mmproj.source import SourceWithProjector
    from treadle_engine.weights.gguf.source import GgufSource

    source = GgufSource(checkpoint.name, checkpoint.gguf, checkpoint.json(TABLE))
    return SourceWithProjector(source, checkpoint.projector) if checkpoint.projector else source


def _before_splitting(form: MatrixFormat, parts: Sequence[WeightRows]) -> MatrixFormat:
    """The format with the sizes of the stored tensors, of which a rank may hold only some rows or columns."""
    outputs = {part.name: part.shape[-1 if part.transposed else 0] for part in parts}
    inputs = parts[0].shape[-2 if parts[0].transposed else -1] if parts[0].columns else form.inputs
    return replace(form, outputs=sum(outputs.values()), inputs=inputs)
