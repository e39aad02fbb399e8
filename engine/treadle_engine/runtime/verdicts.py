"""What a device's self-check found, and the cache that saves running it at every start."""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from treadle_engine.options import EngineOptions
from treadle_engine.platforms import Platform
from treadle_engine.platforms.diagnosis import driver_version
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.system.atomic import atomic_write
from treadle_types.system.paths import cache_folder

VERSION = 1  # of the files
Outcome = Literal["passed", "wrong", "crashed", "timed out", "out of memory", "no compiler"]
# A crash or a timeout may come from a busy card or a full disk. What is not listed is quick to find again.
KEPT_SECONDS: dict[str, float] = {"passed": float("inf"), "wrong": float("inf"), "crashed": 3600, "timed out": 3600}
SOURCES = ("backends", "models", "quantization", "selfcheck")  # the kernels, and the code that chooses the cases
VARIABLES = ("TRITON_", "TREADLE_ISA", "TREADLE_SELF_CHECK_SECONDS")  # prefixes of those that can change a verdict
CASE_OPTIONS = (
    "quantization",
    "dtype",
    "kv_dtype",
    "step_tokens",
    "max_sequences",
    "tensor_parallel",
    "expert_parallel",
)


class CheckJob(NamedTuple):
    """What to check."""

    options: EngineOptions
    checkpoint: Checkpoint | None = None  # None for a standard set of cases
    kernels: bool = True  # False if the device will only run torch's own ops


@dataclass(slots=True)
class SelfCheckResult:
    """The result of one self-check."""

    outcome: Outcome = "passed"
    reason: str = ""  # of the first failure
    torch_works: bool = False  # so the reference backend can use the device
    errors: dict[str, float] = field(default_factory=dict)  # each case's largest, as a share of its tolerance

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    def fail(self, outcome: Outcome, reason: str) -> None:
        if self.passed:
            self.outcome, self.reason = outcome, reason


def verdict_file(platform: Platform, job: CheckJob) -> Path:
    """Where the verdict is kept. Another card, driver, torch, Triton, kernel or set of cases gives another file."""
    import torch

    package, triton = Path(__file__).parents[1], find_spec("triton")
    sources = sorted(file for folder in SOURCES for file in (package / folder).rglob("*.py"))
    if triton and triton.origin:  # it holds the version, whatever a port calls its distribution
        sources.append(Path(triton.origin))
    key: list[object] = [
        [platform.name, platform.card, platform.architecture, platform.backend, platform.interpreted],
        [driver_version(platform), str(torch.__version__)],
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in sources],
        sorted(item for item in os.environ.items() if item[0].startswith(VARIABLES)),
        job.kernels,
    ]
    if job.kernels:
        key.append([job.options.speculation == "head", *(getattr(job.options, name) for name in CASE_OPTIONS)])
    if job.kernels and (checkpoint := job.checkpoint):  # the sizes stand for the weights' formats
        files = [*checkpoint.weight_files(), *sorted(checkpoint.folder.glob("[0-9]_*/config.json"))]
        key += [checkpoint.config, [file.stat().st_size for file in files]]
    return cache_folder() / "self-check" / f"v{VERSION}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"


def read_verdict(file: Path) -> SelfCheckResult | None:
    """The stored verdict, unless it is absent, damaged or too old."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(file.read_bytes())
        if abs(time.time() - file.stat().st_mtime) < KEPT_SECONDS[stored["outcome"]]:
            return SelfCheckResult(**stored)
    return None


def write_verdict(file: Path, verdict: SelfCheckResult) -> None:
    """Stores a verdict. If the cache cannot be written, the next start checks again."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, is_cache=True) as out:
            out.write(json.dumps(asdict(verdict)).encode())
