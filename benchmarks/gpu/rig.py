"""The card, its limits, and a way to time work on it."""

import gc
import statistics
import time
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from treadle_engine.backends.select import choose_platform
from treadle_engine.backends.triton.backend import TritonBackend

# Qwen3's published sizes: width, layers, query heads, key heads, and the feed-forward part.
MODELS = {
    "Qwen3-0.6B": (1024, 28, 16, 8, {"intermediate_size": 3072, "tie_word_embeddings": True}),
    "Qwen3-8B": (4096, 36, 32, 8, {"intermediate_size": 12288}),
    "Qwen3-30B-A3B": (2048, 48, 32, 4, {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}),
}


class Rig:
    def __init__(self, toy: bool, bandwidth: float | None, tflops: float | None) -> None:
        self.toy, self.platform = toy, choose_platform("triton")
        self.ops = TritonBackend(self.platform)
        self.number = self.ops.resolve_dtype("auto", "bfloat16")
        self.device, self.dtype = self.ops.device, self.ops.buffer(1, 1).dtype
        x = self.random(side := self.size(8192), side)
        self.flops = 1e12 * tflops if tflops else 2 * side**3 / self.seconds(lambda: x @ x)
        x = self.random(side, 8 * side)
        self.bandwidth = 1e12 * bandwidth if bandwidth else x.nbytes / self.seconds(x.sum)

    def __str__(self) -> str:
        limits = f"{self.bandwidth / 1e12:.2f} TB/s, {self.flops / 1e12:.0f} TFLOP/s"
        return (
            f"{self.platform.card or 'interpreter'}: {limits}; torch {torch.__version__}, triton {triton.__version__}"
        )

    def size(self, real: int, least: int = 1) -> int:
        return max(least, real // 128) if self.toy else real

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def wait(self) -> None:
        if self.platform.runtime:
            self.platform.runtime.synchronize()

    def tidy(self) -> None:
        gc.collect()
        if self.platform.runtime:
            self.platform.runtime.empty_cache()

    def seconds(self, *works: Callable[[], object], rows: int = 1) -> float:
        """Of one of `works`, which run in turn as one graph: so launches cost what they do in the engine.

        Each should have its own weights or cache, to keep them out of the card's L2.
        """

        def step(_: int) -> None:
            for work in works:
                work()

        replay, times, repeats = self.ops.record(step, rows), [], 1 if self.toy else 10
        for _ in range(1 if self.toy else 6):
            self.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                replay(rows)
            self.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times) / repeats / len(works)
