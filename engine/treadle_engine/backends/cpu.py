"""Chooses the instruction set and the thread count of the native kernels. Imports no torch."""

import contextlib
import math
import os
from pathlib import Path

from treadle_types.errors import ModelError

try:
    from treadle_engine import _native as native
except ImportError as error:
    raise ModelError(f"the native CPU kernels are missing ({error}); reinstall Treadle with a C++ compiler") from error

__all__ = ["choose_isa", "native", "runnable_isas", "thread_count"]


def runnable_isas() -> list[str]:
    """The instruction sets that this CPU runs, slowest first."""
    return [name for name, runs in native.instruction_sets() if runs]


def choose_isa() -> str:
    """The best instruction set that this CPU runs, up to the one that TREADLE_ISA names."""
    known = [name for name, _ in native.instruction_sets()]
    cap = os.environ.get("TREADLE_ISA") or known[-1]
    if cap not in known:
        raise ModelError(f"TREADLE_ISA must be one of {', '.join(known)} on this machine, not {cap!r}")
    return [name for name in runnable_isas() if known.index(name) <= known.index(cap)][-1]


def thread_count() -> int:
    """TREADLE_THREADS, or one for each physical core that this process may use."""
    if chosen := os.environ.get("TREADLE_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ModelError(f"TREADLE_THREADS must be a number from 1 to 1024, not {chosen!r}")
        return int(chosen)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    count = len(allowed)
    with contextlib.suppress(OSError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(topology.format(cpu)).read_text() for cpu in allowed})
    with contextlib.suppress(OSError, ValueError):  # the quota is "max" when there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count
