"""Every op, on every instruction set that this CPU runs and on Triton, against the reference."""

import os
from dataclasses import astuple
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.engine.backends.accelerated import triton_backend
from treadle_engine.backends.base import (
    Batch,
    ChannelRecurrence,
    Experts,
    Heads,
    Latent,
    LatentWeights,
    Norm,
    Recurrence,
    Routing,
    UpProjections,
)
from treadle_engine.backends.reference import ACTIVATIONS, ReferenceBackend
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.quantization.formats import (
    FLOAT_TYPES,
    SUPERBLOCK,
    CodedMatrix,
    Coding,
    MatrixFormat,
    QuantizedMatrix,
)
from treadle_engine.quantization.quantize import quantize

ISAS = []
if find_spec("treadle_engine._native"):  # a card is also tested from a checkout in which nothing was built
    from treadle_engine.backends.cpu import runnable_isas
    from treadle_engine.backends.native import NativeBackend

    ISAS = runnable_isas()

# Relative to the result's size. Integer products round their inputs to 8 bits, and bfloat16 ones may round to 8 + 1.
# On AVX2, int8's inputs take steps 1.3 times as coarse.
TOLERANCE = {"float32": 1e-5, "float16": 1e-5, "bfloat16": 6e-3, "int8": 2.6e-2, "int4": 2e-2}
REFERENCE = ReferenceBackend()


@pytest.fixture(params=[*ISAS, "triton"])
def backend(request):
    return triton_backend() if request.param == "triton" else NativeBackend(request.param)


def agree(backend, compute, tolerance=1e-5):
    """Runs `compute` on both backends with the same random numbers, and compares each row."""
    results = []
    for ops in (backend, REFERENCE):
        torch.manual_seed(0)
        results.append(compute(ops))
    got, expected = results
    assert got.shape == expected.shape
    size = expected.norm(dim=-1).clamp_min(expected.square().mean().sqrt() * expected.shape[-1] ** 0.5)
    assert ((got - expected).norm(dim=-1) <= tolerance * size).all(), (got - expected).abs().max()


def random_matrix(ops, form, bias=False):
    weight = torch.randn(form.experts * form.rows, form.inputs) / form.inputs**0.5
    stored = quantize(weight, form) if form.quantized else weight.to(FLOAT_TYPES[form.number])
    if coding := form.coding:
        codes = torch.randint(1 << coding.bits, weight.shape, dtype=torch.uint8)
        if coding.levels == "fp8":
            codes[codes & 127 == 127] = 0  # not a number
        size = {"fp4": 3, "fp8": 100, "iq4": 64}.get(coding.levels, 1 << coding.bits - 2) * form.inputs**0.5
        scales = (torch.randn(2, len(weight), -(-form.inputs // coding.group)) / size).bfloat16().float()
        if coding.superblocks:
            factors = scales[..., torch.arange(scales.shape[2]) * coding.group // SUPERBLOCK] / 8
            scales = torch.stack([factors, torch.randint(16, scales.shape)], 3).half()
        order = torch.stack([torch.randperm(form.inputs, dtype=torch.int32) for _ in range(form.experts)])
        stored = CodedMatrix(codes, scales[0], scales[1] if coding.offsets else None, order if coding.ordered else None)
    return ops.matrix(form, lambda: stored, torch.randn(len(weight)) if bias else None)


@pytest.mark.parametrize("number", TOLERANCE)
@pytest.mark.parametrize(("outputs", "inputs"), [(17, 1), (33, 65), (96, 576), (50, 1000)])
def test_linear_at_every_tile_height(backend, number, outputs, inputs):
    def compute(ops):
        matrix = random_matrix(ops, MatrixFormat(number, outputs, inputs))
        results = [torch.empty(rows, outputs) for rows in [*range(15), 25, 301]]
        for out in results:
            ops.linear(out, torch.randn(len(out), inputs), matrix)
        return torch.cat(results)

    agree(backend, compute, TOLERANCE[number])


@pytest.mark.parametrize("number", TOLERANCE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_epilogue(backend, number, activation, gated):
    def compute(ops):
        matrix, out = random_matrix(ops, MatrixFormat(number, 75, 130, gated), bias=True), torch.randn(7, 99)
        ops.linear(out[:, 3:78], 3 * torch.randn(7, 130), matrix, activation, scale=0.7, accumulate=True)
        return out

    agree(backend, compute, TOLERANCE[number])


@pytest.mark.parametrize("number", ["float32", "int8"])
def test_gates_and_ups_can_be_had_apart(backend, number):
    def compute(ops):
        matrix, out = random_matrix(ops, MatrixFormat(number, 75, 130, True), bias=True), torch.randn(7, 160)
        ops.linear(out[:, 3:153], torch.randn(7, 130), matrix, scale=0.7, accumulate=True)
        return out

    agree(backend, compute, TOLERANCE[number])


CODINGS = [
    Coding("integer", 4, 32),
    Coding("integer", 4, 128, offsets=True, ordered=True),
    Coding("integer", 5, 32, offsets=True),
    Coding("integer", 6, 16),
    Coding("integer", 8, 48, offsets=True),
    Coding("integer", 8, 256),
    Coding("natural", 2, 16, offsets=True, superblocks=True),
    Coding("integer", 3, 16),
    Coding("natural", 4, 32, offsets=True, superblocks=True),
    Coding("iq4", 4, 32, superblocks=True),
    Coding("fp4", 4, 16),
    Coding("nf4", 4, 64),
    Coding("bnb_fp4", 4, 16),
    Coding("fp8", 8, 128),
    Coding("fp8", 8, 256),
]


@pytest.mark.parametrize("coding", CODINGS, ids=lambda coding: "-".join(map(str, astuple(coding))))
@pytest.mark.parametrize(("number", "tolerance"), [("float32", 1e-5), ("float16", 2e-2)])
def test_published_codes(backend, coding, number, tolerance):
    def compute(ops):
        matrix = random_matrix(ops, MatrixFormat(number, 200, 200, coding=coding), bias=True)
        results = [torch.empty(rows, 200) for rows in (1, 2, 3, 4, 5, 29)]
        for out in results:
            ops.linear(out, torch.randn(len(out), 200), matrix)
        router = random_matrix(ops, MatrixFormat("float32", 3, 200))
        up, down = (
            random_matrix(ops, MatrixFormat(number, *sizes, 3, coding)) for sizes in ((72, 200, True), (200, 72, False))
        )
        ops.moe(results[-1], torch.randn(29, 200), Experts(router, up, down, 2, "silu"))
        return torch.cat(results)

    agree(backend, compute, tolerance)


@pytest.mark.parametrize("number", ["float32", "int8"])
@pytest.mark.parametrize("rows", [0, 1, 19])
def test_linear_by_head(backend, number, rows):
    def compute(ops):
        out = torch.empty(rows, 3 * 41)
        ops.linear_by_head(out, torch.randn(rows, 3 * 70), random_matrix(ops, MatrixFormat(number, 41, 70, experts=3)))
        return out

    agree(backend, compute, TOLERANCE[number])


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("normalize", "groups", "top_groups"), [(False, 1, 1), (True, 4, 2), (False, 3, 1)])
def test_routing_and_counts(backend, sigmoid, normalize, groups, top_groups):
    def compute(ops):
        routing = Routing(
            sigmoid, normalize, groups, top_groups, torch.randn(12) / 9 if sigmoid else None, torch.rand(12)
        )
        router = random_matrix(ops, MatrixFormat("float32", 12, 12), bias=True)
        up, down = (random_matrix(ops, MatrixFormat("float32", 12, 12, gated, 12)) for gated in (True, False))
        out, counts = torch.zeros(23, 12), torch.ones(12, dtype=torch.int64)
        experts = Experts(router, up, down, 3, "clamped_silu", routing)
        ops.moe(out, 6 * torch.randn(23, 12), experts, 1.5, torch.randn(23, 12), counts)
        assert counts.sum() == 12 + 23 * 3
        return torch.cat([out, counts[None]])

    agree(backend, compute, 2e-5)


@pytest.mark.parametrize(("number", "code"), [("int8", 0), ("int8", 255), ("int4", 0), ("int4", 15)])
def test_integer_sums_do_not_saturate(backend, number, code):
    def compute(ops):
        form, scales = MatrixFormat(number, 32, 256), torch.ones(32, 1 if number == "int8" else 4).half()
        codes = torch.full((32, 256), code, dtype=torch.uint8)
        weight = QuantizedMatrix(codes, scales, None if number == "int8" else scales * 0, torch.ones(256))
        x, out = torch.zeros(4, 256), torch.empty(4, 32)
        x[0, ::64], x[1, ::64] = 1, -1  # rotates to the largest input in every channel
        x[2, ::64], x[2, 1::64] = 1, 1  # in every other channel
        x[3, ::64], x[3, 1::64] = 3, 1  # and to unequal neighbours
        ops.linear(out, x, ops.matrix(form, lambda: weight))
        return out

    agree(backend, compute, 8e-3)  # an input of 63.5 steps rounds to 64; saturation would lose far more


@pytest.mark.parametrize("number", TOLERANCE)
@pytest.mark.parametrize(("rows", "count", "top_k"), [(0, 3, 1), (1, 32, 8), (5, 7, 7), (90, 5, 2)])
def test_moe(backend, number, rows, count, top_k):
    def compute(ops):
        router = random_matrix(ops, MatrixFormat("float32", count, 70))
        up = random_matrix(ops, MatrixFormat(number, 41, 70, True, count), bias=True)
        down = random_matrix(ops, MatrixFormat(number, 70, 41, False, count), bias=True)
        out = 0.1 * torch.randn(rows, 70)
        ops.moe(out, torch.randn(rows, 70), Experts(router, up, down, top_k, "silu"), scale=0.5)
        return out

    agree(backend, compute, 1.5 * TOLERANCE[number])


@pytest.mark.parametrize("dtype", FLOAT_TYPES.values())
@pytest.mark.parametrize("width", [1, 37, 576])
def test_embed(backend, dtype, width):
    def compute(ops):
        out = torch.empty(40, width)
        ops.embed(out, torch.randn(9, width).to(dtype), torch.randint(9, (40,), dtype=torch.int32), 12.0)
        ops.embed(out, torch.randn(9, width).to(dtype), torch.randint(9, (40,), dtype=torch.int32), accumulate=True)
        return out

    agree(backend, compute)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 3), (40, 577)])
def test_norm(backend, centred, rows, width):
    def compute(ops):
        out, bias = torch.empty(rows, width), torch.randn(width) if centred else None
        ops.norm(out, torch.randn(rows, width) + 2, Norm(torch.randn(width), 0.1, bias, centred))
        return out

    agree(backend, compute)


def test_norm_in_groups_adds_to_its_output(backend):
    def compute(ops):
        out = torch.randn(5, 60)
        ops.norm(out, torch.randn(5, 60), Norm(torch.randn(60), 0.1, group=20), accumulate=True)
        return out

    agree(backend, compute)


@pytest.mark.parametrize(("gate_width", "activation"), [(0, "none"), (1, "sigmoid"), (37, "silu"), (37, "none")])
@pytest.mark.parametrize("accumulate", [False, True])
def test_blend(backend, gate_width, activation, accumulate):
    def compute(ops):
        out, x = torch.randn(9, 50), torch.randn(9, 90)
        ops.blend(
            out[:, 2:39], x[:, 1:38], x[:, 40 : 40 + gate_width] if gate_width else None, activation, 0.7, accumulate
        )
        return out

    agree(backend, compute)


def test_rope_along_several_axes_with_no_cache(backend):
    def compute(ops):
        rotary, qkv = torch.empty(9, 10), torch.randn(9, 4 * 24)
        ops.rotary(rotary, torch.randint(30, (9, 3), dtype=torch.int32), torch.rand(3, 5) / 4)
        ops.rope(qkv, Heads(2, 1, 24), None, None, rotary)
        return qkv

    agree(backend, compute)


def batches(steps, spans=False):
    """Each step is the (start, count) of each sequence. Pages are shuffled. With `spans`, some rows see ahead."""
    pages = torch.randperm(len(steps[0]) * 80, dtype=torch.int32)
    for step in steps:
        rows = [
            (at, 80 * sequence, min(at | 7, start + count - 1) if at & 8 else at, len(step) - 1 - sequence)
            for sequence, (start, count) in enumerate(step)
            for at in range(start, start + count)
        ]
        positions, tables, reach, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous()
        yield len(rows), Batch(positions, tables, pages, reach if spans else None, slots)


def poisoned(cache):
    """What has not been written is not a number."""
    cache.view(torch.uint8).fill_(255)
    return cache


def paged_steps(ops, heads, dtype, window, steps, norms=0, rotates=True, sinks=False, spans=False, **scoring):
    cache = poisoned(ops.kv_cache(len(steps[0]) * 80, heads, dtype))
    frequencies = 100.0 ** -(torch.arange(0, heads.size, 2) / heads.size)
    head_norms = [Norm(torch.randn(heads.size), 1e-3) for _ in range(norms)] or None
    sinks = 3 * torch.randn(heads.queries) if sinks else None
    results = []
    for rows, batch in batches(steps, spans):
        qkv, out = torch.randn(rows, heads.qkv_width), torch.empty(rows, heads.queries * heads.size)
        rotary = torch.empty(rows, heads.size) if rotates else None
        if rotates:
            ops.rotary(rotary, batch.positions, frequencies, 1.1)
        ops.rope(qkv, heads, cache, batch, rotary, head_norms)
        ops.attention(out, qkv, heads, cache, batch, heads.size**-0.5, window, sinks, **scoring)
        results.append(out)
    return torch.cat(results)


MIXED_STEPS = [[(0, 150), (0, 1), (0, 16)], [(150, 1), (1, 40), (16, 1)], [(151, 3), (41, 0), (17, 130)]]


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 6), Heads(7, 1, 72), Heads(4, 2, 128)], ids=str)
@pytest.mark.parametrize("window", [0, 1, 23, 140])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-3)])
def test_paged_attention(backend, heads, window, dtype, tolerance):
    agree(backend, lambda ops: paged_steps(ops, heads, dtype, window, MIXED_STEPS), tolerance)


@pytest.mark.parametrize("window", [0, 600])
def test_a_long_context_is_split_and_merged(backend, window):
    steps = [[(0, 1022), (0, 3)], [(1022, 5), (3, 1)], [(1027, 1), (4, 1)]]
    agree(backend, lambda ops: paged_steps(ops, Heads(4, 2, 24), "float32", window, steps, sinks=True), 2e-5)


@pytest.mark.parametrize(("norms", "rotates"), [(2, True), (3, False), (0, False)])
def test_head_norms_and_layers_without_rope(backend, norms, rotates):
    agree(backend, lambda ops: paged_steps(ops, Heads(4, 2, 20), "float32", 0, MIXED_STEPS, norms, rotates), 2e-5)


@pytest.mark.parametrize("window", [0, 23])
def test_rows_may_see_ahead(backend, window):
    agree(backend, lambda ops: paged_steps(ops, Heads(4, 2, 20), "float32", window, MIXED_STEPS, spans=True), 2e-5)


@pytest.mark.parametrize(("cap", "alibi"), [(1.5, False), (0.0, True), (50.0, True)])
@pytest.mark.parametrize(("window", "dtype", "tolerance"), [(0, "float32", 4e-5), (23, "int8", 4e-3)])
def test_capped_scores_and_alibi(backend, cap, alibi, window, dtype, tolerance):
    """The last two steps split their keys."""
    scoring = {"cap": cap, "slopes": torch.tensor([0.5, 0.06, 0.004, 0.0]) if alibi else None}
    steps = [[(0, 530), (0, 3)], [(530, 12), (3, 1)], [(542, 1), (4, 1)]]
    heads = Heads(4, 2, 24)
    agree(
        backend, lambda ops: paged_steps(ops, heads, dtype, window, steps, sinks=True, spans=True, **scoring), tolerance
    )


@pytest.mark.parametrize(("far", "window"), [(40, 0), (3, 23)])
def test_a_bias_by_distance(backend, far, window):
    steps, bias = [[(0, 150), (0, 3)], [(150, 12), (3, 1)]], torch.randn(4, 2 * far + 1)
    options = {"spans": True, "distance_bias": bias}
    agree(backend, lambda ops: paged_steps(ops, Heads(4, 2, 24), "float32", window, steps, **options), 4e-5)


# Rounding to a byte turns a tiny difference into a whole step now and then.
BYTE_CACHES = [("int8", 4e-3), ("fp8", 4e-2), ("fp8_e5m2", 8e-2)]


@pytest.mark.parametrize("heads", [Heads(4, 2, 64), Heads(3, 1, 22)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), BYTE_CACHES)
def test_a_cache_of_bytes(backend, heads, dtype, tolerance):
    agree(backend, lambda ops: paged_steps(ops, heads, dtype, 0, MIXED_STEPS), tolerance)


@pytest.mark.parametrize(
    ("heads", "lengths"), [(Heads(3, 3, 64), [300, 300]), (Heads(4, 2, 9), [1, 1]), (Heads(2, 2, 72), [37, 1, 16, 5])]
)
def test_encoder_attention(backend, heads, lengths):
    def compute(ops):
        counts, out = torch.tensor(lengths), torch.empty(sum(lengths), heads.queries * heads.size)
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts).int()
        ops.encoder_attention(out, torch.randn(len(out), heads.qkv_width), heads, 0.3, starts)
        return out

    agree(backend, compute)


@pytest.mark.parametrize(
    ("heads", "lengths"),
    [(Heads(3, 3, 64), [300, 128]), (Heads(2, 2, 9), [1, 3]), (Heads(2, 2, 72), [37, 65]), (Heads(4, 2, 16), [20])],
)
def test_rounded_encoder_attention_bears_channels_of_any_mean_and_size(backend, heads, lengths):
    def compute(ops):
        counts, out = torch.tensor(lengths), torch.empty(sum(lengths), heads.queries * heads.size)
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts).int()
        qkv = torch.randn(len(out), heads.qkv_width)
        queries, keys, values = qkv.split([count * heads.size for count in (heads.queries, heads.keys, heads.keys)], 1)
        queries[:, :: heads.size] *= 50
        keys[:, :: heads.size] /= 50
        keys += 30 * torch.randn(keys.shape[1])
        queries += torch.randn(queries.shape[1])
        values[:, 1] = 0
        ops.encoder_attention(out, qkv, heads, heads.size**-0.5, starts, rounded=True)
        return out

    agree(backend, compute, 0.08)


@pytest.mark.parametrize(("latent", "query_rank"), [(Latent(4, 64, 16), 50), (Latent(3, 27, 6), 0)], ids=str)
@pytest.mark.parametrize(
    ("number", "dtype", "tolerance"),
    [("float32", "float32", 2e-5), ("int8", "float16", 5e-2), *(("float32", *case) for case in BYTE_CACHES)],
)
def test_latent_attention(backend, latent, query_rank, number, dtype, tolerance):
    # The interpreter prepares one row at a time. Its few rows still cross a page, and mix prefill with decoding.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and backend.name == "triton"
    steps = [[(0, 35), (0, 1), (0, 16)], [(35, 1), (1, 17), (16, 1)]] if is_interpreted else LATENT_STEPS
    agree(backend, lambda ops: latent_steps(ops, latent, number, dtype, steps, query_rank), tolerance)


LATENT_STEPS = [*MIXED_STEPS, [(154, 2), (41, 20), (147, 200)]]


def latent_steps(ops, latent, number, dtype, steps, query_rank=0):
    """Sequences with 17 rows or more are expanded. The matrices are unrelated, so the wrong form cannot pass."""
    query_width, heads = latent.heads * (20 + latent.rope_dim), latent.heads
    weights = LatentWeights(
        random_matrix(ops, MatrixFormat(number, (query_rank or query_width) + latent.size, 70), bias=True),
        Norm(torch.randn(query_rank), 1e-6) if query_rank else None,
        random_matrix(ops, MatrixFormat(number, query_width, query_rank)) if query_rank else None,
        Norm(torch.randn(latent.rank), 1e-6),
    )
    shapes = (heads * 32, latent.rank), (latent.rank, 20, False, heads), (12, latent.rank, False, heads)
    up = UpProjections(*(random_matrix(ops, MatrixFormat(number, *shape)) for shape in shapes), 17)
    cache, frequencies = poisoned(ops.latent_cache(240, latent, dtype)), torch.rand(latent.rope_dim // 2) / 9
    results = []
    for rows, batch in batches(steps):
        rotary, queries, out = (torch.empty(rows, width) for width in (latent.rope_dim, query_width, heads * 12))
        ops.rotary(rotary, batch.positions, frequencies)
        ops.latent_prepare(queries, torch.randn(rows, 70), latent, weights, cache, batch, rotary)
        ops.latent_attention(out, queries, latent, up, cache, batch, 0.1)
        results.append(out)
    return torch.cat(results)


RECURRENT_STEPS = [[(0, 70), (0, 1), (0, 2)], [(70, 1), (1, 9), (2, 1)], [(71, 3), (10, 0), (0, 5)]]


@pytest.mark.parametrize(("width", "taps", "bias", "silu"), [(37, 4, True, True), (600, 2, False, False)])
def test_causal_conv(backend, width, taps, bias, silu):
    def compute(ops):
        weight, biases = torch.randn(taps, width), torch.randn(width) if bias else None
        state, results = torch.full((3, (taps - 1) * width), torch.nan), []
        for rows, batch in batches(RECURRENT_STEPS):
            results.append(torch.empty(rows, width))
            ops.causal_conv(results[-1], torch.randn(rows, width), weight, biases, state, batch, silu)
        return torch.cat(results)

    agree(backend, compute)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("sizes", [(2, 4, 16, 64), (1, 3, 7, 83)], ids=str)
def test_scan(backend, delta, sizes):
    def compute(ops):
        groups, heads, key, value = sizes
        rule = Recurrence(*sizes, -2 * torch.rand(heads), torch.randn(heads), None if delta else torch.randn(heads))
        state, results = torch.full((3, heads * key * value), torch.nan), []
        for rows, batch in batches(RECURRENT_STEPS):
            qkv, gates = torch.randn(rows, 2 * groups * key + heads * value), 2 * torch.randn(rows, heads * (1 + delta))
            results.append(torch.empty(rows, heads * value))
            ops.scan(results[-1], qkv, gates, rule, state, batch)
        return torch.cat(results)

    agree(backend, compute, 5e-5)


@pytest.mark.parametrize(("size", "channels"), [(16, 64), (5, 147)])
def test_channel_scan(backend, size, channels):
    def compute(ops):
        rule = ChannelRecurrence(-4 * torch.rand(size, channels), torch.randn(channels))
        state, results = torch.full((3, size * channels), torch.nan), []
        for rows, batch in batches(RECURRENT_STEPS):
            queries, keys, values, gates = (torch.randn(rows, width) for width in (size, size, channels, channels))
            results.append(torch.empty(rows, channels))
            ops.channel_scan(results[-1], queries, keys, values, 5 * gates, rule, state, batch)
        return torch.cat(results)

    agree(backend, compute, 5e-5)


def random_draw(rng, vocabulary):
    ids = rng.permutation(vocabulary)[:5].tolist()
    return SampleInput(
        temperature=rng.choice([0, 1e-4, 0.7, 1, 2]),
        top_k=int(rng.choice([0, 0, 1, 3, 40, 10**6])),
        top_p=rng.choice([1, 1, 0.9, 0.3, 1e-9]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        uniform=rng.random(),
        repetition_penalty=1.3,
        repeated=ids,
        bias_ids=[*ids[:2], *ids[:2]],
        bias=rng.choice([-np.inf, 2.0, -1.0], 2 * len(ids[:2])).tolist(),
        mask=rng.integers(-(2**31), 2**31, vocabulary // 32 + 1, dtype=np.int32) if rng.random() < 0.5 else None,
    )


@pytest.mark.parametrize("vocabulary", [1, 7, 128, 1001, 20_011])
@pytest.mark.parametrize("rows", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_sample(backend, vocabulary, rows):
    rng = np.random.default_rng(vocabulary)
    logits = torch.from_numpy(4 * rng.standard_normal((rows, vocabulary), np.float32))
    logits[::3] = logits[::3].round()  # ties
    draws = [random_draw(rng, vocabulary) for _ in logits]
    got, expected = (ops.sample(logits.clone(), draws) for ops in (backend, REFERENCE))
    assert [drawn.token for drawn in got] == [drawn.token for drawn in expected]
    assert [drawn.certainty for drawn in got] == pytest.approx([drawn.certainty for drawn in expected], abs=1e-5)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_give_no_token(backend, poison):
    logits = torch.zeros(2, 300)
    logits[0, 150], logits[1, 9] = poison, 1
    assert [drawn.token for drawn in backend.sample(logits, [SampleInput(1.0), SampleInput()])] == [-1, 9]


@pytest.mark.parametrize("number", TOLERANCE)
def test_an_input_that_is_not_a_number_is_not_rounded_into_one(backend, number):
    x, out = torch.ones(2, 512), torch.empty(2, 8)
    x[0, 3] = torch.nan
    backend.linear(out, x, random_matrix(backend, MatrixFormat(number, 8, 512)))
    assert out.isnan().tolist() == [[True] * 8, [False] * 8]


def test_a_recorded_step_replays_on_new_inputs_and_fewer_rows(backend):
    torch.manual_seed(0)
    heads, ints = Heads(2, 1, 16), lambda count: torch.zeros(count, dtype=torch.int32)
    table, matrix = torch.randn(50, 24), random_matrix(backend, MatrixFormat("int8", heads.qkv_width, 24))
    tokens, batch = ints(20), Batch(ints(20), ints(20), ints(4))
    x, qkv, out = (backend.buffer(20, width) for width in (24, heads.qkv_width, 32))
    cache = backend.kv_cache(4, heads, "float16")

    def step(rows):
        backend.embed(x[:rows], table, tokens[:rows])
        backend.linear(qkv[:rows], x[:rows], matrix)
        backend.rope(qkv[:rows], heads, cache, batch.first(rows), None)
        backend.attention(out[:rows], qkv[:rows], heads, cache, batch.first(rows), 0.25)

    replay = backend.record(step, 20)
    for rows in (20, 1, 17):
        tokens.random_(50)
        batch.positions.copy_(torch.arange(20))
        batch.pages.copy_(torch.randperm(4))
        results = []
        for run in (replay, step):
            for buffer in (x, qkv, out, cache):
                buffer.fill_(7)
            run(rows)
            results.append(out.clone())
        assert torch.equal(*results)
        assert (out[:rows] != 7).all()
        assert backend.name != "native" or (out[rows:] == 7).all()


def test_wrong_shapes_and_indices_never_reach_a_kernel():
    ops, heads, one = NativeBackend(), Heads(1, 1, 16), torch.ones(1, dtype=torch.int32)
    matrix, cache = random_matrix(ops, MatrixFormat("int8", 8, 8)), ops.kv_cache(2, heads, "float32")
    with pytest.raises(ValueError, match="wrong width"):
        ops.linear(torch.empty(1, 8), torch.empty(1, 9), matrix)
    with pytest.raises(ValueError, match="more rows"):
        ops.linear(torch.empty(2, 8), torch.empty(1, 8), matrix)
    with pytest.raises(ValueError, match="not adjacent"):
        ops.linear(torch.empty(2, 16)[:, ::2], torch.empty(2, 8), matrix)
    with pytest.raises(TypeError):
        ops.linear(torch.empty(2, 8), torch.empty(2, 16)[:, ::2], matrix)
    with pytest.raises(ValueError, match="id out of range"):
        ops.embed(torch.empty(1, 8), torch.empty(1, 8), one)
    with pytest.raises(ValueError, match="page out of range"):
        ops.rope(torch.empty(1, 48), heads, cache, Batch(one, one * 0, one * 2), None)
    with pytest.raises(ValueError, match="position out of range"):
        ops.rope(torch.empty(1, 48), heads, cache, Batch(one * 16, one * 0, one), None)
    with pytest.raises(ValueError, match="id out of range"):
        ops.sample(torch.zeros(1, 4), [SampleInput(repeated=[4])])
