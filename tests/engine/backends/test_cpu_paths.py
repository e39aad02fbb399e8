"""The native kernels' paths that only large matrices or a prompt's unread rows take."""

import pytest
import torch

from tests.engine.backends.test_ops import ISAS, MIXED_STEPS, TOLERANCE, agree, batches, poisoned, random_matrix
from treadle_engine.backends.base import BlockSparsity, Experts, Heads
from treadle_engine.backends.cpu import thread_count
from treadle_engine.backends.native import NativeBackend
from treadle_engine.quantization.formats import MatrixFormat

ROWS = [1, 2, 3, 4, 5, 7, 12, 13, 19, 29]


@pytest.fixture(params=ISAS)
def backend(request):
    return NativeBackend(request.param)


@pytest.mark.parametrize(
    ("extra_outputs", "inputs", "gated"), [(70, 300, False), (40, 576, True), (30, 4700, False), (7, 2400, True)]
)
def test_int8_gives_a_row_the_same_bits_in_every_tile_and_slice(backend, extra_outputs, inputs, gated):
    """There are enough panels for each thread to take several at once, and they do not divide evenly."""
    outputs = (256 if gated else 512) * min(thread_count(), 4) + extra_outputs

    def compute(ops):
        matrix = random_matrix(ops, MatrixFormat("int8", outputs, inputs, gated), bias=True)
        x, before = torch.randn(ROWS[-1], inputs), torch.randn(ROWS[-1], outputs + 5)
        results = [before[:rows].clone() for rows in ROWS]
        for out in results:
            ops.linear(out[:, 2:-3], x[: len(out)], matrix, "silu", scale=0.7, accumulate=True)
        assert ops is not backend or all(torch.equal(out, results[-1][: len(out)]) for out in results)
        return results[-1]

    agree(backend, compute, TOLERANCE["int8"])


def test_int8_experts_give_a_row_the_same_bits_whatever_shares_its_batch(backend):
    def compute(ops):
        router = random_matrix(ops, MatrixFormat("float32", 3, 100))
        up = random_matrix(ops, MatrixFormat("int8", 2400, 100, True, 3))
        down = random_matrix(ops, MatrixFormat("int8", 100, 2400, False, 3))
        x, results = torch.randn(60, 100), [torch.zeros(rows, 100) for rows in (1, 4, 9, 60)]
        for out in results:
            ops.moe(out, x[: len(out)], Experts(router, up, down, 2, "silu"))
        assert ops is not backend or all(torch.equal(out, results[-1][: len(out)]) for out in results)
        return results[-1]

    agree(backend, compute, 2 * TOLERANCE["int8"])


def attend(ops, heads, steps, qkv, read=(), window=0, spans=False, **scoring):
    """Attention over a float16 cache, with every row unread but those at the positions in `read`."""
    cache, results = poisoned(ops.kv_cache(len(steps[0]) * 80, heads, "float16")), []
    for rows, batch in batches(steps, spans):
        batch = batch._replace(unread=(~torch.isin(batch.positions, torch.tensor(read, dtype=torch.int32))).int())
        own, out = qkv[batch.positions], torch.empty(rows, heads.queries * heads.size)
        ops.rope(own, heads, cache, batch, None)
        ops.attention(out, own, heads, cache, batch, heads.size**-0.5, window, **scoring)
        results.append(out)
    return torch.cat(results)


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 32), Heads(7, 1, 96), Heads(4, 2, 128)], ids=str)
@pytest.mark.parametrize("window", [0, 1, 23, 140])
def test_unread_rows_are_rounded_no_more_than_the_cache_is(backend, heads, window):
    agree(backend, lambda ops: attend(ops, heads, MIXED_STEPS, torch.randn(154, heads.qkv_width), [149], window), 1e-3)


def test_unread_rows_take_every_kind_of_score_and_a_split_context(backend):
    heads, steps = Heads(4, 2, 64), [[(0, 530), (0, 3)], [(530, 40), (3, 1)]]

    def compute(ops):
        scoring = {"sinks": 3 * torch.randn(4), "cap": 4.0, "slopes": torch.tensor([0.5, 0.06, 0.004, 0.0])}
        qkv = torch.randn(570, heads.qkv_width)
        biased = attend(ops, heads, steps, qkv, spans=True, distance_bias=torch.randn(4, 21))
        return torch.cat([biased, attend(ops, heads, steps, qkv, spans=True, **scoring)])

    agree(backend, compute, 1e-3)


def test_unread_rows_keep_to_a_block_sparse_pattern(backend):
    """The first tasks have only local keys, and take the dense path."""
    heads, sparsity = Heads(8, 2, 64), BlockSparsity(32, 3, 8, 1, 1)
    agree(backend, lambda ops: attend(ops, heads, MIXED_STEPS, torch.randn(154, 768), sparsity=sparsity), 1e-3)


def test_unread_rows_keep_their_precision_beside_a_sink_and_outliers(backend):
    """Most of each query's weight goes to the first token, whose value is tiny. One key column is large."""
    heads = Heads(2, 1, 64)

    def compute(ops):
        qkv = torch.randn(300, heads.qkv_width).half().float()
        qkv[:, [0, 64]], qkv[:, 128], qkv[:, 133] = 4, 0, 30
        qkv[0, 128], qkv[0, 192:], qkv[7, 192:] = 20, qkv[0, 192:] / 64, 0
        return attend(ops, heads, [[(0, 300)]], qkv)

    agree(backend, compute, 2e-3)


@pytest.mark.parametrize(("key_bias", "query_bias"), [(60, 0), (400, 0), (400, 60), (400, 200)])
def test_unread_rows_keep_their_precision_under_large_biases(backend, key_bias, query_bias):
    heads = Heads(2, 1, 128)

    def compute(ops):
        qkv = torch.randn(200, heads.qkv_width)
        qkv[:, 256:260] += key_bias
        qkv[:, [8, 9, 10, 11, 136, 137, 138, 139]] += query_bias
        return attend(ops, heads, [[(0, 200)]], qkv.half().float())

    agree(backend, compute, 2e-3)


def test_a_prompt_gives_the_same_bits_in_other_chunks_and_from_the_prefix_cache(backend):
    heads = Heads(8, 2, 64)
    qkv = torch.randn(400, heads.qkv_width)
    whole = attend(backend, heads, [[(0, 400)]], qkv, [399])
    assert torch.equal(attend(backend, heads, [[(0, 37)], [(37, 200)], [(237, 162)], [(399, 1)]], qkv, [399]), whole)
