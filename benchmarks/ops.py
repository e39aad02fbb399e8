"""Times three kinds of native kernel against their alternatives, on random data.

python benchmarks/ops.py codes   # decoding with published codes, and with our own int4 and int8
python benchmarks/ops.py scan    # the gated delta rule, and transformers' chunked form of it
python benchmarks/ops.py sparse  # Phi-3-small's block-sparse attention, and dense attention
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from treadle_engine.backends.base import Batch, BlockSparsity, Heads, Matrix, Recurrence
from treadle_engine.backends.cpu import thread_count
from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.backends.native import NativeBackend
from treadle_engine.backends.packing import pack, packed_size
from treadle_engine.quantization.formats import CodedMatrix, MatrixFormat
from treadle_engine.quantization.quantize import quantize
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.weights.gguf.blocks import BLOCKS

WIDTH, COPIES = 2048, 96  # far more weights than the caches hold


def median_seconds(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, so that a change in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + rounds):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def copies(backend: NativeBackend, form: MatrixFormat) -> list[Matrix]:
    if coding := form.coding:
        scales = torch.rand(WIDTH, WIDTH // coding.group)
        if coding.superblocks:
            scales = torch.stack([scales, torch.ones_like(scales)], 2).half()
        codes = torch.randint(1 << coding.bits, (WIDTH, WIDTH), dtype=torch.uint8)
        packed = pack(CodedMatrix(codes, scales, scales if coding.offsets else None), form)
    else:
        packed = pack(quantize(torch.randn(WIDTH, WIDTH), form, False), form)
    return [
        backend.matrix(form, lambda: packed, None, lambda size, _: allocate_zeroed(size).copy_(packed))
        for _ in range(COPIES)
    ]


def codes(backend: NativeBackend) -> None:
    forms = {number: MatrixFormat(number, WIDTH, WIDTH) for number in ("int4", "int8")}
    for kind in ("Q2_K", "Q3_K", "Q4_0", "IQ4_XS", "Q4_K", "Q6_K", "Q8_0"):
        forms[kind] = MatrixFormat("float16", WIDTH, WIDTH, coding=BLOCKS[kind].coding)
    out, x = backend.buffer(1, WIDTH), backend.buffer(1, WIDTH).normal_()

    def recorded(matrices: list[Matrix]) -> Callable[[], None]:
        def step(rows: int) -> None:
            for matrix in matrices:
                backend.linear(out, x, matrix)

        replay = backend.record(step, 1)
        return lambda: replay(1)

    works = {name: recorded(copies(backend, form)) for name, form in forms.items()}
    for name, seconds in median_seconds(works, 30).items():
        speed = COPIES * packed_size(forms[name]) / seconds / 1e9
        print(f"{name:>6} {COPIES * WIDTH**2 / seconds / 1e9:6.1f} G weights/s {speed:6.1f} GB/s")


def scan(backend: NativeBackend, tokens: int = 512, key_heads: int = 16, heads: int = 32, size: int = 128) -> None:
    """The sizes are Qwen3-Next's."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    qkv, gates = torch.randn(tokens, (2 * key_heads + heads) * size), torch.randn(tokens, 2 * heads)
    rule = Recurrence(key_heads, heads, size, size, -torch.rand(heads) / 8, torch.zeros(heads), None)
    zeros = torch.zeros(tokens, dtype=torch.int32)
    batch = Batch(torch.arange(tokens, dtype=torch.int32), zeros, zeros, slots=zeros)
    out, state = backend.buffer(tokens, heads * size), backend.buffer(1, heads * size * size)
    *shared, values = qkv.view(1, tokens, -1, size).split([key_heads, key_heads, heads], 2)
    queries, keys = (part.repeat_interleave(heads // key_heads, 2) for part in shared)
    decays = rule.rates * torch.nn.functional.softplus(gates[None, :, :heads])

    def chunked() -> torch.Tensor:
        strengths = gates[None, :, heads:].sigmoid()
        return torch_chunk_gated_delta_rule(queries, keys, values, decays, strengths, use_qk_l2norm_in_kernel=True)[0]

    works = {"native": lambda: backend.scan(out, qkv, gates, rule, state, batch), "transformers, chunked": chunked}
    for name, seconds in median_seconds(works, 15).items():
        print(f"{name:>22} {1000 * seconds:6.1f} ms for {tokens} tokens")
    print(f"largest difference {(chunked().view_as(out) - out).abs().max():.1e}")


def sparse(backend: NativeBackend, contexts: tuple[int, ...] = (2048, 8192, 32768)) -> None:
    """A prompt's last 128 rows, and one token, at Phi-3-small's sizes with a float16 cache."""
    heads, patterns = Heads(32, 8, 128), {"dense": None, "sparse": BlockSparsity(64, 16, 8, 1, 1)}
    pages = torch.randperm(max(contexts) // PAGE_TOKENS, dtype=torch.int32)
    cache = backend.kv_cache(len(pages), heads, "float16").normal_()
    for context in contexts:
        for rows in (128, 1):
            positions = torch.arange(context - rows, context, dtype=torch.int32)
            batch = Batch(positions, positions * 0, pages, unread=(positions < context - 1).int())
            qkv, out = torch.randn(rows, heads.qkv_width), backend.buffer(rows, heads.queries * heads.size)
            attend = partial(backend.attention, out, qkv, heads, cache, batch, 1 / heads.size)
            seconds = median_seconds({name: partial(attend, sparsity=one) for name, one in patterns.items()}, 7)
            times = ", ".join(f"{name} {1000 * taken:7.1f} ms" for name, taken in seconds.items())
            print(f"{context:6} tokens, {rows:3} rows: {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kernels: dict[str, Callable[[NativeBackend], None]] = {"codes": codes, "scan": scan, "sparse": sparse}
    parser.add_argument("kernel", choices=kernels)
    kernel = parser.parse_args().kernel
    torch.set_num_threads(thread_count())
    kernels[kernel](NativeBackend())


if __name__ == "__main__":
    main()
