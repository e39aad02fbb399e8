"""The paths that the shared op suite does not reach: those that a 16-bit model or a card's capabilities choose."""

import math
import os

import pytest
import torch
import triton

from tests.engine.backends import test_ops as shared
from tests.engine.backends.accelerated import triton_backend
from tests.engine.backends.test_ops import agree, random_matrix
from treadle_engine.backends.base import Batch, Experts, Heads
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.backends.select import choose_platform
from treadle_engine.backends.triton import products, tiles
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import Device
from treadle_engine.platforms import builtin
from treadle_engine.quantization.formats import FLOAT_TYPES, Coding, MatrixFormat
from treadle_types.errors import ModelError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FP8 = Coding("fp8", 8, 640)
# A format, the capabilities that it meets, and what it must then be multiplied as.
FORMATS = {
    "floats": (None, {}, None),
    "int8": ("int8", {}, torch.int8),
    "int4 alone": ("int4", {"fast_integers": False}, None),
    "w4a8": ("int4", {"fast_integers": True}, torch.int8),
    "w8a8": (Coding("integer", 8, 640), {}, torch.int8),
    "fp8": (FP8, {"fp8": "e4m3fn"}, torch.float8_e4m3fn),
    "fp8 of gfx942": (FP8, {"fp8": "e4m3fnuz"}, torch.float8_e4m3fnuz),
    "fp8 in blocks": (Coding("fp8", 8, 128), {"fp8": "e4m3fn"}, torch.float8_e4m3fn),
    "fp8 with no fp8": (FP8, {"fp8": None}, None),
    "gptq": (Coding("integer", 4, 128, offsets=True, ordered=True), {}, None),
    "q4_0": (Coding("integer", 4, 32), {}, None),
    "q5_k": (Coding("integer", 5, 32, offsets=True), {}, None),
    "q2_k": (Coding("natural", 2, 16, offsets=True, superblocks=True), {}, None),
    "iq4_nl": (Coding("iq4", 4, 32), {}, None),
    "mxfp4": (Coding("fp4", 4, 32), {}, None),
}


@pytest.fixture
def launched(monkeypatch):
    names, launch = [], Device.launch
    monkeypatch.setattr(Device, "launch", lambda *a, **k: (names.append(a[1].fn.__name__), launch(*a, **k)))
    return names


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_products_in_half_precision(name, dtype, launched):
    kind, capabilities, operand = FORMATS[name]
    if INTERPRETED and operand == torch.float8_e4m3fnuz and triton.__version__.startswith("3.6"):
        pytest.skip("that version's interpreter lacks this type")
    if not INTERPRETED and capabilities.get("fp8") not in (None, choose_platform().fp8):
        pytest.skip("this card has another fp8")
    backend = triton_backend(
        dtype, processors=8, **{"subnormals": INTERPRETED or choose_platform().subnormals} | capabilities
    )
    number, coding = (dtype, kind) if isinstance(kind, Coding) else (kind or dtype, None)

    def compute(ops):
        def numbers(*shape):
            values = torch.randn(shape).to(FLOAT_TYPES[dtype])
            return values if ops is backend else values.float()

        def matrix(*sizes, experts=1):
            return random_matrix(ops, MatrixFormat(number, *sizes, experts, coding), bias=True)

        dense, results = matrix(128, 640, True), [numbers(rows, 128) for rows in (1, 19)]
        assert ops is not backend or dense.operand == (operand or FLOAT_TYPES[dtype])
        for out in results:
            ops.linear(out, numbers(len(out), 640), dense, "silu", 0.7, accumulate=True)
        router = random_matrix(ops, MatrixFormat("float32", 4, 128))
        experts = Experts(router, matrix(32, 128, True, experts=4), matrix(128, 32, False, experts=4), 2, "silu")
        for rows in (1, 5):
            results.append(numbers(rows, 128) / 9)
            ops.moe(results[-1], numbers(rows, 128), experts)
        return torch.cat(results).float()

    bytes_tolerance = {None: 0, torch.int8: 2e-2}.get(operand, 8e-2)
    agree(backend, compute, bytes_tolerance + (3e-3 if dtype == "float16" else 2e-2))
    assert ("gemv" in launched) == (name in ("int4 alone", "gptq", "q4_0", "q2_k") and backend.platform.subnormals)
    assert "finish" in launched  # the inputs were split, or torch multiplied


@pytest.mark.parametrize("name", ["int8", "int4 alone", "w8a8", "fp8 in blocks", "gptq", "q5_k", "q2_k", "mxfp4"])
def test_products_without_matrix_units(name, launched, monkeypatch):
    """As on sm_75: inputs are never bytes, and torch multiplies many rows by weights that are written out in parts."""
    monkeypatch.setattr(products, "DEQUANTIZED_WEIGHTS", 48 * 640)
    backend, kind = triton_backend("float16", matrix_units=False), FORMATS[name][0]
    number, coding = ("float16", kind) if isinstance(kind, Coding) else (kind, None)

    def compute(ops):
        matrix = random_matrix(ops, MatrixFormat(number, 37, 592, True, coding=coding), bias=True)
        results = [torch.randn(rows, 37) for rows in (3, products.MAX_FMA_ROWS + 1)]
        for out in results:
            x = torch.randn(len(out), 592).half()
            ops.linear(out, x if ops is backend else x.float(), matrix, "silu", 0.7, accumulate=True)
        return torch.cat(results)

    agree(backend, compute, 3e-3)
    assert (launched.count("multiply"), launched.count("dequantize")) == (1, 2)


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize(("dtype", "cache_dtype"), [("float16", "fp8"), ("float16", "int8"), ("bfloat16", "int8")])
def test_faint_weights_on_small_values_survive_a_cache_of_bytes(dtype, cache_dtype):
    """As after an attention sink. A weight times its value's scale is less than a float16 can hold."""
    if cache_dtype == "fp8" and not choose_platform("triton").fp8:
        pytest.skip("this card has no fp8")
    ops, heads, positions = triton_backend(dtype), Heads(1, 1, 16), torch.arange(120, dtype=torch.int32)
    qkv, out = torch.zeros(120, 48, dtype=FLOAT_TYPES[dtype]), torch.empty(1, 16)
    qkv[:, 0], qkv[0, 16], qkv[1:, 32:] = 1, 10, 0.0625
    cache, batch = ops.kv_cache(8, heads, cache_dtype), Batch(positions, 0 * positions, positions[:8])
    ops.rope(qkv, heads, cache, batch, None)
    ops.attention(out, qkv[-1:], heads, cache, Batch(positions[-1:], batch.tables[-1:], batch.pages), 1.0)
    assert out[0].tolist() == pytest.approx([0.0625 * 119 / (119 + math.exp(10))] * 16, rel=0.02)


def test_the_real_tiles_of_a_card_give_the_same(interpreter, monkeypatch):
    """The interpreter otherwise gets large tiles, which a small test never has more than one of."""
    for name in ("elements", "attention", "product", "gemv"):
        choose_tile = getattr(tiles, name)
        monkeypatch.setattr(tiles, name, lambda _, *sizes, real=choose_tile: real(builtin.nvidia(89), *sizes))
    backend = triton_backend()
    steps = [[(0, 70), (0, 1)], [(70, 1), (1, 9)]]
    agree(backend, lambda ops: shared.paged_steps(ops, Heads(3, 1, 16), "float32", 50, steps), 2e-5)
    shared.test_moe(backend, "int8", 30, 2, 2)


def test_the_widest_heads_get_tiles_of_8_rows_on_turing(interpreter, monkeypatch):
    choose_tile, turing = tiles.attention, builtin.nvidia(75)
    assert choose_tile(turing, 128, 512, 64, 2, 2).rows == choose_tile(turing, 128, 512, 0, 2, 2).rows == 8
    monkeypatch.setattr(tiles, "attention", lambda _, *sizes: choose_tile(turing, *sizes))
    steps = [[(0, 18)], [(18, 1)]]
    agree(triton_backend(), lambda ops: shared.paged_steps(ops, Heads(3, 1, 512), "float32", 0, steps), 2e-5)


def test_heads_that_fill_more_than_one_tile():
    steps = [[(0, 9)], [(9, 1)]]
    agree(triton_backend(), lambda ops: shared.paged_steps(ops, Heads(130, 1, 8), "float32", 0, steps), 2e-5)


def test_many_shares_of_a_long_context_are_merged():
    def compute(ops):
        heads, pages = Heads(2, 1, 16), torch.randperm(160, dtype=torch.int32)
        batch = Batch(torch.arange(2500, dtype=torch.int32), torch.zeros(2500, dtype=torch.int32), pages)
        cache, qkv, out = ops.kv_cache(160, heads, "float32"), 2 * torch.randn(2500, 64), torch.empty(1, 32)
        ops.rope(qkv, heads, cache, batch, None)
        ops.attention(out, qkv[-1:], heads, cache, Batch(batch.positions[-1:], batch.tables[-1:], pages), 0.25)
        return out

    agree(triton_backend(processors=132), compute, 2e-5)


def test_offsets_past_32_bits():
    """Only the cache's last page is touched, so on a CPU it takes no memory."""
    ops, heads, pages = TritonBackend(choose_platform("triton")), Heads(1, 1, 128), 2**31 // (16 * 256) + 2
    cache, qkv, out = ops.kv_cache(pages, heads, "int8"), ops.buffer(1, 384).uniform_(), ops.buffer(1, 128)
    batch = Batch(*torch.tensor([[0], [0], [pages - 1]], dtype=torch.int32))
    cache[-1] = 0
    ops.rope(qkv, heads, cache, batch, None)
    ops.attention(out, qkv, heads, cache, batch, 1.0)
    assert cache[-1].any()
    assert torch.allclose(out, qkv[:, 256:], atol=0.01)


def test_a_card_with_no_fp8_refuses_that_cache():
    with pytest.raises(ModelError, match=r"kv_dtype='fp8'.*'int8'"):
        triton_backend(fp8=None).kv_cache(1, Heads(1, 1, 16), "fp8")


def test_wrong_shapes_and_indices_never_reach_a_kernel(launched):
    ops, heads, one = triton_backend(), Heads(1, 1, 16), torch.ones(1, dtype=torch.int32)
    matrix, cache = random_matrix(ops, MatrixFormat("int8", 8, 8)), ops.kv_cache(2, heads, "float32")
    for message, call in (
        ("wrong width", lambda: ops.linear(torch.empty(1, 8), torch.empty(1, 9), matrix)),
        ("too few rows", lambda: ops.linear(torch.empty(2, 8), torch.empty(1, 8), matrix)),
        ("not adjacent", lambda: ops.linear(torch.empty(2, 8), torch.empty(2, 16)[:, ::2], matrix)),
        ("id out of range", lambda: ops.embed(torch.empty(1, 8), torch.empty(1, 8), one)),
        ("page out of range", lambda: ops.rope(torch.empty(1, 48), heads, cache, Batch(one, one * 0, one * 2), None)),
        ("position out of", lambda: ops.rope(torch.empty(1, 48), heads, cache, Batch(one * 16, one * 0, one), None)),
        ("id out of range", lambda: ops.sample(torch.zeros(1, 4), [SampleInput(repeated=[4])])),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert not launched
