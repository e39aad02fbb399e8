"""An encoder or a decoder: its embeddings, layers and final norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle_engine.backends.base import Batch, Norm
from treadle_engine.models.encoder_decoder.families import EncoderDecoderSpec, StackSpec
from treadle_engine.models.encoder_decoder.layers import CacheView, StackLayer
from treadle_engine.models.layers.base import Workspace
from treadle_engine.weights.loader import WeightLoader


class Stack:
    def __init__(
        self, loader: WeightLoader, name: str, model: EncoderDecoderSpec, spec: StackSpec, embeddings: Tensor
    ) -> None:
        def norm(part: str) -> Norm | None:
            return loader.norm(f"{name}.{part}", layer.width, layer.eps, layer.centred) if part else None

        layer, device, offset = spec.layer, loader.backend.device, model.position_offset
        self.heads, self._embeddings, self._scale = layer.heads, embeddings, model.embedding_scale
        self._positions: Tensor | None = None
        self._bias: Tensor | None = None
        if spec.position_table:
            table = loader.table(f"{name}.{spec.position_table}.weight", offset + model.max_context, layer.width)
            self._positions = table[offset:].to(device)
        if spec.bias_table:
            table = loader.vector(f"{name}.{spec.bias_table}.weight", model.buckets, layer.heads.queries)
            buckets = distance_buckets(model.buckets, model.max_distance, causal=layer.cross_attention is not None)
            self._bias = table[buckets.to(device)].T.contiguous()
        self._embedding_norm, self._final_norm = norm(spec.embedding_norm), norm(spec.final_norm)
        self.layers = [StackLayer(loader, f"{name}.{spec.layer_name}.{index}", layer) for index in range(spec.layers)]

    def __call__(
        self,
        space: Workspace,
        stream: Tensor,
        tokens: Tensor,
        caches: Sequence[Tensor],
        batch: Batch,
        cross_batch: Batch | None = None,
    ) -> None:
        """Writes the final states of [rows] `tokens` to `stream`. A layer's two attentions share one of `caches`."""
        ops = space.backend
        ops.embed(stream, self._embeddings, tokens, self._scale)
        if self._positions is not None:
            ops.embed(stream, self._positions, batch.positions, accumulate=True)
        if self._embedding_norm:
            ops.norm(stream, stream, self._embedding_norm)
        for layer, cache in zip(self.layers, caches, strict=True):
            cross = CacheView(cache, cross_batch) if cross_batch else None
            layer(space, stream, CacheView(cache, batch), cross, distance_bias=self._bias)
        if self._final_norm:
            ops.norm(stream, stream, self._final_norm)


def distance_buckets(count: int, max_distance: int, causal: bool) -> Tensor:
    """T5's bucket for each offset of a key from its query, from -max_distance to max_distance.

    Half of a direction's buckets hold one distance each, and the others grow logarithmically.
    """
    offsets = torch.arange(-max_distance, max_distance + 1)
    distances, count = ((-offsets).clamp(min=0), count) if causal else (offsets.abs(), count // 2)
    exact = count // 2
    growth = torch.log(distances.clamp(min=exact) / exact) / math.log(max_distance / exact) * (count - exact)
    buckets = torch.where(distances < exact, distances, (exact + growth.long()).clamp(max=count - 1))
    return buckets if causal else buckets + count * (offsets > 0)
