"""The one decoder. It calls only backend ops, so each of its passes can be recorded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from treadle_engine.backends.base import Matrix, Norm
from treadle_engine.models.footprint import footprint
from treadle_engine.models.layers.attention import Attention, LatentAttention
from treadle_engine.models.layers.base import Pass, Workspace
from treadle_engine.models.layers.feed_forward import GatedMlp, Moe, SandwichedMoe
from treadle_engine.models.layers.parts import Parts
from treadle_engine.models.layers.recurrent import Recurrent
from treadle_engine.models.layers.stages import stage_layers
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LatentSpec, LayerSpec, MoeSpec
from treadle_engine.sharding.split import WHOLE, Split
from treadle_engine.weights.loader import Loader

# Where checkpoints keep the decoder: alone, inside a multimodal model, or saved without a head.
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "model.text_model.", "language_model.", "")
HEADS = ("lm_head.weight", "language_model.lm_head.weight")


class ResidualBlock(NamedTuple):
    """stream += after(inner(before(stream)))"""

    before: Norm | None
    inner: Callable[[Pass, Tensor, Tensor, float, bool], None]
    after: Norm | None = None

    def __call__(self, step: Pass, stream: Tensor, scale: float) -> None:
        x = stream
        if self.before:
            step.ops.norm(x := step.buffer("normalized", stream.shape[1]), stream, self.before)
        if self.after:
            self.inner(step, result := step.buffer("result", stream.shape[1]), x, scale, False)
            step.ops.norm(stream, result, self.after, accumulate=True)
        else:
            self.inner(step, stream, x, scale, True)


class LayerInput:
    """Gemma 4 gives each layer an embedding of its own, gated by the stream."""

    def __init__(self, layer: Parts, size: int, index: int) -> None:
        self.columns, self.width = slice(index * size, (index + 1) * size), size * len(layer.spec.layers)
        self.gate = layer.projection(layer.rows("per_layer_input_gate", size))
        self.out = layer.projection(layer.rows("per_layer_projection", layer.spec.width, size))

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        self.gate(step, gated := step.buffer("layer input", self.gate.rows), x)
        step.ops.blend(gated, step.buffer("layer inputs", self.width)[:, self.columns], gated, "gelu_tanh", 0.5**0.5)
        self.out(step, out, gated, scale, accumulate)


class Layer:
    def __init__(self, parts: Parts, spec: LayerSpec, index: int) -> None:
        self.index = index
        self.mixer: Attention | LatentAttention | Recurrent
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = Attention(parts, spec.mixer, index)
        elif isinstance(spec.mixer, LatentSpec):
            self.mixer = LatentAttention(parts, spec.mixer, index)
        else:
            self.mixer = Recurrent(parts, spec.mixer, index)
        self.window: int = getattr(spec.mixer, "window", 0)
        self.keeps = "state" if isinstance(self.mixer, Recurrent) else "window" if self.window else "full"
        self.feed_forward: GatedMlp | Moe
        if isinstance(spec.feed_forward, MoeSpec):
            self.feed_forward = (SandwichedMoe if parts.spec.sandwich else Moe)(parts, spec.feed_forward)
        else:
            self.feed_forward = GatedMlp(parts, spec.feed_forward)

        first, second = parts.norm("input_layernorm"), parts.norm("post_attention_layernorm")
        self.blocks = [ResidualBlock(first, self.mixer), ResidualBlock(second, self.feed_forward)]
        if parts.spec.sandwich:
            third, fourth = parts.norm("pre_feedforward_layernorm"), parts.norm("post_feedforward_layernorm")
            self.blocks = [ResidualBlock(first, self.mixer, second), ResidualBlock(third, self.feed_forward, fourth)]
        if parts.spec.layer_inputs:
            inner = LayerInput(parts, parts.spec.layer_inputs[1], index)
            self.blocks.append(ResidualBlock(None, inner, parts.norm("post_per_layer_input_norm")))
        self.gain = float(parts.vector("layer_scalar", 1)) if parts.spec.scaled_layers else 1.0

    def __call__(self, step: Pass, stream: Tensor, scale: float) -> None:
        for block in self.blocks:
            block(step, stream, scale)
        if self.gain != 1:
            step.ops.blend(stream, stream, scale=self.gain)


class Decoder:
    def __init__(self, loader: Loader, spec: DecoderSpec, head: bool = True, split: Split = WHOLE) -> None:
        self.spec, self.ops, self.group = spec, loader.backend, split.group
        prefix = loader.first_of(*(f"{prefix}norm.weight" for prefix in PREFIXES)).removesuffix("norm.weight")
        self.parts = parts = Parts(loader, spec, prefix, split=split)
        loader.skip(*spec.unused, *(prefix + name for name in spec.unused))
        embeddings = loader.first_of(f"{prefix}embed_tokens.weight", *HEADS * spec.tied)
        self.embeddings = loader.embeddings(embeddings, spec.vocabulary, spec.width)
        self.output: list[tuple[slice, Matrix]] = []
        if head and split.last_stage:  # first, so that it has first call on spare bits
            name = loader.first_of(*HEADS, *[embeddings] * spec.tied)
            same = self.embeddings if name == embeddings and isinstance(self.embeddings, Tensor) else None
            self.output = loader.head(name, spec.vocabulary, spec.width, same, split.rank, split.ranks)
        else:
            loader.skip(*HEADS, "score.")
        loader.spare_weights /= split.ranks * split.stages
        self.layers = [Layer(parts / "layers" / i, spec.layers[i], i) for i in stage_layers(spec, split)]
        self.norm = parts.norm("norm")
        self.head_norm = self.norm._replace(weight=self.norm.weight / (spec.logit_cap or 1))
        if spec.layer_inputs:
            vocabulary, size = spec.layer_inputs
            width = size * len(spec.layers)
            self.layer_table = loader.table(f"{prefix}embed_tokens_per_layer.weight", vocabulary, width).to(
                self.ops.device
            )
            self.layer_projection = parts.projection(parts.rows("per_layer_model_projection", width))
            weight = parts.norm("per_layer_projection_norm", size).weight.repeat(len(spec.layers))
            self.layer_norm = Norm(weight, spec.eps, group=size)
        top_k = max(getattr(layer.feed_forward, "top_k", 1) for layer in spec.layers)
        self.footprint = footprint(loader.forms[len(self.output) :], loader.forms[: len(self.output)], top_k)
        self.frequencies = {
            rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=self.ops.device)
            for rope in dict.fromkeys(getattr(layer.mixer, "rope", None) for layer in spec.layers)
            if rope
        }

    def transform(self, step: Pass, tokens: Tensor, axes: Tensor | None, added: Tensor | None) -> None:
        """Runs the buffer "stream" through the layers. `added` has a stream's width for each of the first few."""
        ops, spec, stream = self.ops, self.spec, step.buffer("stream", self.spec.width)
        self.turn(step, axes)
        if spec.layer_inputs:
            inputs = step.buffer("layer inputs", self.layer_projection.rows)
            self.layer_projection(step, inputs, stream, spec.width**-0.5)
            ops.norm(inputs, inputs, self.layer_norm)
            ops.embed(inputs, self.layer_table, tokens, self.layer_norm.group**0.5, accumulate=True)
        additions = [] if added is None else list(added.split(spec.width, 1))
        if self.group:  # every stage has begun with the embeddings, for the layer inputs
            self.group.receive(stream)
        for layer in self.layers:
            layer(step, stream, spec.residual_scale)
            if layer.index < len(additions):
                ops.blend(stream, additions[layer.index], accumulate=True)
        if self.group:
            self.group.send(stream)

    def turn(self, step: Pass, axes: Tensor | None) -> None:
        """Fills the rotary buffers, from the positions or else from their several axes."""
        for rope, frequencies in self.frequencies.items():
            along = (step.batch.positions, frequencies[0]) if axes is None else (axes, frequencies)
            self.ops.rotary(step.buffer(rope, rope.width, precise=True), *along, rope.scale)

    def final(self, out: Tensor, stream: Tensor, rows: Tensor, norm: Norm) -> None:
        self.ops.embed(out, stream, rows)
        self.ops.norm(out, out, norm)

    def head(self, space: Workspace, logits: Tensor, stream: Tensor, rows: Tensor, norm: Norm) -> None:
        x, cap = space.get("normalized", len(rows), self.spec.width), self.spec.logit_cap
        self.final(x, stream, rows, norm)
        for ids, matrix in self.output:
            self.ops.linear(logits[:, ids], x, matrix, "tanh" if cap else "none", cap or self.spec.logit_scale)
