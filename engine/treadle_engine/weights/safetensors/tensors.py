"""A checkpoint's safetensors files, with each tensor's type and shape checked before it is read."""

import json
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle_engine.weights.hub import PICKLED_WEIGHTS
from treadle_engine.weights.reading import WeightFile
from treadle_engine.weights.source import FLOATS, Shape
from treadle_types.errors import ModelError

_INTEGERS = {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
_TORCH_NAMES = FLOATS | _INTEGERS | {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_LENGTH_BYTES = 8  # a file begins with the length of its header


class SafetensorsReader:
    """Reads tensors from safetensors files by name, and tracks which have been used."""

    def __init__(self, owner: str, files: Iterable[Path]) -> None:
        self.owner = owner
        self.stored: dict[str, tuple[str, Shape]] = {}  # dtype and shape, by name
        self.claimed: set[str] = set()
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            try:
                if file.name == PICKLED_WEIGHTS:
                    self._add_pickled(file)
                else:
                    self._add(file)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{file.name} of {owner} is damaged or cut short: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def describe(self, name: str) -> tuple[str, Shape]:
        if name not in self:
            raise ModelError(f"{self.owner} lacks the weight {name}")
        return self.stored[name]

    def claim(self, name: str, shape: Shape | None, dtypes: Collection[str] = FLOATS) -> Callable[[], Tensor]:
        """Checks a tensor's dtype and shape, marks it as used, and returns a function that reads it."""
        dtype, stored = self.describe(name)
        self.claimed.add(name)
        if dtype not in dtypes:
            raise ModelError(f"{name} of {self.owner} is {dtype}, where {' or '.join(dtypes)} was expected")
        if shape is not None and stored != shape:
            raise ModelError(f"{name} of {self.owner} has shape {list(stored)}, but its config says {list(shape)}")
        return partial(self.read, name)

    def read(self, name: str) -> Tensor:
        dtype, shape = self.stored[name]
        return self._readers[name]().view(getattr(torch, _TORCH_NAMES[dtype])).view(shape)

    def close(self) -> None:
        self._readers.clear()

    def _add(self, path: Path) -> None:
        """Indexes a file. safetensors only validates the header: it gives no offsets, and reads three times slower."""
        file = WeightFile(path, self.owner)
        with safe_open(path, "numpy") as checked:
            names = checked.keys()
        length = int.from_bytes(file.read(0, _LENGTH_BYTES).numpy().tobytes(), "little")
        header = json.loads(file.read(_LENGTH_BYTES, length).numpy().tobytes())
        for name in names:
            start, end = header[name]["data_offsets"]
            self.stored[name] = header[name]["dtype"], tuple(header[name]["shape"])
            self._readers[name] = partial(file.read, _LENGTH_BYTES + length + start, end - start)

    def _add_pickled(self, path: Path) -> None:
        """Reads a file of `torch.save` whole. With `weights_only`, torch refuses one that would run code."""
        type_names = {getattr(torch, name): stored for stored, name in _TORCH_NAMES.items()}
        try:
            for name, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
                self.stored[name] = type_names.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape)
                self._readers[name] = tensor.detach().contiguous().clone
        except Exception as error:  # unpickling can raise anything
            raise ModelError(f"{path.name} of {self.owner} is damaged, or holds more than named tensors") from error
