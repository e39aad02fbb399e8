"""Whisper's decoder. It calls only backend ops, so its passes can be recorded."""

from collections.abc import Sequence

from torch import Tensor

from treadle_engine.backends.base import Batch, Heads, Matrix
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Mlp, Workspace
from treadle_engine.models.towers.whisper_encoder import EPS
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError


class DecoderLayer:
    def __init__(self, loader: WeightLoader, name: str, config: Config, width: int) -> None:
        def linear(*parts: str, outputs: int = width, inputs: int = width) -> Matrix:
            biased = [f"{name}.{part}" for part in parts if not part.endswith("k_proj")]
            return loader.linear({f"{name}.{part}": outputs for part in parts}, inputs, bias=biased)

        self.self_norm, self.cross_norm, self.mlp_norm = (
            loader.norm(f"{name}.{part}_layer_norm", width, EPS, centred=True)
            for part in ("self_attn", "encoder_attn", "final")
        )
        self.qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.self_out = linear("self_attn.out_proj")
        self.cross_query = linear("encoder_attn.q_proj")
        self.cross_kv = linear("encoder_attn.k_proj", "encoder_attn.v_proj")
        self.cross_out = linear("encoder_attn.out_proj")
        hidden, activation = config.size("decoder_ffn_dim"), config.activation("activation_function", "gelu")
        self.mlp = Mlp(linear("fc1", outputs=hidden), linear("fc2", inputs=hidden), hidden, activation)


class TextDecoder:
    def __init__(self, loader: WeightLoader, prefix: str, config: Config) -> None:
        self.ops = loader.backend
        self.width = width = config.size("d_model")
        self.vocabulary = config.size("vocab_size")
        self.positions = config.size("max_target_positions", 448, most=1 << 14)
        heads = config.size("decoder_attention_heads", most=4096)
        if width % heads:
            raise ModelError(f"a decoder of width {width} cannot have {heads} heads")
        self.heads = Heads(heads, heads, width // heads)
        tokens = loader.first_of(f"{prefix}.embed_tokens.weight", "proj_out.weight")
        self._tokens = loader.table(tokens, self.vocabulary, width).to(self.ops.device)
        self._pos_table = loader.table(f"{prefix}.embed_positions.weight", self.positions, width).to(self.ops.device)
        self._output = loader.head(loader.first_of("proj_out.weight", tokens), self.vocabulary, width)
        count = config.size("decoder_layers", most=4096)
        self.layers = [DecoderLayer(loader, f"{prefix}.layers.{i}", config, width) for i in range(count)]
        self._norm = loader.norm(f"{prefix}.layer_norm", width, EPS, centred=True)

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
        ops, heads, rows, scale = self.ops, self.heads, len(tokens), self.heads.size**-0.5
        stream, x = space.get("stream", rows, self.width), space.get("normalized", rows, self.width)
        qkv, mixed = space.get("qkv", rows, heads.qkv_width), space.get("mixed", rows, self.width)
        batch, cross_batch = own[1].first(rows), cross[1].first(rows)
        ops.embed(stream, self._tokens, tokens)
        ops.embed(stream, self._pos_table, batch.positions, accumulate=True)
        for layer, cache, cross_cache, layer_queries in zip(self.layers, own[0], cross[0], queries, strict=True):
            ops.norm(x, stream, layer.self_norm)
            ops.linear(qkv, x, layer.qkv)
            ops.rope(qkv, heads, cache, batch, None)
            ops.attention(mixed, qkv, heads, cache, batch, scale)
            ops.linear(stream, mixed, layer.self_out, accumulate=True)
            ops.norm(x, stream, layer.cross_norm)
            ops.linear(layer_queries[:rows, : self.width], x, layer.cross_query)
            ops.attention(mixed, layer_queries[:rows], heads, cross_cache, cross_batch, scale)
            ops.linear(stream, mixed, layer.cross_out, accumulate=True)
            ops.norm(x, stream, layer.mlp_norm)
            layer.mlp(space, stream, x)

    def head(self, space: Workspace, logits: Tensor, rows: Tensor) -> None:
        """Write into [len(rows), vocab] `logits` those of these rows of the last `transform`."""
        x = space.get("normalized", len(rows), self.width)
        self.ops.embed(x, space.get("stream", space.max_rows, self.width), rows)
        self.ops.norm(x, x, self._norm)
        for ids, matrix in self._output:
            self.ops.linear(logits[:, ids], x, matrix)
