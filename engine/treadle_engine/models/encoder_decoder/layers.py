"""The layer of T5, BART and Whisper's decoder. It calls only backend ops, so its passes can be recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from treadle_engine.backends.base import Activation, Batch, Heads, Matrix, Norm
from treadle_engine.models.layers.base import Mlp, Workspace
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows


class BlockNames(NamedTuple):
    """The weights' names, within a layer, of an attention or an MLP."""

    norm: str
    inputs: tuple[str, ...]  # the query, key and value; or the MLP's up, or its gate and up
    out: str


@dataclass(frozen=True)
class StackLayerSpec:
    """One layer's sizes and arrangement, and the names of its weights."""

    attention: BlockNames
    cross_attention: BlockNames | None  # None in an encoder
    mlp: BlockNames
    width: int
    heads: Heads
    hidden: int
    activation: Activation
    eps: float
    scale: float  # of attention's scores
    biased: tuple[str, ...] = ()  # how the names end of the linear layers that have a bias
    centred: bool = True  # LayerNorm, not RMSNorm
    post_norm: bool = False  # each norm follows its residual sum


class CacheView(NamedTuple):
    """One layer's paged keys and values, and where a pass's rows lie in them."""

    cache: Tensor
    batch: Batch


class StackLayer:
    """Self-attention, cross-attention if it is a decoder's, and an MLP."""

    def __init__(self, loader: WeightLoader, name: str, spec: StackLayerSpec) -> None:
        def linear(parts: Sequence[str], outputs: int, inputs: int, gated: bool = False) -> Matrix:
            biased = [f"{name}.{part}" for part in parts if part.endswith(spec.biased)]
            return loader.linear({f"{name}.{part}": outputs for part in parts}, inputs, gated=gated, bias=biased)

        def projections(parts: Sequence[str]) -> list[Matrix]:
            """One matrix, unless the parts are quantized differently, as values are in GGUF's mixes."""
            is_fused = loader.can_fuse([WeightRows.of(f"{name}.{part}", inner, width) for part in parts])
            return [linear(group, inner, width) for group in ([parts] if is_fused else zip(parts))]

        def norm(block: BlockNames) -> Norm:
            return loader.norm(f"{name}.{block.norm}", spec.width, spec.eps, centred=spec.centred)

        self._spec, width = spec, spec.width
        self._inner = inner = spec.heads.queries * spec.heads.size
        self._self_norm, self._mlp_norm = norm(spec.attention), norm(spec.mlp)
        self._qkv = projections(spec.attention.inputs)
        self._self_out = linear([spec.attention.out], width, inner)
        if cross := spec.cross_attention:
            self._cross_norm, self._cross_out = norm(cross), linear([cross.out], width, inner)
            self._cross_query = linear(cross.inputs[:1], inner, width)
            self._cross_kv = projections(cross.inputs[1:])
        up = linear(spec.mlp.inputs, spec.hidden, width, gated=len(spec.mlp.inputs) == 2)
        self._mlp = Mlp(up, linear([spec.mlp.out], width, spec.hidden), spec.hidden, spec.activation)

    def fill_cross_cache(self, space: Workspace, encoded: Tensor, cross: CacheView) -> Tensor:
        """Caches the keys and values of an encoder's [rows, width] output, and returns them in [rows, qkv width]."""
        qkv = space.get("qkv", len(encoded), self._spec.heads.qkv_width)
        _project(space, qkv[:, self._inner :], encoded, self._cross_kv)
        space.backend.rope(qkv, self._spec.heads, *cross, None)
        return qkv

    def __call__(
        self,
        space: Workspace,
        stream: Tensor,
        self_cache: CacheView,
        cross: CacheView | None = None,
        *,
        distance_bias: Tensor | None = None,
        queries: Tensor | None = None,
    ) -> None:
        """Updates `stream` [rows, width]. `queries` [rows, qkv width], if given, keeps the cross-attention queries."""
        ops, spec, rows = space.backend, self._spec, len(stream)
        qkv, mixed = space.get("qkv", rows, spec.heads.qkv_width), space.get("mixed", rows, self._inner)
        with self._block(space, stream, self._self_norm) as x:
            _project(space, qkv, x, self._qkv)
            ops.rope(qkv, spec.heads, *self_cache, None)
            attend = ops.attention if distance_bias is None else partial(ops.attention, distance_bias=distance_bias)
            attend(mixed, qkv, spec.heads, *self_cache, spec.scale)
            ops.linear(stream, mixed, self._self_out, accumulate=True)
        if cross:
            queries = qkv if queries is None else queries
            with self._block(space, stream, self._cross_norm) as x:
                ops.linear(queries[:, : self._inner], x, self._cross_query)
                ops.attention(mixed, queries, spec.heads, *cross, spec.scale)
                ops.linear(stream, mixed, self._cross_out, accumulate=True)
        with self._block(space, stream, self._mlp_norm) as x:
            self._mlp(space, stream, x)

    @contextmanager
    def _block(self, space: Workspace, stream: Tensor, norm: Norm) -> Iterator[Tensor]:
        """Gives the input of a block that adds to `stream`, and applies its norm before or after it."""
        if self._spec.post_norm:
            yield stream
            space.backend.norm(stream, stream, norm)
        else:
            space.backend.norm(x := space.get("normalized", *stream.shape), stream, norm)
            yield x


def _project(space: Workspace, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
    for matrix, columns in zip(matrices, out.chunk(len(matrices), 1), strict=True):
        space.backend.linear(columns, x, matrix)
