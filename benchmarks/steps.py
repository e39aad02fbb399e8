"""Times single model steps with no engine or server around them: the tool for tuning kernels.

python benchmarks/steps.py HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint

SHAPES = "1x1@64,16x1@128,8x4@160,1x512@0,1x512@512"


def median_seconds(work: Callable[[], object], budget: float) -> float:
    work()
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_step(model: Model, sequences: int, tokens: int, context: int, budget: float) -> float:
    rng, pages = np.random.default_rng(0), (context + tokens) // PAGE_TOKENS + 1
    model.allocate(sequences * pages + 1)
    model.forward(StepPlan([Chunk(rng.integers(1000, size=PAGE_TOKENS).tolist(), 0, [0])]))
    model.forward(StepPlan([], [(0, page + 1) for page in range(sequences * pages)]))
    tables = [list(range(1 + s * pages, 1 + (s + 1) * pages)) for s in range(sequences)]
    plans = [
        StepPlan([Chunk(rng.integers(model.vocab_size, size=tokens).tolist(), context, table) for table in tables])
        for _ in range(16)  # other tokens choose other experts
    ]

    def step() -> None:
        plans.append(plans.pop(0))
        model.forward(plans[0])
        model.head(range(tokens - 1, sequences * tokens, tokens))

    return median_seconds(step, budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--shapes", default=SHAPES, help="SEQUENCESxTOKENS@CONTEXT, or `tile` for a picture's tile")
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each shape")
    args = parser.parse_args()
    model = Model(Checkpoint.open(args.model), EngineOptions(quantization=args.quantization))
    for shape in args.shapes.split(","):
        if shape == "tile":
            tile = {"pixels": np.random.default_rng(0).standard_normal((1, 3, 512, 512), np.float32)}
            print(f"{shape:>12} {1000 * median_seconds(lambda tile=tile: [*model.encode(tile)], args.seconds):9.2f} ms")
            continue
        sequences, tokens, context = map(int, shape.replace("@", "x").split("x"))
        seconds = time_step(model, sequences, tokens, context, args.seconds)
        print(f"{shape:>12} {1000 * seconds:9.2f} ms {sequences * tokens / seconds:9.1f} tokens/s")


if __name__ == "__main__":
    main()
