"""Whisper's decoder. It calls only backend ops, so its passes can be recorded."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.models.config import Config
from treadle_engine.models.encoder_decoder.families import bart_layer
from treadle_engine.models.encoder_decoder.layers import CacheView, StackLayer
from treadle_engine.models.layers.base import Workspace
from treadle_engine.weights.loader import WeightLoader


class TextDecoder:
    def __init__(self, loader: WeightLoader, prefix: str, config: Config) -> None:
        self.ops = loader.backend
        self.width = width = config.size("d_model")
        self.vocabulary = config.size("vocab_size")
        self.positions = config.size("max_target_positions", 448, maximum=1 << 14)
        biased = ("q_proj", "v_proj", "out_proj", "fc1", "fc2")
        spec = replace(bart_layer(config, "decoder"), biased=biased, post_norm=False)
        self.heads = spec.heads
        tokens = loader.first_of(f"{prefix}.embed_tokens.weight", "proj_out.weight")
        self._tokens = loader.table(tokens, self.vocabulary, width).to(self.ops.device)
        self._pos_table = loader.table(f"{prefix}.embed_positions.weight", self.positions, width).to(self.ops.device)
        self._output = loader.head(loader.first_of("proj_out.weight", tokens), self.vocabulary, width)
        count = config.size("decoder_layers", maximum=4096)
        self.layers = [StackLayer(loader, f"{prefix}.layers.{i}", spec) for i in range(count)]
        self._norm = loader.norm(f"{prefix}.layer_norm", width, spec.eps, centred=True)

    def transform(
        self,
        space: Workspace,
        tokens: Tensor,
        own: tuple[Sequence[Tensor], Batch],
        cross: tuple[Sequence[Tensor], Batch],
        queries: Tensor,
    ) -> None:
        """Run the layers over [rows] `tokens`, leaving [rows, width] in the workspace's "stream".

        `own` and `cross` are the self- and cross-attention caches of every layer, with the rows' places in them.
        `queries` is [layers, rows, qkv width], and keeps the cross-attention queries for alignment.
        """
        stream = space.get("stream", rows := len(tokens), self.width)
        batch, cross_batch = own[1].first(rows), cross[1].first(rows)
        self.ops.embed(stream, self._tokens, tokens)
        self.ops.embed(stream, self._pos_table, batch.positions, accumulate=True)
        for layer, cache, cross_cache, kept in zip(self.layers, own[0], cross[0], queries, strict=True):
            layer(space, stream, CacheView(cache, batch), CacheView(cross_cache, cross_batch), queries=kept[:rows])

    def head(self, space: Workspace, logits: Tensor, rows: Tensor) -> None:
        """Write into [len(rows), vocab] `logits` those of these rows of the last `transform`."""
        x = space.get("normalized", len(rows), self.width)
        self.ops.embed(x, space.get("stream", space.max_rows, self.width), rows)
        self.ops.norm(x, x, self._norm)
        for ids, matrix in self._output:
            self.ops.linear(logits[:, ids], x, matrix)
