"""Compiles, with no GPU, the kernels that real shapes would launch on a target. It must run outside the interpreter.

    python -m tests.engine.backends.triton.ahead sm_90 gfx942 [--all] [--real attention products fp4]

The backend itself runs, on tensors that have no memory, so the tiles and specializations are those of a real launch.
Prints a line of JSON for each kernel. The target `ascend` needs triton-ascend first on PYTHONPATH.
"""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from subprocess import CalledProcessError
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.engine.backends.triton import real_shapes
from treadle_engine.backends.base import (
    Batch,
    BlockSparsity,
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
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import OPTIONS, Device
from treadle_engine.platforms import builtin
from treadle_engine.quantization.formats import FLOAT_TYPES, CodedMatrix, Coding, MatrixFormat, QuantizedMatrix

DENSE = Heads(32, 8, 128)
FP8, W8A8, FP8_BLOCKS = Coding("fp8", 8, 4096), Coding("integer", 8, 4096), Coding("fp8", 8, 128)
GPTQ, Q6_K, NVFP4 = Coding("integer", 4, 128, True, True), Coding("integer", 6, 16), Coding("fp4", 4, 16)
W4A4 = [Coding("fp4", 4, group, fp4_inputs=True) for group in (16, 32)]


class Compiler(Device):
    def __init__(self, platform):
        super().__init__(platform)
        self.kernels = {}

    def launch(self, kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **OPTIONS)
        self.kernels.setdefault(compiled.hash, (compiled, constants))

    def upload(self, array, into=None):
        return torch.from_numpy(array).to("meta")

    def download(self, tensor):
        return None


def with_retries(lower, module, metadata):
    """triton-ascend 3.2.0 now and then aborts on IR that it otherwise lowers. What it rejects, it rejects each time."""
    for _ in range(2):
        with suppress(CalledProcessError):
            return lower(module, metadata)
    return lower(module, metadata)


def stop_before_cann():
    """Ends triton-ascend's pipeline at Linalg IR. Its last stage is `bishengir-compile`, of the CANN toolkit."""
    compiler = triton.backends.backends["ascend"].compiler
    add_stages, describe = compiler.add_stages, compiler.add_stages.__globals__["_parse_linalg_metadata"]

    def adding(self, stages, options):
        add_stages(self, stages, options)
        stages["ttadapter"] = partial(with_retries, stages["ttadapter"])
        stages["npubin"] = lambda linalg, metadata: describe(linalg, metadata)[0].encode()

    compiler.add_stages = adding


def platform_for(name):
    if name == "ascend":
        return builtin.ASCEND
    return builtin.nvidia(int(name[3:])) if name.startswith("sm_") else builtin.amd(name)


def backend_for(name):
    if name == "ascend":
        stop_before_cann()
        target = GPUTarget("npu", "ahead of time", 0)  # no card shares this in the cache
    elif name.startswith("sm_"):
        target = GPUTarget("cuda", int(name[3:]), 32)
    else:
        target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    driver = SimpleNamespace(get_current_device=lambda: name, get_current_target=lambda: target)
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    platform = replace(platform_for(name), device="meta", processors=132)
    compiler = Compiler(platform)
    return TritonBackend(platform, compiler), compiler.kernels


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def split_blank_scales(scales, group):
    """What `split_scales` gives for a real checkpoint; these tensors have no values for it to read."""
    if group == 16:
        return blank(*scales.shape, dtype=torch.float8_e4m3fn), blank(len(scales))
    return blank(*scales.shape, dtype=torch.uint8), None


@patch("treadle_engine.backends.triton.matrices.split_scales", split_blank_scales)
def matrix(ops, number, outputs, inputs, gated=False, experts=1, coding=None):
    form = MatrixFormat(number, outputs, inputs, gated, experts, coding)
    rows = experts * form.rows
    codes = blank(rows, inputs, dtype=torch.uint8)
    if coding:
        scales = blank(rows, -(-inputs // coding.group))
        order = blank(experts, inputs, dtype=torch.int32) if coding.ordered else None
        weight = CodedMatrix(codes, scales, scales if coding.offsets else None, order)
    elif form.quantized:
        scales = blank(rows, inputs // form.group, dtype=torch.float16)
        weight = QuantizedMatrix(codes, scales, scales if number == "int4" else None, blank(inputs))
    else:
        weight = blank(rows, inputs, dtype=FLOAT_TYPES[number])
    return ops.matrix(form, lambda: weight)


def prompt(rows):
    zeros = torch.zeros(rows, dtype=torch.int32)
    return Batch(torch.arange(rows, dtype=torch.int32), zeros, zeros, None, zeros)


def attention(ops, heads, cache_dtype, rows=2048, sinks=False, **scoring):
    qkv, out = ops.buffer(rows, heads.qkv_width), ops.buffer(rows, heads.queries * heads.size)
    cache, norms = ops.kv_cache(40_000, heads, cache_dtype), [Norm(blank(heads.size), 1e-6)] * 2
    ops.rope(qkv, heads, cache, prompt(rows), blank(rows, heads.size), norms)
    ops.attention(out, qkv, heads, cache, prompt(rows), 0.1, 0, blank(heads.queries) if sinks else None, **scoring)


def encoder(ops, heads):
    qkv, out = ops.buffer(1024, heads.qkv_width), ops.buffer(1024, heads.queries * heads.size)
    ops.encoder_attention(out, qkv, heads, 0.1, prompt(1024).tables)


def linear(ops, number, rows, coding=None, gated=False):
    outputs = 12288 if gated else 4096
    weight = matrix(ops, number, outputs, 4096, gated, coding=coding)
    ops.linear(ops.buffer(rows, outputs), ops.buffer(rows, 4096), weight, "silu" if gated else "none", 1, not gated)


def moe(ops, number, rows, routing=None, count=128, top_k=8, coding=None):
    up, down = (matrix(ops, number, *sizes, count, coding) for sizes in ((768, 2048, True), (2048, 768, False)))
    experts = Experts(matrix(ops, "float32", count, 2048), up, down, top_k, "silu", routing or Routing())
    ops.moe(ops.buffer(rows, 2048), ops.buffer(rows, 2048), experts, counts=blank(count, dtype=torch.int64))


def latent(ops, dtype, cache_dtype, rows, heads=16, nope_dim=128, value_size=128):
    shape, width = Latent(heads, 512, 64), heads * (nope_dim + 64)
    weights = LatentWeights(matrix(ops, dtype, width + 576, 2048), None, None, Norm(blank(512), 1e-6))
    shapes = (heads * (nope_dim + value_size), 512), (512, nope_dim, False, heads), (value_size, 512, False, heads)
    up = UpProjections(*(matrix(ops, dtype, *one) for one in shapes), 171)
    queries, cache = ops.buffer(rows, width), ops.latent_cache(40_000, shape, cache_dtype)
    ops.latent_prepare(queries, ops.buffer(rows, 2048), shape, weights, cache, prompt(rows), blank(rows, 64))
    ops.latent_attention(ops.buffer(rows, heads * value_size), queries, shape, up, cache, prompt(rows), 0.1)


def mamba(ops):
    values, batch, rule = ops.buffer(64, 8192), prompt(64), ChannelRecurrence(blank(16, 8192), blank(8192))
    ops.causal_conv(values, ops.buffer(64, 8192), blank(4, 8192), None, blank(8, 3 * 8192), batch, silu=False)
    inputs = ops.buffer(64, 16), ops.buffer(64, 16), values, blank(64, 8192)
    ops.channel_scan(ops.buffer(64, 8192), *inputs, rule, blank(8, 16 * 8192), batch)


def recurrent(ops, delta):
    rule = Recurrence(16, 32, 128, 128, blank(32), blank(32), None if delta else blank(32))
    qkv, batch = ops.buffer(64, 8192), prompt(64)
    ops.causal_conv(qkv, ops.buffer(64, 8192), blank(4, 8192), None, blank(8, 3 * 8192), batch)
    ops.scan(ops.buffer(64, 4096), qkv, ops.buffer(64, 64), rule, blank(8, 32 * 128 * 128), batch)


def every_kernel(ops):
    half = ops.resolve_dtype("auto", "bfloat16")
    x, batch = ops.buffer(64, 4096), prompt(64)
    ops.embed(x, ops.buffer(151_936, 4096), batch.tables)
    ops.norm(x, x, Norm(blank(4096), 1e-6))
    ops.blend(x, x, x, "sigmoid")
    ops.rotary(blank(64, 128), batch.positions, blank(64))
    attention(ops, DENSE, half)
    linear(ops, "int4", 1)
    if ops.platform.fast_integers:  # that was W4A8
        linear(ops, half, 1, GPTQ)
    linear(ops, half, 64, FP8)
    if ops.platform.fp4:
        linear(ops, half, 1, W4A4[0])
    moe(ops, "int8", 1)
    latent(ops, half, half, 256)
    recurrent(ops, delta=True)
    mamba(ops)
    ops.sample(blank(1, 151_936), [SampleInput(0.7, 20, 0.9, repeated=[1], mask=np.zeros(4748, np.int32))])


def every_variant(ops):
    """The other tiles, formats and head sizes."""
    half = ops.resolve_dtype("auto", "bfloat16")
    for cache_dtype in ("int8", *["fp8_e5m2"] * ops.platform.converts_e5m2, *["fp8"] * bool(ops.platform.fp8)):
        attention(ops, DENSE, cache_dtype)
    attention(ops, Heads(64, 8, 64), half, sinks=True)
    attention(ops, Heads(16, 2, 256), half, cap=50.0)
    attention(ops, Heads(32, 32, 128), half, slopes=blank(32))
    attention(ops, Heads(6, 6, 64), half, distance_bias=blank(6, 257))
    attention(ops, DENSE, half, sparsity=BlockSparsity(64, 16, 8, 1, 1))
    encoder(ops, Heads(16, 16, 72))
    for rows in (32, 64, 2048):
        linear(ops, "int4", rows, gated=True)
    linear(ops, "int8", 2048, gated=True)
    for coding in (FP8, W8A8, FP8_BLOCKS, GPTQ, Q6_K, NVFP4, Coding("nf4", 4, 64), Coding("iq4", 4, 32)):
        linear(ops, half, 2048, coding)
    moe(ops, half, 1, Routing(True, True, 8, 4, blank(128), blank(128)))
    moe(ops, half, 2048)
    latent(ops, half, "int8", 256, heads=128)
    recurrent(ops, delta=False)
    for dtype in ("float16", "float32"):
        ops.resolve_dtype(dtype, dtype)
        attention(ops, Heads(9, 3, 64), dtype)
        linear(ops, "int4", 1)


def real_attention(ops):
    """The widest heads, where shared memory is short, also get a cache of bytes and float32."""
    half = ops.resolve_dtype("auto", "bfloat16")
    for dtype, cache_dtype in ((half, half), (half, "int8"), ("float32", "float32")):
        ops.resolve_dtype(dtype, dtype)
        for heads in real_shapes.HEADS.values():
            if cache_dtype == half or heads.size >= 256:
                attention(ops, heads, cache_dtype)
        latent(ops, dtype, cache_dtype, 256, heads=128)
        latent(ops, dtype, cache_dtype, 256, heads=20, nope_dim=192, value_size=256)  # GLM-4.7-Flash
    ops.resolve_dtype("float16", "float16")
    for heads in real_shapes.ENCODER_HEADS.values():
        encoder(ops, heads)


def real_products(ops):
    """Each height of tile that a step's row count can choose."""
    half = ops.resolve_dtype("auto", "bfloat16")
    for count, top_k, routing in real_shapes.EXPERTS.values():
        moe(ops, half, 512, routing, count, top_k)
    for rows in (16, 32, 64, 2048):
        for number, coding in (("int4", None), ("int8", None), *((half, one) for one in (FP8_BLOCKS, GPTQ))):
            linear(ops, number, rows, coding, gated=True)


def real_fp4(ops):
    """Both formats with FP4 inputs, at each height of tile, and for experts."""
    half = ops.resolve_dtype("auto", "bfloat16")
    for coding in W4A4:
        for rows in (16, 32, 64, 2048):
            linear(ops, half, rows, coding, gated=True)
        moe(ops, half, 64, coding=coding)


def summary(compiled):
    ptx = compiled.asm.get("ptx", "")
    return {
        "kernel": compiled.name.split()[0],  # Ascend adds the kind of core
        "shared": compiled.metadata.shared,
        "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "matrix_instructions": sorted(set(re.findall(r"\b(?:tcgen05\.mma|wgmma\.mma_async|mma\.sync)\.\S+", ptx))),
        # A wgmma whose first operand is a list of registers, and not a descriptor of shared memory.
        "register_wgmmas": len(re.findall(r"wgmma\.mma_async[^;]*\},\s*\{", ptx)),
    }


REAL = {"attention": real_attention, "products": real_products, "fp4": real_fp4}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--all", action="store_true", help="also the other tiles, formats and head sizes")
    parser.add_argument("--real", nargs="+", choices=REAL, default=[], help="in their place, real models' shapes")
    args = parser.parse_args()
    for name in args.targets:
        ops, kernels = backend_for(name)
        for launch in [REAL[part] for part in args.real] or [every_kernel]:
            launch(ops)
        if args.all:
            every_variant(ops)
        for compiled, constants in kernels.values():
            print(json.dumps({"target": name, **summary(compiled), "constants": constants}, default=str))
