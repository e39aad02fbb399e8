"""The one decoder. It calls only backend ops, so each of its three passes can be recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.models.layers import Attention, Mlp, Moe, Workspace
from treadle_engine.models.spec import DecoderSpec, LayerSpec, MoeSpec
from treadle_engine.weights.footprint import footprint
from treadle_engine.weights.loader import Loader


class Layer:
    def __init__(self, loader: Loader, name: str, spec: LayerSpec, width: int, eps: float) -> None:
        self.mixer_norm = loader.norm(f"{name}.input_layernorm", width, eps)
        self.mixer = Attention(loader, f"{name}.self_attn", spec.mixer, width, eps)
        self.feed_forward_norm = loader.norm(f"{name}.post_attention_layernorm", width, eps)
        self.feed_forward = (
            Moe(loader, f"{name}.block_sparse_moe", spec.feed_forward, width)
            if isinstance(spec.feed_forward, MoeSpec)
            else Mlp.gated(loader, f"{name}.mlp", spec.feed_forward, width)
        )


class Decoder:
    def __init__(self, loader: Loader, spec: DecoderSpec) -> None:
        self.spec, self.ops = spec, loader.backend
        embeddings = f"{spec.prefix}.embed_tokens.weight"
        if spec.tied:
            embeddings = loader.first_of(embeddings, "lm_head.weight")
        self.embeddings = loader.table(embeddings, spec.vocabulary, spec.width).to(self.ops.device)
        head = loader.first_of("lm_head.weight", embeddings) if spec.tied else "lm_head.weight"
        self.output = loader.head(head, spec.vocabulary, spec.width)  # first, so that it has first call on spare bits
        self.layers = [
            Layer(loader, f"{spec.prefix}.layers.{i}", layer, spec.width, spec.eps)
            for i, layer in enumerate(spec.layers)
        ]
        self.norm = loader.norm(f"{spec.prefix}.norm", spec.width, spec.eps)
        top_k = max(getattr(layer.feed_forward, "top_k", 1) for layer in spec.layers)
        self.footprint = footprint(loader.forms[len(self.output) :], loader.forms[: len(self.output)], top_k)
        self.frequencies = {
            rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=self.ops.device)
            for rope in {layer.mixer.rope for layer in spec.layers}
            if rope
        }

    def embed(self, stream: Tensor, tokens: Tensor) -> None:
        self.ops.embed(stream, self.embeddings, tokens, self.spec.embedding_scale)

    def transform(self, space: Workspace, stream: Tensor, caches: Sequence[Tensor], batch: Batch) -> None:
        for rope, frequencies in self.frequencies.items():
            angles = space.get(rope, len(stream), 2 * len(frequencies))
            self.ops.rotary(angles, batch.positions, frequencies, rope.scale)
        x = space.get("normalized", len(stream), self.spec.width)
        for layer, cache in zip(self.layers, caches, strict=True):
            self.ops.norm(x, stream, layer.mixer_norm)
            layer.mixer(space, stream, x, self.spec.residual_scale, cache, batch)
            self.ops.norm(x, stream, layer.feed_forward_norm)
            layer.feed_forward(space, stream, x, self.spec.residual_scale)

    def head(self, space: Workspace, logits: Tensor, stream: Tensor, rows: Tensor) -> None:
        x = space.get("normalized", len(rows), self.spec.width)
        self.ops.embed(x, stream, rows)
        self.ops.norm(x, x, self.norm)
        for ids, matrix in self.output:
            self.ops.linear(logits[:, ids], x, matrix, scale=self.spec.logit_scale)
