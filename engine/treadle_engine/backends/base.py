"""The `Backend` protocol: the fused ops from which every model is built.

Ops write into buffers that the caller planned, and read lengths and page tables from fixed ones, so that a step can
be recorded once and replayed. Activations are [rows, width]. Index tensors are int32 and live on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from treadle_engine.backends.sampling import Draw, Drawn
from treadle_engine.weights.formats import MatrixFormat, Weight

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]
Matrix = Any  # whatever the backend's own `matrix` returns
Shelf = Callable[[int, Callable[[], Tensor]], Tensor]  # (size, pack) -> those bytes, from disk if they are there
Step = Callable[[int], None]  # computes the first so many rows of its buffers


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centred: bool = False  # LayerNorm, not RMSNorm


class Heads(NamedTuple):
    """A row of `qkv` holds the query heads, the key heads and then the value heads."""

    queries: int
    keys: int
    size: int

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.keys) * self.size


class Batch(NamedTuple):
    """Row r is token `positions[r]` of the sequence whose page table starts at `pages[tables[r]]`."""

    positions: Tensor
    tables: Tensor
    pages: Tensor

    def first(self, rows: int) -> Batch:
        return Batch(self.positions[:rows], self.tables[:rows], self.pages)


class Experts(NamedTuple):
    router: Matrix
    up: Matrix  # gated
    down: Matrix
    top_k: int
    activation: Activation


class Backend(Protocol):
    name: str
    device: torch.device

    def buffer(self, rows: int, width: int) -> Tensor:
        """Room for activations."""

    def matrix(
        self, form: MatrixFormat, load: Callable[[], Weight], bias: Tensor | None = None, shelf: Shelf | None = None
    ) -> Matrix:
        """A weight laid out for `linear` or `moe`. `load` is not called if the shelf has the packed bytes."""

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        """One layer's cache, indexed first by page. `dtype` is the model's; the layout is the backend's own."""

    def record(self, step: Step, most_rows: int) -> Step:
        """A faster equivalent of `step`, which must call nothing but ops, each on the first `rows` rows of buffers."""

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0) -> None:
        """out = scale * table[ids]"""

    def norm(self, out: Tensor, x: Tensor, norm: Norm) -> None: ...

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """out = (or +=) scale * activation(x W' + bias). In a gated matrix, the activated gates multiply the ups.

        `out` may be a range of a buffer's columns.
        """

    def moe(self, out: Tensor, x: Tensor, experts: Experts, scale: float = 1.0) -> None:
        """out += scale * the outputs of each row's top experts, weighted by the softmax of their router logits."""

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        """A row of `out` is scale times the cosines, and then the sines, of position * frequencies."""

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """Normalizes and rotates each query and key head in place, and writes keys and values to the cache."""

    def attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, scale: float, window: int = 0
    ) -> None:
        """Each query attends to its sequence's cached tokens up to its own: the last `window` of them, if not 0."""

    def encoder_attention(self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, length: int) -> None:
        """Every `length` rows are a sequence whose tokens all attend to each other."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
        """A token for each row. It may overwrite the logits, and cannot be recorded."""
