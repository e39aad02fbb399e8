"""The C++ kernels in csrc/, behind the `Backend` protocol."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle_engine.backends import packing
from treadle_engine.backends.base import (
    Activation,
    Batch,
    BlockSparsity,
    ChannelRecurrence,
    Experts,
    Heads,
    Latent,
    LatentWeights,
    Matrix,
    Norm,
    PackCache,
    Recurrence,
    Step,
    UpProjections,
)
from treadle_engine.backends.cpu import choose_isa, native, thread_count
from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.quantization.formats import BYTE_TYPES, FLOAT_TYPES, Coding, MatrixFormat, Weight, round_up
from treadle_engine.scheduling.plan import PAGE_TOKENS

NUMBERS = {dtype: native.Number[name] for name, dtype in (FLOAT_TYPES | BYTE_TYPES).items()}


class PackedMatrix(native.Matrix):
    """A matrix in the kernels' layout, with the format that it was packed from."""

    form: MatrixFormat


class NativeBackend:
    """The CPU backend. Each op is added to a C++ program, which runs at once unless it is being recorded."""

    name = "native"
    overlaps = False

    def __init__(self, isa: str | None = None, invariant: bool = False) -> None:
        """If `invariant`, a row's results are the same to the last bit whatever shares its batch."""
        self.device = torch.device("cpu")
        self.isa = isa or choose_isa()
        if invariant and self.isa == "amx":  # it adds bfloat16 products in another order once there are four rows
            self.isa = "avx512_bf16"
        self._invariant = invariant
        self._recording: Any = None
        native.set_thread_count(thread_count())

    def resolve_dtype(self, requested: str, stored: str) -> str:
        return stored if requested == "auto" else requested

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return _zeros(torch.float32, rows, width)

    def matrix(
        self,
        form: MatrixFormat,
        load: Callable[[], Weight],
        bias: Tensor | None = None,
        pack_cache: PackCache | None = None,
    ) -> Matrix:
        def pack() -> Tensor:
            return packing.pack(load(), form)

        panels, input_scale, order = packing.split(
            pack_cache(packing.packed_size(form), pack) if pack_cache else pack(), form
        )
        if bias is not None:
            bias = packing.in_panels(bias[:, None], form).flatten()
        number, coding = form.native_number, form.packed_coding or Coding("integer", 0, 0)
        sizes = (form.experts, form.outputs, form.inputs, form.group)
        stored = (native.Levels[coding.levels], coding.bits, coding.group, coding.offsets, coding.superblocks)
        packed = PackedMatrix(native.Number[number], form.gated, *sizes, panels, input_scale, bias, stored, order)
        packed.form = form
        return packed

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        return _cache(pages, heads.keys, heads.size + round_up(heads.size, 16), dtype)

    def latent_cache(self, pages: int, latent: Latent, dtype: str) -> Tensor:
        return _cache(pages, 1, round_up(latent.size, 16), dtype)

    def record(self, step: Step, max_rows: int) -> Step:
        self._recording = program = native.Program(self.isa, self._invariant)
        try:
            step(max_rows)
        finally:
            self._recording = None
        replay: Step = program.run
        return replay

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        self._call("embed", out, *_as_bytes(table), ids, scale, accumulate)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, accumulate: bool = False) -> None:
        self._call("norm", out, x, norm.weight, norm.bias, norm.eps, norm.centred, norm.group, accumulate)

    def blend(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._call("blend", out, x, gate, native.Activation[activation], scale, accumulate)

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

    def linear_by_head(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._call("linear_by_head", out, x, matrix)

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Experts,
        scale: float = 1.0,
        router_input: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> None:
        router, up, down, top_k, activation, routing = experts
        routed = x if router_input is None else router_input
        self._call(
            "moe", out, x, router, up, down, native.Activation[activation], top_k, routing, scale, routed, counts
        )

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        if positions.ndim == 1:
            positions, frequencies = positions[:, None], frequencies[None]
        self._call("rotary", out, positions, frequencies, scale)

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor | None,
        batch: Batch | None,
        rotary: Tensor | None,
        norms: Sequence[Norm] | None = None,
    ) -> None:
        weights = [*(norm.weight for norm in norms or ()), None, None, None][:3]
        pages = (None, native.Number.float32) if cache is None else _as_bytes(cache)
        self._call("rope", qkv, rotary, *weights, norms[0].eps if norms else 0.0, heads, *pages, batch)

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
        distance_bias: Tensor | None = None,
        sparsity: BlockSparsity | None = None,
    ) -> None:
        scoring = scale, window, sinks, cap, slopes, distance_bias, sparsity
        self._call("attention", out, qkv, heads, *_as_bytes(cache), batch, *scoring)

    def encoder_attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, starts: Tensor, rounded: bool = False
    ) -> None:
        self._call("encoder_attention", out, qkv, heads, scale, starts, rounded)

    def latent_prepare(
        self,
        queries: Tensor,
        x: Tensor,
        latent: Latent,
        weights: LatentWeights,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor,
    ) -> None:
        down, query_norm, query_up, latent_norm = weights
        norms = (query_norm.weight if query_norm else None, latent_norm.weight, latent_norm.eps)
        self._call("latent_prepare", queries, x, latent, down, query_up, *norms, rotary, *_as_bytes(cache), batch)

    def latent_attention(
        self, out: Tensor, queries: Tensor, latent: Latent, up: UpProjections, cache: Tensor, batch: Batch, scale: float
    ) -> None:
        self._call("latent_attention", out, queries, latent, *up, *_as_bytes(cache), batch, scale)

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        batch: Batch,
        silu: bool = True,
    ) -> None:
        self._call("causal_conv", out, x, weight, bias, state, batch, silu)

    def scan(self, out: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch) -> None:
        self._call("scan", out, qkv, gates, rule, state, batch)

    def channel_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: Tensor,
        rule: ChannelRecurrence,
        state: Tensor,
        batch: Batch,
    ) -> None:
        self._call("channel_scan", out, queries, keys, values, gates, *rule, state, batch)

    def sample(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        return [SampleOutput(*drawn) for drawn in native.sample(self.isa, logits, draws)]

    def _call(self, op: str, out: Tensor, *arguments: object) -> None:
        program = self._recording or native.Program(self.isa, self._invariant)
        getattr(program, op)(out, *arguments)
        if program is not self._recording:
            program.run(len(out))


def _cache(pages: int, heads: int, width: int, dtype: str) -> Tensor:
    """One layer's cache, [pages, heads * PAGE_TOKENS * width], with room for scales if it is quantized."""
    if dtype in BYTE_TYPES:
        return _zeros(BYTE_TYPES[dtype], pages, heads * PAGE_TOKENS * (width + 8))  # with two float32 scales
    # Of the two 16-bit formats, float16 keeps three more bits of each key.
    return _zeros(torch.float32 if dtype == "float32" else torch.float16, pages, heads * PAGE_TOKENS * width)


def _zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    count = math.prod(shape)
    return allocate_zeroed(max(count, 1) * dtype.itemsize).view(dtype)[:count].view(shape)


def _as_bytes(tensor: Tensor) -> tuple[Tensor, object]:
    return tensor.view(torch.uint8), NUMBERS[tensor.dtype]
