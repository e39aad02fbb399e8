"""The C++ kernels in csrc/, behind the `Backend` protocol."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle_engine.backends import packing
from treadle_engine.backends.base import Activation, Batch, Experts, Heads, Matrix, Norm, Shelf, Step
from treadle_engine.backends.cpu import choose_isa, native, thread_count
from treadle_engine.backends.sampling import Draw, Drawn
from treadle_engine.plan import PAGE_TOKENS
from treadle_engine.weights.formats import FLOAT_TYPES, MatrixFormat, Weight, round_up

NUMBERS = {dtype: native.Number[name] for name, dtype in FLOAT_TYPES.items()}


class NativeBackend:
    name = "native"

    def __init__(self, isa: str | None = None) -> None:
        self.device = torch.device("cpu")
        self.isa = isa or choose_isa()
        self._recording: Any = None
        native.set_thread_count(thread_count())

    def buffer(self, rows: int, width: int) -> Tensor:
        return _reserve(torch.float32, rows, width)

    def matrix(
        self, form: MatrixFormat, load: Callable[[], Weight], bias: Tensor | None = None, shelf: Shelf | None = None
    ) -> Matrix:
        def pack() -> Tensor:
            return packing.pack(load(), form)

        data = shelf(packing.packed_size(form), pack) if shelf else pack()
        if bias is not None:
            bias = packing.in_panels(bias[:, None], form).flatten()
        sizes = (form.experts, form.outputs, form.inputs, form.group)
        return native.Matrix(native.Number[form.number], form.gated, *sizes, *packing.split(data, form), bias)

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        # Of the two 16-bit formats, float16 keeps three more bits of each key.
        stored = torch.float32 if dtype == "float32" else torch.float16
        return _reserve(stored, pages, heads.keys * PAGE_TOKENS * (heads.size + round_up(heads.size, 16)))

    def record(self, step: Step, most_rows: int) -> Step:
        self._recording = program = native.Program(self.isa)
        try:
            step(most_rows)
        finally:
            self._recording = None
        replay: Step = program.run
        return replay

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0) -> None:
        self._call("embed", out, *_untyped(table), ids, scale)

    def norm(self, out: Tensor, x: Tensor, norm: Norm) -> None:
        self._call("norm", out, x, norm.weight, norm.bias, norm.eps, norm.centred)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._call("linear", out, x, matrix, native.Activation[activation], scale, accumulate)

    def moe(self, out: Tensor, x: Tensor, experts: Experts, scale: float = 1.0) -> None:
        activation = native.Activation[experts.activation]
        self._call("moe", out, x, experts.router, experts.up, experts.down, activation, experts.top_k, scale)

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        self._call("rotary", out, positions, frequencies, scale)

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        weights = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        self._call("rope", qkv, rotary, *weights, heads, *_untyped(cache), batch)

    def attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, scale: float, window: int = 0
    ) -> None:
        self._call("attention", out, qkv, heads, *_untyped(cache), batch, scale, window)

    def encoder_attention(self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, length: int) -> None:
        self._call("encoder_attention", out, qkv, heads, scale, length)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
        return [Drawn(*drawn) for drawn in native.sample(self.isa, logits, draws)]

    def _call(self, op: str, out: Tensor, *arguments: object) -> None:
        program = self._recording or native.Program(self.isa)
        getattr(program, op)(out, *arguments)
        if program is not self._recording:
            program.run(len(out))


def _reserve(dtype: torch.dtype, *shape: int) -> Tensor:
    count = math.prod(shape)
    return packing.reserve(max(count, 1) * dtype.itemsize).view(dtype)[:count].view(shape)


def _untyped(tensor: Tensor) -> tuple[Tensor, object]:
    return tensor.view(torch.uint8), NUMBERS[tensor.dtype]
