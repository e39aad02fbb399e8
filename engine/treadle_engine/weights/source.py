"""What the loader asks of a checkpoint's weights, whichever kind of file holds them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from treadle_engine.quantization.formats import CodedMatrix, Coding

Shape = tuple[int, ...]
FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # torch's names for the files' types


class RawRows(NamedTuple):
    """A matrix whose file holds each row's bytes together, so that rows can be looked up without the others."""

    read: Callable[[], Tensor]  # [rows, row_bytes] of uint8
    row_bytes: int
    values: Callable[[Tensor], Tensor]  # decodes some of those rows to [rows, inputs]


class StoredMatrix(NamedTuple):
    """A matrix whose shape has been checked, and which is read only if need be."""

    read: Callable[[], Tensor | CodedMatrix]  # [rows, inputs], with all leading axes flattened into rows
    coding: Coding | None = None
    order: bytes = b""  # differs between matrices that order their inputs differently
    raw: RawRows | None = None


class WeightSource(Protocol):
    """A checkpoint's tensors, under transformers' names. A missing tensor or a wrong shape is a `ModelError`."""

    files: list[Path]
    dtype: str  # of most of its floats
    settings: str  # whatever else decides how the files are read; part of the pack cache's key
    method: str | None  # the quantization method, if any
    count: int  # about how many weights it has

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> Shape: ...

    def floats(self, name: str, shape: Shape) -> Tensor: ...

    def matrix(self, name: str, shape: Shape, inputs: int) -> StoredMatrix: ...

    def transposed_matrix(self, name: str, shape: Shape) -> StoredMatrix:
        """A matrix stored as [..., inputs, outputs]. Floats are read as stored, and codes an output to a row."""

    def finish(self) -> Iterable[str]:
        """Closes the files, and returns the names that were never asked for."""
