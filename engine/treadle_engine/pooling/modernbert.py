"""ModernBERT: an encoder with rope and gated MLPs, most of whose layers attend only to nearby tokens.

Its attention is the decoders' paged one, which has windows. Every layer writes over the same cache.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from treadle_engine.backends.base import Activation, Batch, Heads, Norm
from treadle_engine.models.config import Config
from treadle_engine.models.families.common import layers_of_type
from treadle_engine.models.layers.base import Mlp, Workspace
from treadle_engine.models.rope import Rope, read_rope
from treadle_engine.models.towers.encoder import row_blocks
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows
from treadle_types.errors import ModelError


@dataclass(frozen=True)
class AttentionKind:
    """How a layer attends: to nearby tokens or to all, each kind with its own rope."""

    rope: Rope
    radius: int  # how many tokens a token sees on each side of it, or 0 for all


@dataclass(frozen=True)
class ModernBertSpec:
    """The architecture of a ModernBERT encoder."""

    vocabulary: int
    max_context: int
    width: int
    heads: Heads
    hidden: int  # the MLP's intermediate size
    activation: Activation
    eps: float
    layers: tuple[AttentionKind, ...]
    attention_bias: bool
    mlp_bias: bool
    norm_bias: bool


def modernbert_spec(config: Config) -> ModernBertSpec:
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12, maximum=4096)
    if width % heads:
        raise ModelError(f"an encoder of width {width} cannot have {heads} heads")
    context = config.size("max_position_embeddings", 8192)

    def rope(kind: str, theta: float) -> Rope:
        values = {**config.section("rope_parameters").section(kind).values, **config.section("rope_scaling").values}
        read = read_rope(Config({"rope_scaling": values, "max_position_embeddings": context}), width // heads, theta)
        if read.short_context:
            raise ModelError("LongRoPE is not supported in ModernBERT")
        return read

    if (radius := config.size("local_attention", 128) // 2) == 0:
        raise ModelError("local_attention in config.json must be at least 2")
    theta = config.number("global_rope_theta", 160_000)
    local_theta = config.number("local_rope_theta", theta if "local_rope_theta" in config.values else 10_000)
    full = AttentionKind(rope("full_attention", theta), 0)
    local = AttentionKind(rope("sliding_attention", local_theta), radius)
    global_interval = config.size("global_attn_every_n_layers", 3)
    count = config.size("num_hidden_layers", 22, maximum=4096)
    slides = layers_of_type(config, [i % global_interval > 0 for i in range(count)], "sliding_attention")
    return ModernBertSpec(
        config.size("vocab_size", 50368),
        context,
        width,
        Heads(heads, heads, width // heads),
        config.size("intermediate_size", 1152),
        config.activation("hidden_activation", "gelu"),
        config.number("norm_eps", 1e-5),
        tuple(local if is_local else full for is_local in slides),
        *(config.flag(f"{part}_bias") for part in ("attention", "mlp", "norm")),
    )


class ModernBertLayer:
    """One layer's weights. The first has no norm before attention, as the embeddings end in one."""

    def __init__(self, loader: WeightLoader, root: str, spec: ModernBertSpec, index: int) -> None:
        name, width, self.kind = f"{root}layers.{index}", spec.width, spec.layers[index]
        self.attention_norm = _norm(loader, f"{name}.attn_norm", spec) if index else None
        self.qkv = loader.linear({f"{name}.attn.Wqkv": 3 * width}, width, bias=spec.attention_bias)
        self.out = loader.linear({f"{name}.attn.Wo": width}, width, bias=spec.attention_bias)
        self.mlp_norm = _norm(loader, f"{name}.mlp_norm", spec)
        up = loader.linear(
            [WeightRows.of(f"{name}.mlp.Wi", 2 * spec.hidden, width)], width, gated=True, bias=spec.mlp_bias
        )
        down = loader.linear({f"{name}.mlp.Wo": width}, spec.hidden, bias=spec.mlp_bias)
        self.mlp = Mlp(up, down, spec.hidden, spec.activation)


class ModernBert:
    """A `Trunk`. An input longer than `step_tokens` goes through each layer in blocks of rows."""

    def __init__(self, loader: WeightLoader, spec: ModernBertSpec, max_context: int, options: EngineOptions) -> None:
        self.width, self.vocabulary, self.max_context = spec.width, spec.vocabulary, max_context
        self._spec, self._ops, self._step_tokens = spec, loader.backend, options.step_tokens
        root = "" if "embeddings.tok_embeddings.weight" in loader else "model."
        table = loader.table(f"{root}embeddings.tok_embeddings.weight", spec.vocabulary, spec.width)
        self._table, self._first_norm = table.to(self._ops.device), _norm(loader, f"{root}embeddings.norm", spec)
        self._layers = [ModernBertLayer(loader, root, spec, index) for index in range(len(spec.layers))]
        self._last_norm = _norm(loader, f"{root}final_norm", spec)
        if f"{root}layers.{len(spec.layers)}.mlp.Wo.weight" in loader:
            raise ModelError(f"the weights have more layers than the {len(spec.layers)} in config.json")
        self._frequencies = {
            kind.rope: torch.tensor(kind.rope.frequencies[0], device=self._ops.device) for kind in spec.layers
        }

        max_rows = max(options.step_tokens, max_context)
        pages = max(pages_for(max_context), pages_for(options.step_tokens) + options.max_sequences)
        self._space, self._cache = Workspace(self._ops, max_rows), self._ops.kv_cache(pages, spec.heads, loader.dtype)
        self._pages = torch.arange(pages, dtype=torch.int32)
        self._ids, self._positions, self._tables = (torch.zeros(max_rows, dtype=torch.int32) for _ in range(3))
        self._reaches = {kind.radius: torch.zeros(max_rows, dtype=torch.int32) for kind in spec.layers}
        self._passes = [
            self._ops.record(partial(self._transform, layer), options.step_tokens) for layer in self._layers
        ]

    def states(self, batch: Sequence[PoolingInput]) -> Generator[None, None, Tensor]:
        ops, rows, width = self._ops, self._fill(batch), self.width
        stream = self._buffer("stream", slice(0, rows), width)
        ops.embed(stream, self._table, self._ids[:rows])
        ops.norm(stream, stream, self._first_norm)
        for rope, frequencies in self._frequencies.items():
            rotary = self._buffer(rope, slice(0, rows), rope.width, precise=True)
            ops.rotary(rotary, self._positions[:rows], frequencies, rope.scale)
        for layer, replay in zip(self._layers, self._passes, strict=True):
            if rows <= self._step_tokens:
                replay(rows)
                yield
                continue
            for block in row_blocks(self._space, rows, 3 * width**2):
                self._project(layer, block)
                yield
            seen = min(rows, 2 * layer.kind.radius or rows)
            for block in row_blocks(self._space, rows, width * (2 * seen + width + 3 * self._spec.hidden)):
                self._attend_and_feed_forward(layer, block)
                yield
        ops.norm(stream, stream, self._last_norm)
        return stream.float()

    def _transform(self, layer: ModernBertLayer, rows: int) -> None:
        self._project(layer, slice(0, rows))
        self._attend_and_feed_forward(layer, slice(0, rows))

    def _project(self, layer: ModernBertLayer, rows: slice) -> None:
        """Computes these rows' queries, and writes their keys and values to the cache."""
        ops, heads, rope = self._ops, self._spec.heads, layer.kind.rope
        x, qkv = self._buffer("stream", rows, self.width), self._buffer("qkv", rows, heads.qkv_width)
        if layer.attention_norm:
            ops.norm(normalized := self._buffer("normalized", rows, self.width), x, layer.attention_norm)
            x = normalized
        ops.linear(qkv, x, layer.qkv)
        ops.rope(qkv, heads, self._cache, self._batch(layer, rows), self._buffer(rope, rows, rope.width, precise=True))

    def _attend_and_feed_forward(self, layer: ModernBertLayer, rows: slice) -> None:
        ops, heads, radius = self._ops, self._spec.heads, layer.kind.radius
        stream, attended, x = (self._buffer(name, rows, self.width) for name in ("stream", "mixed", "normalized"))
        qkv, window = self._buffer("qkv", rows, heads.qkv_width), radius + 1 if radius else 0
        ops.attention(attended, qkv, heads, self._cache, self._batch(layer, rows), heads.size**-0.5, window)
        ops.linear(stream, attended, layer.out, accumulate=True)
        ops.norm(x, stream, layer.mlp_norm)
        layer.mlp(self._space, stream, x)

    def _buffer(self, name: object, rows: slice, width: int, precise: bool = False) -> Tensor:
        return self._space.get(name, rows.stop, width, precise)[rows]

    def _batch(self, layer: ModernBertLayer, rows: slice) -> Batch:
        return Batch(self._positions[rows], self._tables[rows], self._pages, self._reaches[layer.kind.radius][rows])

    def _fill(self, batch: Sequence[PoolingInput]) -> int:
        row = page = 0
        for tokens in batch:
            length = len(tokens.ids)
            rows, positions = slice(row, row + length), np.arange(length)
            self._ids.numpy()[rows], self._positions.numpy()[rows] = tokens.ids, positions
            self._tables.numpy()[rows] = page
            for radius, reach in self._reaches.items():
                reach.numpy()[rows] = np.minimum(positions + (radius or length), length - 1)
            row, page = rows.stop, page + pages_for(length)
        return row


def _norm(loader: WeightLoader, name: str, spec: ModernBertSpec) -> Norm:
    return loader.norm(name, spec.width, spec.eps, centred=True, bias=spec.norm_bias)
