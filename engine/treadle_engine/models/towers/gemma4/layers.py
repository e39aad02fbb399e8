"""The layers that Gemma 4's towers share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle_engine.backends.base import Norm
from treadle_engine.models.layers.base import Workspace
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows


class ClippedLinear:
    """A linear layer whose inputs and outputs may be clamped to stored bounds, and so cannot be fused with another."""

    def __init__(
        self,
        loader: WeightLoader,
        name: str,
        outputs: int,
        inputs: int,
        clipped: bool,
        order: Sequence[int] | None = None,
        keep_floats: bool = False,
    ) -> None:
        """`order` rearranges the outputs. With `keep_floats`, the weights are not quantized as they load."""
        form = MatrixFormat(loader.dtype if keep_floats else loader.number, outputs, inputs)
        self.matrix = loader.matrix([WeightRows.of(f"{name}.linear", outputs, inputs, order)], form)
        names = ("input_min", "input_max", "output_min", "output_max") if clipped else ()
        self.bounds = [float(loader.vector(f"{name}.{bound}")) for bound in names]

    def __call__(self, workspace: Workspace, out: Tensor, x: Tensor) -> Tensor:
        """Returns `out`, which may be a range of a buffer's columns."""
        if self.bounds:
            x = workspace.get("clamped", *x.shape).copy_(x).clamp_(self.bounds[0], self.bounds[1])
        workspace.backend.linear(out, x, self.matrix)
        return out.clamp_(self.bounds[2], self.bounds[3]) if self.bounds else out


class Embedder:
    """Projects a tower's rows to the decoder's width, after a norm that has no weight."""

    def __init__(self, loader: WeightLoader, name: str, width: int, text_width: int, eps: float) -> None:
        self.ops, self.text_width = loader.backend, text_width
        self.norm = Norm(torch.ones(width, device=self.ops.device), eps)
        self.projection = loader.linear({f"{name}.embedding_projection": text_width}, width)

    def __call__(self, rows: Tensor) -> Tensor:
        normalized, out = self.ops.buffer(*rows.shape), self.ops.buffer(len(rows), self.text_width)
        self.ops.norm(normalized, rows, self.norm)
        self.ops.linear(out, normalized, self.projection)
        return out
