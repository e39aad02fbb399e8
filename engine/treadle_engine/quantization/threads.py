"""Spreads the quantizing of a matrix over threads that sleep while they wait.

torch's own threads spin at the end of every operation. Quantizing is thousands of small operations, so when another
process holds a core, nearly all the time would go on spinning.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch

from treadle_engine.torch_threads import limit_threads
from treadle_types.system.threads import ThreadPool

Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_THREADS = 4  # more would wait for the GIL between operations


_pool = ThreadPool(min(torch.get_num_threads(), MAX_THREADS), "treadle-quantize", partial(limit_threads, 1))


def map_pieces(work: Callable[[Piece], Result], pieces: Iterable[Piece], device: torch.device) -> list[Result]:
    """Applies `work` to each piece: on the thread pool for the CPU, and in turn for an accelerator."""
    return list(_pool.map(work, pieces) if device.type == "cpu" else map(work, pieces))
