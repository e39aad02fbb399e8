"""Reads weights into the process's own memory. A mapped checkpoint would change, or fault, when it is overwritten."""

import os
import sys
import weakref
from pathlib import Path

import torch
from torch import Tensor

from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.weights.fingerprints import FileStamp
from treadle_types.errors import ModelError

HUGE_PAGE_BYTES = 2 << 20


class WeightFile:
    """One version of a file. Reading after it has changed is a `ModelError`."""

    def __init__(self, path: Path, owner: str) -> None:
        if sys.byteorder == "big":
            raise ModelError(f"{path.name} of {owner} is little-endian, and big-endian machines are not supported")
        self._path, self._owner = path, owner
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = FileStamp.of(os.fstat(self._descriptor))

    def read(self, offset: int, size: int) -> Tensor:
        if size >= HUGE_PAGE_BYTES // 2:  # whole huge pages fill about three times as fast as what malloc gives
            data = allocate_zeroed(size + -size % HUGE_PAGE_BYTES)[:size]
        else:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
        rest = data.numpy().data
        while rest and (count := os.preadv(self._descriptor, [rest[: 1 << 30]], offset + size - len(rest))):
            rest = rest[count:]
        if rest or FileStamp.of(os.fstat(self._descriptor)) != self._stamp:
            raise ModelError(f"{self._path.name} of {self._owner} changed while it was being read; load it again")
        return data
