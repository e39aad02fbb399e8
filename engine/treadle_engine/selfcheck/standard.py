"""The cases that are run when no model is named: every op, at the head sizes and formats of common models."""

from dataclasses import replace

import torch

from treadle_engine.backends.base import Batch, Experts, Heads, Latent, LatentWeights, Norm, Recurrence, UpProjections
from treadle_engine.models.inputs import InputBuffers
from treadle_engine.options import EngineOptions
from treadle_engine.quantization.formats import Coding, MatrixFormat
from treadle_engine.selfcheck import steps
from treadle_engine.selfcheck.comparing import ComparingBackend, MatrixPair

WIDTH, VOCABULARY, CARD_ROWS = 512, 32_000, 512
HEADS, LATENT = Heads(8, 2, 128), Latent(4, 512, 64)


def run_standard_cases(ops: ComparingBackend, options: EngineOptions) -> None:
    dtype = ops.resolve_dtype(options.dtype, "bfloat16")
    cache_dtype = dtype if options.kv_dtype == "auto" else options.kv_dtype
    inputs = InputBuffers(CARD_ROWS, steps.PAGES, axes=1, windows=False, spans=False, slots=True)
    widths = (3 * 4 * 128, 2 * 128 * 128)  # of the convolution's state and the scan's
    states = [ops.buffer(steps.SEQUENCES, width, precise=True) for width in widths]
    for chunks in steps.steps([min(CARD_ROWS, ops.max_rows), 3, 1], VOCABULARY):
        batch = inputs.batch(inputs.fill(chunks))
        _rowwise(ops, batch)
        _products(ops, len(batch.positions), dtype)
        _attention(ops, batch, cache_dtype)
        _latent_attention(ops, batch, dtype, cache_dtype)
        _recurrent(ops, batch, *states)
    ops.compare_sampling(VOCABULARY, steps.draws(VOCABULARY))


def _vector(ops: ComparingBackend, size: int) -> torch.Tensor:
    return ops.buffer(1, size, precise=True)[0]


def _rowwise(ops: ComparingBackend, batch: Batch) -> None:
    out, x, gate = (ops.buffer(len(batch.positions), WIDTH) for _ in range(3))
    ops.embed(out, ops.buffer(steps.LONGEST, WIDTH), batch.positions)
    ops.norm(out, x, Norm(_vector(ops, WIDTH), 1e-6))
    ops.norm(out, x, Norm(_vector(ops, WIDTH), 1e-6, _vector(ops, WIDTH), centred=True))
    ops.blend(out, x, gate, "sigmoid")
    ops.rotary(ops.buffer(len(x), 128, precise=True), batch.positions, _vector(ops, 64).uniform_())


def _products(ops: ComparingBackend, rows: int, dtype: str) -> None:
    out, x = ops.buffer(rows, WIDTH), ops.buffer(rows, WIDTH)
    plain = MatrixFormat(dtype, WIDTH, WIDTH, gated=True)
    codings = [Coding("fp8", 8, WIDTH), Coding("integer", 4, 128, offsets=True)]
    codings += [Coding("fp4", 4, group, fp4_inputs=True) for group in (16, 32) if ops.platform.fp4]
    quantized = [replace(plain, number="int8"), replace(plain, number="int4")]
    for form in (plain, *quantized, *(replace(plain, coding=coding) for coding in codings)):
        ops.linear(out, x, ops.matrix(form), "silu")
    up, down = MatrixFormat(dtype, 128, WIDTH, True, 8), MatrixFormat(dtype, WIDTH, 128, False, 8)
    matrices = map(ops.matrix, (MatrixFormat("float32", 8, WIDTH), up, down))
    ops.moe(out, x, Experts(next(matrices), next(matrices), next(matrices), 2, "silu"))


def _attention(ops: ComparingBackend, batch: Batch, cache_dtype: str) -> None:
    rows, cache = len(batch.positions), ops.kv_cache(steps.PAGES, HEADS, cache_dtype)
    qkv, out = ops.buffer(rows, HEADS.qkv_width), ops.buffer(rows, HEADS.queries * HEADS.size)
    norms = [Norm(_vector(ops, HEADS.size), 1e-6)] * 2
    ops.rope(qkv, HEADS, cache, batch, ops.buffer(rows, HEADS.size, precise=True), norms)
    ops.attention(out, qkv, HEADS, cache, batch, HEADS.size**-0.5)
    ops.encoder_attention(out, qkv, HEADS, HEADS.size**-0.5, torch.zeros(rows, dtype=torch.int32))


def _latent_attention(ops: ComparingBackend, batch: Batch, dtype: str, cache_dtype: str) -> None:
    def by_head(outputs: int, inputs: int) -> MatrixPair:
        return ops.matrix(MatrixFormat(dtype, outputs, inputs, experts=LATENT.heads))

    rows, cache = len(batch.positions), ops.latent_cache(steps.PAGES, LATENT, cache_dtype)
    down = ops.matrix(MatrixFormat(dtype, LATENT.heads * (128 + LATENT.rope_dim) + LATENT.size, WIDTH))
    weights = LatentWeights(down, None, None, Norm(_vector(ops, LATENT.rank), 1e-6))
    expand = ops.matrix(MatrixFormat(dtype, LATENT.heads * 256, LATENT.rank))
    up = UpProjections(expand, by_head(LATENT.rank, 128), by_head(128, LATENT.rank), 171)
    queries = ops.buffer(rows, LATENT.heads * (128 + LATENT.rope_dim))
    rotary = ops.buffer(rows, LATENT.rope_dim, precise=True)
    ops.latent_prepare(queries, ops.buffer(rows, WIDTH), LATENT, weights, cache, batch, rotary)
    ops.latent_attention(ops.buffer(rows, LATENT.heads * 128), queries, LATENT, up, cache, batch, LATENT.size**-0.5)


def _recurrent(ops: ComparingBackend, batch: Batch, conv_state: torch.Tensor, state: torch.Tensor) -> None:
    rows, width = len(batch.positions), 4 * 128
    qkv, taps = ops.buffer(rows, width), ops.buffer(4, width, precise=True)
    ops.causal_conv(qkv, ops.buffer(rows, width), taps, None, conv_state, batch)
    rule = Recurrence(1, 2, 128, 128, _vector(ops, 2).uniform_(-1, 0), _vector(ops, 2), None)
    ops.scan(ops.buffer(rows, 2 * 128), qkv, ops.buffer(rows, 4, precise=True), rule, state, batch)
