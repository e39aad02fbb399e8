"""Times the host's own work in a decoding step on an accelerator, with no accelerator.

python benchmarks/host_step.py --streams 256 --context 128 1024 4096

The engine and the Triton backend run as they do on a card, on a device whose kernels and graphs do nothing. So a step
is scheduling, filling the buffers and work lists, preparing the draws, detokenizing and delivering. The driver's own
time for a few launches and copies is left out. Times are the compute thread's processor time.
"""

import argparse
import atexit
import gc
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import Device
from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.platforms import builtin
from treadle_engine.request import EngineOutput, EngineRequest, SamplingParams

AIM_SECONDS = 0.003
STEPS = 96  # that are timed, once every stream is decoding
WORDS = range(1000, 5000)  # ids of ordinary tokens
CASES = {
    "greedy": SamplingParams(temperature=0),
    "top-p": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
    "top-p, stop": SamplingParams(temperature=0.7, top_p=0.8, stop=["\n\nUser:"]),
    "penalties": SamplingParams(temperature=0.7, repetition_penalty=1.1, presence_penalty=0.5),
}


class IdleDevice(Device):
    """Launches nothing, and answers each draw with random tokens."""

    def __init__(self) -> None:
        super().__init__(replace(builtin.nvidia(80), device="meta"))
        self.draws: list[tuple[int, float]] = []  # the rows of each, and when it was queued
        self._random = np.random.default_rng(0)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Any:
        return Mock(replay=lambda: None)

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        pinned = torch.from_numpy(array.copy())  # on this thread alone, so that its time counts all of the copy
        return pinned if into is None else into

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        self.draws.append((len(tensor), time.thread_time()))
        return self._random.integers(WORDS.start, WORDS.stop, tensor.shape, np.int32).copy


def step_seconds(
    engine: Engine, device: IdleDevice, sampling: SamplingParams, streams: int, context: int
) -> list[float]:
    """The time from each draw to the next, in steps where every stream decodes."""
    device.draws.clear()
    done, random = threading.Event(), np.random.default_rng()

    def on_output(output: EngineOutput) -> None:
        if output.finish_reason or output.error:
            done.set()

    sampling = replace(sampling, max_tokens=STEPS + streams * context // engine.options.step_tokens * 2 + streams // 8)
    prompts = random.integers(WORDS.start, WORDS.stop, (streams, context)).tolist()
    handles = [engine.submit(EngineRequest(prompt, sampling), on_output) for prompt in prompts]
    done.wait()
    for handle in handles:
        handle.cancel()
    return [end - start for (rows, start), (_, end) in pairwise(device.draws) if rows == streams][:STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--context", type=int, nargs="+", default=[128, 1024], help="tokens in each prompt")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    device = IdleDevice()
    options = EngineOptions(device="cpu", kv_cache_size="256GiB", step_tokens=8192, max_sequences=args.streams)
    with patch("treadle_engine.models.model.open_backend", lambda _: TritonBackend(device.platform, device)):
        engine = Engine(args.model, options)
    gc.freeze()  # as the server does
    atexit.register(gc.unfreeze)
    print(f"{'':12}{'prompt':>8}{'median ms':>11}{'mean ms':>9}")
    with closing(engine):
        for context in args.context:
            for name in args.cases:
                times = step_seconds(engine, device, CASES[name], args.streams, context)
                median, mean = statistics.median(times), statistics.mean(times)
                verdict = "" if mean < AIM_SECONDS else "  over the aim"
                print(f"{name:12}{context:8}{1000 * median:11.2f}{1000 * mean:9.2f}{verdict}", flush=True)


if __name__ == "__main__":
    main()
