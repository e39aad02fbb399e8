"""Allocates large blocks of CPU memory straight from the system, in huge pages where it has them."""

import contextlib
import mmap

import torch
from torch import Tensor


def use_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """Asks for huge pages behind a mapping, and returns it."""
    with contextlib.suppress(AttributeError, OSError):  # only advice, and only some systems take it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def allocate_zeroed(size: int) -> Tensor:
    """Allocates `size` zeroed bytes, which take memory only once written and are unmapped when dropped."""
    return torch.frombuffer(use_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)), dtype=torch.uint8)
