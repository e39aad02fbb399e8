"""One layer's latent attention over a chunk of a prompt, absorbed and expanded, at DeepSeek-V2-Lite's sizes.

python benchmarks/latent.py [--number int8]
"""

import argparse
import statistics
import time

import torch

from treadle_engine.backends.base import Batch, Latent, Matrix, UpProjections
from treadle_engine.backends.native import NativeBackend
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.selfcheck.weights import random_weight

LATENT, NOPE_DIM, VALUE_SIZE = Latent(16, 512, 64), 128, 128
CHUNKS = ((0, 512), (1536, 512), (1877, 171))  # the tokens before each, and its rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--number", default="int8", choices=["int8", "bfloat16", "float32"])
    number, ops, (heads, rank, rope_dim) = parser.parse_args().number, NativeBackend(), LATENT

    def matrix(outputs: int, inputs: int, experts: int = 1) -> Matrix:
        form = MatrixFormat(number, outputs, inputs, experts=experts)
        return ops.matrix(form, lambda: random_weight(form, ops.device))

    expand = matrix(heads * (NOPE_DIM + VALUE_SIZE), rank)
    forms = [UpProjections(expand, matrix(rank, NOPE_DIM, heads), matrix(VALUE_SIZE, rank, heads), at) for at in (0, 1)]
    print("before  rows  absorbed ms  expanded ms")
    for start, rows in CHUNKS:
        pages = torch.arange(pages_for(start + rows), dtype=torch.int32)
        batch = Batch(torch.arange(start, start + rows, dtype=torch.int32), torch.zeros(rows, dtype=torch.int32), pages)
        cache, out = ops.latent_cache(len(pages), LATENT, "float16").normal_(), ops.buffer(rows, heads * VALUE_SIZE)
        queries, seconds = ops.buffer(rows, heads * (NOPE_DIM + rope_dim)).normal_(), []
        for up in forms * 7:
            began = time.perf_counter()
            ops.latent_attention(out, queries, LATENT, up, cache, batch, 0.05)
            seconds.append(time.perf_counter() - began)
        print(f"{start:6}{rows:6}", *(f"{1000 * statistics.median(seconds[form::2]):12.0f}" for form in (0, 1)))


if __name__ == "__main__":
    main()
