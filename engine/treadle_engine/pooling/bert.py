"""BERT, and the encoders that differ from it only in their names and in how they tell positions."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec, LayerNames
from treadle_engine.pooling.mpnet import BiasedLayer, distance_bias
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

BERT_NAMES = LayerNames(
    attention_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    mlp_norm="output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
)
DISTILBERT_NAMES = LayerNames(
    attention_norm="sa_layer_norm",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    mlp_norm="output_layer_norm",
    up=("ffn.lin1",),
    down="ffn.lin2",
)
MPNET_NAMES = replace(
    BERT_NAMES,
    attention_norm="attention.LayerNorm",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
)


@dataclass(frozen=True)
class BertSpec:
    """The architecture of a BERT-like encoder."""

    layer: EncoderSpec
    layers: int
    vocabulary: int
    positions: int
    types: int
    prefix: str  # of the weights' names, in a checkpoint that has a head
    stack: str = "encoder"
    padding: int | None = None  # RoBERTa counts positions from after its padding token's id
    buckets: int = 0  # of MPNet's bias by distance

    @property
    def max_context(self) -> int:
        return self.positions if self.padding is None else self.positions - self.padding - 1


def bert_spec(config: Config) -> BertSpec:
    required = {"position_embedding_type": "absolute", "is_decoder": False, "quantization_config": None}
    for key, supported in required.items():
        if config.get(key, supported) != supported:
            raise ModelError(f"an encoder whose {key} is {config.get(key)!r:.60} is not supported")
    kind, vocabulary = config.get("model_type"), config.size("vocab_size", 30522)
    positions = config.size("max_position_embeddings", 512)
    if kind == "distilbert":
        sizes = config.size("dim", 768), config.size("n_heads", 12), config.size("hidden_dim", 3072)
        layer = EncoderSpec(DISTILBERT_NAMES, *sizes, config.activation("activation", "gelu"), 1e-12, post_norm=True)
        return BertSpec(layer, config.size("n_layers", 6, maximum=4096), vocabulary, positions, 0, kind, "transformer")
    layer = EncoderSpec(
        BERT_NAMES,
        config.size("hidden_size", 768),
        config.size("num_attention_heads", 12),
        config.size("intermediate_size", 3072),
        config.activation("hidden_act", "gelu"),
        config.number("layer_norm_eps", 1e-12),
        post_norm=True,
    )
    layers, types = config.size("num_hidden_layers", 12, maximum=4096), config.size("type_vocab_size", 2)
    if kind == "bert":
        return BertSpec(layer, layers, vocabulary, positions, types, "bert")
    if kind == "mpnet":
        if (buckets := config.size("relative_attention_num_buckets", 32)) < 32:
            raise ModelError(f"MPNet needs a relative_attention_num_buckets of 32, not {buckets}")
        layer = replace(layer, names=MPNET_NAMES)
        return BertSpec(layer, layers, vocabulary, positions, 0, kind, padding=1, buckets=buckets)
    padding = 0 if config.get("pad_token_id") == 0 else config.size("pad_token_id", 1, maximum=positions - 2)
    return BertSpec(layer, layers, vocabulary, positions, types, "roberta", padding=padding)


class Bert:
    """A `Trunk` with learned positions and a norm after each residual sum."""

    def __init__(self, loader: WeightLoader, spec: BertSpec, max_context: int, step_tokens: int) -> None:
        self.width, self.vocabulary, self.max_context = spec.layer.width, spec.vocabulary, max_context
        self._spec, self._ops, self._step_tokens = spec, loader.backend, step_tokens
        root = "" if "embeddings.word_embeddings.weight" in loader else f"{spec.prefix}."
        sizes = {"word": spec.vocabulary, "position": spec.positions, "token_type": spec.types}
        self._tables = [
            loader.table(f"{root}embeddings.{kind}_embeddings.weight", size, self.width).to(self._ops.device)
            for kind, size in sizes.items()
            if size
        ]
        self._norm = loader.norm(f"{root}embeddings.LayerNorm", self.width, spec.layer.eps, centred=True)
        new_layer: Callable[[WeightLoader, str, EncoderSpec], EncoderLayer] = EncoderLayer
        if spec.buckets:
            table = loader.table(f"{root}encoder.relative_attention_bias.weight", spec.buckets, spec.layer.heads)
            new_layer = partial(BiasedLayer, bias=distance_bias(table.cpu(), max_context).to(self._ops.device))
        self._layers = [new_layer(loader, f"{root}{spec.stack}.layer.{i}", spec.layer) for i in range(spec.layers)]
        if f"{root}{spec.stack}.layer.{spec.layers}.{spec.layer.names.down}.weight" in loader:
            raise ModelError(f"the weights have more layers than the {spec.layers} in config.json")

        max_rows = max(step_tokens, max_context)
        self._space, self._stream = Workspace(self._ops, max_rows), self._ops.buffer(max_rows, self.width)
        self._host = [np.zeros(max_rows, np.int32) for _ in range(4)]
        *self._indices, self._starts = map(torch.from_numpy, self._host)
        self._passes = [
            None if spec.buckets else self._ops.record(partial(self._transform, layer), step_tokens)
            for layer in self._layers
        ]

    def states(self, batch: Sequence[PoolingInput]) -> Generator[None, None, Tensor]:
        rows = self._fill(batch)
        stream = self._stream[:rows]
        for index, (table, indices) in enumerate(zip(self._tables, self._indices, strict=False)):
            self._ops.embed(stream, table, indices[:rows], accumulate=index > 0)
        self._ops.norm(stream, stream, self._norm)
        for layer, replay in zip(self._layers, self._passes, strict=True):
            if replay and rows <= self._step_tokens:
                replay(rows)
                yield
            else:
                yield from layer.slices(self._space, stream, self._starts[:rows])
        return stream.float()

    def _transform(self, layer: EncoderLayer, rows: int) -> None:
        layer(self._space, self._stream[:rows], self._starts[:rows])

    def _fill(self, batch: Sequence[PoolingInput]) -> int:
        words, positions, types, starts = self._host
        row, padding = 0, self._spec.padding
        for ids, second, *_ in batch:
            end = row + len(ids)
            words[row:end], starts[row:end], types[row:end] = ids, row, 0
            if padding is None:
                positions[row:end] = np.arange(len(ids))
            else:
                positions[row:end] = padding + np.cumsum(ids != padding) * (ids != padding)
            if second is not None and self._spec.types > 1:
                types[row + second : end] = 1
            row = end
        return row
