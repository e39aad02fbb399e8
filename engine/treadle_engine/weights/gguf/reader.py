"""Reads a GGUF file's fields and its list of tensors, from the whole file or from its start."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from treadle_engine.weights.gguf.transforms import TensorMapping

UNREADABLE = (ValueError, TypeError, LookupError, ArithmeticError, OSError, MemoryError)  # what a bad header raises


class GgufContents(NamedTuple):
    """What a GGUF file's header holds."""

    fields: dict[str, Any]
    tensors: dict[str, TensorMapping]
    factors: dict[str, list[float]]  # the values of the tensors that scale rope
    header_bytes: int
    is_big_endian: bool


def read_gguf(file: Path, max_list: float = math.inf) -> GgufContents:
    """Raises one of `UNREADABLE` for a damaged file. A list longer than `max_list` is given as empty."""
    import gguf

    reader = gguf.GGUFReader(file)
    fields: dict[str, Any] = {
        name: [] if len(field.data) > max_list else field.contents() for name, field in reader.fields.items()
    }
    tensors = {
        tensor.name: TensorMapping(tensor.tensor_type.name, tensor.shape[::-1].tolist(), int(tensor.data_offset))
        for tensor in reader.tensors
    }
    factors = {tensor.name: tensor.data.tolist() for tensor in reader.tensors if tensor.name.startswith("rope_")}
    return GgufContents(fields, tensors, factors, reader.data_offset, reader.byte_order != "I")


@contextmanager
def padded_file(start: bytes, size: int) -> Iterator[Path]:
    """A temporary file that begins with `start`. The reader wants the whole `size`, and the rest takes no disk."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(start)
        file.truncate(size)
        yield Path(file.name)
