"""Each kernel beside torch's best and the card's limit, then the engine beside transformers, on random weights.

python benchmarks/gpu              # from a checkout; needs only torch, triton and transformers
python benchmarks/gpu --tests      # the GPU tests first, which also need pytest, pytest-xdist and hypothesis
"""

import argparse
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / folder) for folder in ("engine", "sdk", "multimodal", "parsers")]
sys.path += SOURCES
TESTS = (
    "tests/engine/backends/triton/test_gpu.py",
    "tests/engine/backends/triton/test_models.py",
    "tests/engine/backends/triton/test_variants.py",
    "tests/engine/backends/test_ops.py",
    "tests/engine/backends/test_block_sparse.py",
)


def run_tests() -> bool:
    """In several processes, because nearly all of their time goes to compiling kernels."""
    workers = str(min(16, len(os.sched_getaffinity(0))))
    chosen = ["-m", "", "-k", "triton or not test_ops", *TESTS]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", workers, *chosen]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *SOURCES]))
    return subprocess.call(pytest, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}) == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tests", action="store_true", help="run the GPU tests first")
    parser.add_argument("--only", choices=("kernels", "models"))
    parser.add_argument("--bandwidth", type=float, help="the card's limit in TB/s; measured if not given")
    parser.add_argument("--tflops", type=float, help="its limit in 16-bit TFLOP/s; measured if not given")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, to try this script under TRITON_INTERPRET=1")
    args = parser.parse_args()

    start = time.perf_counter()
    import models
    import operations
    from rig import Rig

    from treadle_types.errors import ModelError

    try:
        rig = Rig(args.toy, args.bandwidth, args.tflops)
    except ModelError as error:
        parser.error(str(error))
    passed = run_tests() if args.tests else True
    print(rig, flush=True)
    for name, part in (("kernels", operations), ("models", models)):
        if args.only in (None, name):
            try:
                part.run(rig)
            except Exception:  # time on a card is dear, so the other part still runs
                traceback.print_exc()
                passed = False
            print(f"\n{time.perf_counter() - start:.0f} s since the start", flush=True)
    if not passed:
        print("something above FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
