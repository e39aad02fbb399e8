"""Limits the threads of torch's operations on a CPU.

They divide each operation equally and spin at its end, so one that must share its core holds up all the others.
"""

import ctypes
import os
from collections.abc import Callable

import torch

_library = ctypes.PyDLL(torch._C.__file__)
_SETTERS = [
    getattr(_library, name) for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local") if hasattr(_library, name)
]


def limit_threads(count: int) -> None:
    """Applies to the calling thread's operations alone. `torch.set_num_threads` would affect later threads too."""
    torch.get_num_threads()  # torch sets up a thread when it is first asked, which would undo what follows
    for setter in _SETTERS:
        setter(count)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_cpus(module: torch.nn.Module, busy_threads: Callable[[], int]) -> None:
    """Makes each of a module's layers leave a CPU to each other thread that is busy when the layer starts."""
    default_threads, cpus = torch.get_num_threads(), usable_cpus()

    def adjust(*_: object) -> None:
        limit_threads(max(1, min(default_threads, cpus - busy_threads())))

    module.register_forward_hook(lambda *_: limit_threads(default_threads), always_call=True)
    for layers in module.modules():
        if isinstance(layers, torch.nn.ModuleList):
            for layer in layers.children():
                layer.register_forward_pre_hook(adjust)
