"""Each kernel beside torch's best. The limit is the longer of reading its bytes and doing its 16-bit arithmetic."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from rig import MODELS, Rig
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle_engine.backends.base import Batch, Experts, Heads, Matrix, Norm
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.quantization.formats import Coding, MatrixFormat
from treadle_engine.quantization.quantize import quantize, quantize_fp8

Result = tuple[str, float, float, float, float]  # a name, our seconds, torch's, the bytes and the operations
ATTENTIONS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def run(rig: Rig) -> None:
    print(f"\n{'kernel':52}{'µs':>10}{'torch µs':>10}{'speed-up':>10}{'of limit':>10}")
    for part in (decode_attention, prefill_attention, products, experts, rowwise, sampling):
        for name, ours, theirs, size, operations in part(rig):
            share = max(size / rig.bandwidth, operations / rig.flops) / ours
            print(f"{name:52}{ours * 1e6:10.1f}{theirs * 1e6:10.1f}{theirs / ours:9.2f}x{share:10.0%}", flush=True)
        rig.tidy()


def layers(rig: Rig, size: float) -> range:
    """Enough copies of `size` bytes that none is still in L2 at its next turn."""
    return range(1 if rig.toy else max(2, min(32, int(4e8 // size))))


def batch_of(sequences: int, context: int, tokens: int) -> Batch:
    """The last `tokens` of each sequence, whose pages lie scattered."""
    pages = -(-context // 16)
    positions = torch.arange(context - tokens, context).repeat(sequences)
    tables = (pages * torch.arange(sequences)).repeat_interleave(tokens)
    return Batch(positions.int(), tables.int(), torch.randperm(sequences * pages).int())


def torch_attention(rig: Rig, heads: Heads, sequences: int, context: int, tokens: int, causal: bool) -> float:
    """The fastest of its kernels, over keys that lie in one piece."""
    query, times = rig.random(sequences, heads.queries, tokens, heads.size), []
    shape = (2, sequences, heads.keys, context, heads.size)
    attend = partial(functional.scaled_dot_product_attention, query, is_causal=causal, enable_gqa=True)
    works = [partial(attend, *rig.random(*shape)) for _ in layers(rig, 2 * torch.Size(shape).numel())]
    for kernel in ATTENTIONS:
        with sdpa_kernel(kernel), suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            times.append(rig.seconds(*works))
    return min(times, default=float("nan"))


def our_attention(rig: Rig, heads: Heads, sequences: int, context: int, tokens: int, dtype: str) -> tuple[float, int]:
    ops, whole, batch = rig.ops, batch_of(sequences, context, context), batch_of(sequences, context, tokens)
    cache, rows = ops.kv_cache(len(whole.pages), heads, dtype), sequences * tokens
    ops.rope(rig.random(sequences * context, heads.qkv_width), heads, cache, whole, None)
    batch, qkv = batch._replace(pages=whole.pages), rig.random(rows, heads.qkv_width)
    attend = partial(ops.attention, ops.buffer(rows, heads.queries * heads.size), qkv, heads)
    works = [partial(attend, cache.clone(), batch, heads.size**-0.5) for _ in layers(rig, cache.nbytes)]
    return rig.seconds(*works * (1 if rig.toy else -(-16 // len(works))), rows=rows), cache.nbytes


def all_heads(rig: Rig) -> Iterator[tuple[str, Heads]]:
    for name, (_, _, queries, keys, _) in MODELS.items():
        yield name, Heads(queries // keys, 1, 16) if rig.toy else Heads(queries, keys, 128)


def decode_attention(rig: Rig) -> Iterator[Result]:
    for name, heads in all_heads(rig):
        for shape in ((1, 65536), (32, 4096), (256, 1024)):
            sequences, context = map(rig.size, shape)
            theirs = torch_attention(rig, heads, sequences, context, 1, False)
            in_bytes = ["int8", "fp8"] if rig.platform.fp8 else ["int8"]
            for dtype in (rig.number, *(in_bytes if shape[0] == 32 else ())):
                ours, size = our_attention(rig, heads, sequences, context, 1, dtype)
                yield f"decode attention, {name}, {sequences} x {context}, {dtype}", ours, theirs, size, 0


def prefill_attention(rig: Rig) -> Iterator[Result]:
    for name, heads in all_heads(rig):
        for length in map(rig.size, (2048, 8192)):
            ours, size = our_attention(rig, heads, 1, length, length, rig.number)
            theirs = torch_attention(rig, heads, 1, length, length, True)
            yield f"prefill attention, {name}, {length}", ours, theirs, size, 2 * length**2 * heads.queries * heads.size
    heads, length = Heads(rig.size(16), rig.size(16), 64), rig.size(4096)
    qkv, starts = rig.random(length, heads.qkv_width), torch.zeros(length, dtype=torch.int32)
    attend = partial(rig.ops.encoder_attention, rig.random(length, heads.queries * 64), qkv, heads, 0.125, starts)
    ours, theirs = rig.seconds(*[attend] * 4, rows=length), torch_attention(rig, heads, 1, length, length, False)
    yield f"encoder attention, {length}", ours, theirs, qkv.nbytes, 4 * length**2 * heads.queries * 64


def matrix(rig: Rig, number: str, weight: Tensor, gated: bool, count: int = 1) -> Matrix:
    sizes = len(weight) // count // (2 if gated else 1), weight.shape[1], gated, count
    if number == "fp8":
        form = MatrixFormat(rig.number, *sizes, Coding("fp8", 8, -(-weight.shape[1] // 64) * 64))
        return rig.ops.matrix(form, lambda: quantize_fp8(weight))
    form = MatrixFormat(number, *sizes)
    return rig.ops.matrix(form, lambda: quantize(weight, form) if form.quantized else weight)


def stored_bytes(one: Matrix) -> int:
    return sum(part.nbytes for part in (one.words, one.headers) if part is not None)


def products(rig: Rig) -> Iterator[Result]:
    """torch's side is the 16-bit product that quantizing must beat."""
    width, hidden = rig.size(4096), rig.size(12288)
    for name, outputs, inputs, gated in (("gate and up", hidden, width, True), ("down", width, hidden, False)):
        weights = [rig.random(outputs * (1 + gated), inputs) / 50 for _ in layers(rig, outputs * inputs)]
        for number in ("int8", "fp8", "int4"):
            matrices = [matrix(rig, number, weight, gated) for weight in weights]
            for rows in (1, 16, rig.size(2048)):
                x, out = rig.random(rows, inputs), rig.random(rows, outputs)
                ours = rig.seconds(
                    *(partial(rig.ops.linear, out, x, one, "silu" if gated else "none") for one in matrices)
                )
                theirs = rig.seconds(*(partial(functional.linear, x, weight) for weight in weights))
                label = f"{name}, Qwen3-8B, {number}, {rows} rows"
                yield label, ours, theirs, stored_bytes(matrices[0]), 2 * rows * weights[0].numel()


def experts(rig: Rig) -> Iterator[Result]:
    count, top_k, width, hidden = rig.size(128, 4), rig.size(8, 2), rig.size(2048), rig.size(768, 16)
    router, ups, downs = (
        rig.random(*shape) / 50 for shape in ((count, width), (count, 2 * hidden, width), (count, width, hidden))
    )

    def with_torch(x: Tensor) -> Tensor:
        shares, chosen = (x @ router.T).softmax(-1).topk(top_k)
        owners, order = chosen.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True, out_int32=True)
        gates, values = functional.grouped_mm(x[order // top_k], ups.mT, offs=ends).chunk(2, 1)
        y = functional.grouped_mm(functional.silu(gates) * values, downs.mT, offs=ends)
        return (y[order.argsort()].view(len(x), top_k, -1) * shares[..., None]).sum(1)

    inputs = {
        rows: [rig.random(rows, width) for _ in range(rig.size(16))] for rows in (1, rig.size(64, 2), rig.size(2048))
    }
    theirs = {rows: eager_seconds(rig, partial(with_torch, xs[0])) for rows, xs in inputs.items()}
    if rig.platform.architecture in ("sm_90", "sm_100"):  # elsewhere its grouped product waits for the host
        theirs = {rows: rig.seconds(*(partial(with_torch, x) for x in xs)) for rows, xs in inputs.items()}
    for number in (rig.number, "int8", "int4"):
        up, down = (
            matrix(rig, number, ups.flatten(0, 1), True, count),
            matrix(rig, number, downs.flatten(0, 1), False, count),
        )
        layer = Experts(matrix(rig, "float32", router.float(), False), up, down, top_k, "silu")
        for rows, xs in inputs.items():
            ours = rig.seconds(*(partial(rig.ops.moe, torch.zeros_like(x), x, layer) for x in xs), rows=rows)
            used = len((xs[0] @ router.T).topk(top_k).indices.unique()) / count
            size, operations = used * (stored_bytes(up) + stored_bytes(down)), 6 * rows * top_k * width * hidden
            yield f"experts, Qwen3-30B-A3B, {number}, {rows} rows", ours, theirs[rows], size, operations


def rowwise(rig: Rig) -> Iterator[Result]:
    rows, heads = rig.size(2048), dict(all_heads(rig))["Qwen3-8B"]
    xs = [rig.random(rows, heads.qkv_width) for _ in layers(rig, 2 * rows * heads.qkv_width)]
    weight, angles, batch = rig.random(heads.qkv_width), rig.random(rows, heads.size), batch_of(1, rows, rows)
    ours = rig.seconds(*(partial(rig.ops.norm, x, x, Norm(weight.float(), 1e-6)) for x in xs))
    theirs = rig.seconds(*(partial(functional.rms_norm, x, weight.shape, weight) for x in xs))
    yield f"norm, {rows} rows", ours, theirs, 2 * xs[0].nbytes, 0

    def with_torch(x: Tensor) -> Tensor:
        turned = functional.rms_norm(x.view(rows, -1, heads.size)[:, : -heads.keys], (heads.size,))
        (a, b), (cos, sin) = turned.chunk(2, -1), angles[:, None].chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    cache, norms = rig.ops.kv_cache(len(batch.pages), heads, rig.number), [Norm(angles[0].float(), 1e-6)] * 2
    ours = rig.seconds(*(partial(rig.ops.rope, x, heads, cache, batch, angles, norms) for x in xs), rows=rows)
    theirs = rig.seconds(*(partial(with_torch, x) for x in xs))
    yield f"head norms, rope and cache, {rows} rows", ours, theirs, 2 * xs[0].nbytes + cache.nbytes, 0


def sampling(rig: Rig) -> Iterator[Result]:
    """With the host's share, since sampling is in no graph."""

    def with_torch(logits: Tensor) -> Tensor:
        values, ids = logits.topk(20)
        shares = (values / 0.7).softmax(-1)
        return ids.gather(1, (shares * (shares.cumsum(-1) - shares < 0.95)).multinomial(1))

    for rows in (1, rig.size(256)):
        logits = 3 * rig.random(rows, rig.size(151_936)).float()
        for name, draw, theirs in (
            ("greedy", SampleInput(), partial(logits.argmax, -1)),
            ("top-k and top-p", SampleInput(0.7, 20, 0.95, uniform=0.5), partial(with_torch, logits)),
        ):
            ours = eager_seconds(rig, partial(rig.ops.sample, logits, [draw] * rows))
            yield f"sampling, {name}, {rows} rows", ours, eager_seconds(rig, theirs), logits.nbytes, 0


def eager_seconds(rig: Rig, work: Callable[[], object]) -> float:
    work()
    rig.wait()
    start, repeats = time.perf_counter(), 1 if rig.toy else 50
    for _ in range(repeats):
        work()
    rig.wait()
    return (time.perf_counter() - start) / repeats
