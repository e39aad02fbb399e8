"""MPNet's layer: BERT's, with a learned bias on each attention score by how far apart the two tokens are."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle_engine.models.encoder_decoder.stack import distance_buckets
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec
from treadle_engine.weights.loader import WeightLoader

BUCKETS, MAX_DISTANCE = 32, 128


def distance_bias(table: Tensor, length: int) -> Tensor:
    """From a row for each of T5's buckets to [heads, 2 * length - 1], by a key's position less its query's."""
    offsets = torch.arange(1 - length, length).clamp(-MAX_DISTANCE, MAX_DISTANCE)
    return table[distance_buckets(BUCKETS, MAX_DISTANCE, causal=False)[offsets + MAX_DISTANCE]].T.contiguous()


class BiasedLayer(EncoderLayer):
    """`encoder_attention` takes no bias, so torch does that part. Only `slices` may run it: it cannot be recorded."""

    def __init__(self, loader: WeightLoader, name: str, spec: EncoderSpec, bias: Tensor) -> None:
        super().__init__(loader, name, spec)
        self._bias = bias

    def slices(
        self, workspace: Workspace, residual: Tensor, starts: Tensor, rotary: Tensor | None = None
    ) -> Iterator[None]:
        mixed, qkv = workspace.get("mixed", *residual.shape), workspace.get("qkv", len(residual), self.heads.qkv_width)
        self._project(workspace, qkv, residual, rotary)
        lengths = torch.unique_consecutive(starts, return_counts=True)[1].tolist()
        bias, middle = self._bias.to(qkv), self._bias.shape[1] // 2
        for out, sequence_qkv in zip(mixed.split(lengths), qkv.split(lengths), strict=True):
            length = len(sequence_qkv)
            queries, keys, values = sequence_qkv.view(1, length, 3, self.heads.queries, -1).permute(2, 0, 3, 1, 4)
            added = bias[None, :, middle - length + 1 : middle + length].unfold(2, length, 1).flip(2)
            out.copy_(scaled_dot_product_attention(queries, keys, values, added)[0].transpose(0, 1).flatten(1))
        self._combine(workspace, residual, mixed)
        yield
