"""The weights of a GGUF model and of its mmproj file, as one checkpoint's."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from treadle_engine.weights.gguf.mmproj.header import Projector
from treadle_engine.weights.gguf.source import GgufSource
from treadle_engine.weights.rows import join
from treadle_engine.weights.source import Shape, StoredMatrix, WeightSource
from treadle_types.errors import ModelError

# By the name of a converter's change: from the stored parts to transformers' tensor.
UNDO: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "": torch.cat,
    "plus one": lambda parts: parts[0].float() - 1,
    "a kernel for each frame": lambda parts: torch.stack(parts, 2),
    "channels first": lambda parts: parts[0].permute(0, 2, 3, 1).flatten(1),
    "a scalar as a vector": lambda parts: parts[0].reshape(()),
    "flat, channels first": lambda parts: parts[0].unflatten(-1, (3, -1)).mT.flatten(-2),
    "axes first": lambda parts: parts[0].transpose(0, 1),
    "a vector as a column": lambda parts: parts[0].flatten(),
    "squeezed": lambda parts: parts[0][:, None],
    "softplus": lambda parts: parts[0].float().expm1().log(),
}


class SourceWithProjector:
    """A `WeightSource`. Its float type and its method of quantization are the decoder's."""

    def __init__(self, decoder: WeightSource, projector: Projector) -> None:
        self._file, self._origins = projector.file.name, projector.origins
        self._decoder, self._tower = decoder, GgufSource(self._file, projector.file, projector.stored)
        self._unread = set(self._origins)
        self.files, self.count = [*decoder.files, projector.file], decoder.count + self._tower.count
        self.dtype, self.settings, self.method = decoder.dtype, decoder.settings, decoder.method

    def __contains__(self, name: str) -> bool:
        return name in self._origins or name in self._decoder

    def shape(self, name: str) -> Shape:
        """Towers take their sizes from the config, so this is asked only of the decoder."""
        return self._decoder.shape(name)

    def finish(self) -> Iterable[str]:
        self._tower.finish()
        return [*self._decoder.finish(), *sorted(self._unread)]

    def floats(self, name: str, shape: Shape) -> Tensor:
        if name not in self._origins:
            return self._decoder.floats(name, shape)
        self._unread.discard(name)
        parts, change = self._origins[name]
        try:
            values = UNDO[change]([self._tower.floats(part, self._tower.shape(part)) for part in parts])
        except (RuntimeError, IndexError) as error:
            raise ModelError(f"{parts[0]} of {self._file} has an unexpected shape") from error
        if values.shape != shape:
            raise ModelError(f"{parts[0]} of {self._file} has shape {list(values.shape)}, and not {list(shape)}")
        return values

    def matrix(self, name: str, shape: Shape, inputs: int) -> StoredMatrix:
        if name not in self._origins:
            return self._decoder.matrix(name, shape, inputs)
        self._unread.discard(name)
        parts, change = self._origins[name]
        if not change and len(shape) == 2:
            stored = [self._tower.matrix(part, (shape[0] // len(parts), inputs), inputs) for part in parts]
            if len({matrix.coding for matrix in stored}) == 1:
                return StoredMatrix(lambda: join([matrix.read() for matrix in stored], 1), stored[0].coding)
        return StoredMatrix(lambda: self.floats(name, shape).reshape(-1, inputs))

    def transposed_matrix(self, name: str, shape: Shape) -> StoredMatrix:
        return self._decoder.transposed_matrix(name, shape)
