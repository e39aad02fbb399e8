"""Spreads the quantizing of a matrix over threads that sleep while they wait.

torch's own threads spin at the end of every operation. Quantizing is thousands of small operations, so when another
process holds a core, nearly all the time would go on spinning.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from treadle_types.system.threads import ThreadPool

Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_THREADS = 4  # more would wait for the GIL between operations


def _use_one_torch_thread() -> None:
    """Limits torch to one thread for the caller alone. `torch.set_num_threads` would affect later threads too."""
    torch.get_num_threads()  # torch sets up a thread when it is first asked, which would undo what follows
    library = ctypes.CDLL(torch._C.__file__)
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if setter := getattr(library, name, None):
            setter(1)


_pool = ThreadPool(min(torch.get_num_threads(), MAX_THREADS), "treadle-quantize", _use_one_torch_thread)


def map_pieces(work: Callable[[Piece], Result], pieces: Iterable[Piece], device: torch.device) -> list[Result]:
    """Applies `work` to each piece: on the thread pool for the CPU, and in turn for an accelerator."""
    return list(_pool.map(work, pieces) if device.type == "cpu" else map(work, pieces))
