"""What a cached self-check verdict adds to a start. The aim is under 50 ms.

    python benchmarks/self_check.py [MODEL]

Without a card, set TRITON_INTERPRET=1. A passing verdict is put in a temporary cache, so no kernel runs.
"""

import argparse
import os
import statistics
import tempfile
import time
from unittest.mock import patch

from treadle_engine.backends.select import choose_platform
from treadle_engine.options import EngineOptions
from treadle_engine.runtime.device_check import checked_options
from treadle_engine.runtime.verdicts import CheckJob, SelfCheckResult, verdict_file, write_verdict
from treadle_engine.weights.checkpoint import Checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    checkpoint, options = Checkpoint.open(parser.parse_args().model), EngineOptions(backend="triton")
    platform, seconds = choose_platform(options.backend, options.device), []
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TREADLE_CACHE=folder, TREADLE_SELF_CHECK="1"):
        write_verdict(verdict_file(platform, CheckJob(options, checkpoint)), SelfCheckResult())
        for _ in range(21):
            start = time.perf_counter()
            checked_options(checkpoint, options)
            seconds.append(time.perf_counter() - start)
    print(f"median {1000 * statistics.median(seconds):.1f} ms, slowest {1000 * max(seconds):.1f} ms")


if __name__ == "__main__":
    main()
