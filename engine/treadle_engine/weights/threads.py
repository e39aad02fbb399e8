"""Spreads the quantizing of a matrix over threads that sleep while they wait.

torch's own threads spin at the end of every operation. Quantizing is thousands of small operations, so when another
process holds a core, nearly all the time would go on spinning.
"""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from treadle_types.threads import ThreadPool

Piece = TypeVar("Piece")
Result = TypeVar("Result")

MOST_THREADS = 4  # more would wait for the GIL between operations

_setting = threading.Lock()


def _use_one_torch_thread() -> None:
    """torch sets the count for the calling thread and for all later ones, so another thread sets the latter back."""
    with _setting:
        default = torch.get_num_threads()
        torch.set_num_threads(1)
        restorer = threading.Thread(target=torch.set_num_threads, args=[default])
        restorer.start()
        restorer.join()


_pool = ThreadPool(min(torch.get_num_threads(), MOST_THREADS), "treadle-quantize", _use_one_torch_thread)


def map_pieces(work: Callable[[Piece], Result], pieces: Iterable[Piece], device: torch.device) -> list[Result]:
    return list(_pool.map(work, pieces) if device.type == "cpu" else map(work, pieces))
