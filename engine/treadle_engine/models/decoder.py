"""The decoder that every family shares. It calls only backend ops, so each of its passes can be recorded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Matrix, Norm
from treadle_engine.models.footprint import footprint
from treadle_engine.models.layers.attention import Attention, LatentAttention
from treadle_engine.models.layers.base import ForwardContext, Workspace
from treadle_engine.models.layers.feed_forward import GatedMlp, Moe, PlainMlp, SandwichedMoe
from treadle_engine.models.layers.mamba import Mamba
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.layers.recurrent import Recurrent
from treadle_engine.models.layers.short_conv import ShortConv
from treadle_engine.models.layers.stages import stage_layers
from treadle_engine.models.spec import (
    AttentionSpec,
    DecoderSpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
    MoeSpec,
    RecurrentSpec,
    ShortConvSpec,
    StatefulSpec,
)
from treadle_engine.sharding.split import UNSHARDED, ShardSpec
from treadle_engine.weights.loader import WeightLoader

# Where checkpoints keep the decoder: alone, inside a multimodal model, or saved without a head.
PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "language_model.",
    "backbone.",
    "transformer.",
    "",
)
DUMMY_BIAS = -1e30  # finite, so that the log-probability of such a token in a prompt is a JSON number
HEADS = ("lm_head.weight", "language_model.lm_head.weight")
MIXERS: dict[type, Callable[..., Attention | LatentAttention | Recurrent | Mamba | ShortConv]] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    RecurrentSpec: Recurrent,
    MambaSpec: Mamba,
    ShortConvSpec: ShortConv,
}


class ResidualBlock(NamedTuple):
    """residual += after(inner(before(residual)))"""

    before: Norm | None
    inner: Callable[[ForwardContext, Tensor, Tensor, float, bool], None]
    after: Norm | None = None

    def input(self, ctx: ForwardContext, residual: Tensor) -> Tensor:
        x = residual
        if self.before:
            ctx.ops.norm(x := ctx.buffer("normalized", residual.shape[1]), residual, self.before)
        return x

    def __call__(self, ctx: ForwardContext, residual: Tensor, scale: float) -> None:
        x = self.input(ctx, residual)
        if self.after:
            self.inner(ctx, result := ctx.buffer("result", residual.shape[1]), x, scale, False)
            ctx.ops.norm(residual, result, self.after, accumulate=True)
        else:
            self.inner(ctx, residual, x, scale, True)


class LayerInput:
    """Gemma 4's per-layer embedding, gated by the residual stream."""

    def __init__(self, layer: WeightScope, size: int, index: int) -> None:
        self.columns, self.width = slice(index * size, (index + 1) * size), size * len(layer.spec.layers)
        self.gate = layer.projection(layer.rows("per_layer_input_gate", size))
        self.out = layer.projection(layer.rows("per_layer_projection", layer.spec.width, size))

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        self.gate(ctx, gated := ctx.buffer("layer input", self.gate.rows), x)
        ctx.ops.blend(gated, ctx.buffer("layer inputs", self.width)[:, self.columns], gated, "gelu_tanh", 0.5**0.5)
        self.out(ctx, out, gated, scale, accumulate)


class Layer:
    """One decoder layer: a token mixer (attention or a recurrence), then usually a feed-forward block."""

    def __init__(self, parts: WeightScope, spec: LayerSpec, index: int) -> None:
        self.index = index
        self.mixer = MIXERS[type(spec.mixer)](parts, spec.mixer, index)
        self.window: int = getattr(spec.mixer, "window", 0)
        self.cache_kind = "state" if isinstance(spec.mixer, StatefulSpec) else "window" if self.window else "full"
        self.feed_forward: GatedMlp | PlainMlp | Moe | None = None
        if isinstance(spec.feed_forward, MoeSpec):
            self.feed_forward = (SandwichedMoe if parts.spec.sandwich else Moe)(parts, spec.feed_forward)
        elif spec.feed_forward:
            self.feed_forward = (GatedMlp if spec.feed_forward.gated else PlainMlp)(parts, spec.feed_forward)

        first = None if parts.spec.post_norm else parts.norm("input_layernorm")
        if self.feed_forward is None:
            self.blocks = [ResidualBlock(first, self.mixer)]
        elif not (parts.spec.sandwich or parts.spec.post_norm):
            second = parts.norm("post_attention_layernorm")
            self.blocks = [ResidualBlock(first, self.mixer), ResidualBlock(second, self.feed_forward)]
        else:
            second = parts.norm("post_attention_layernorm")
            third = None if parts.spec.post_norm else parts.norm("pre_feedforward_layernorm")
            fourth = parts.norm("post_feedforward_layernorm")
            self.blocks = [ResidualBlock(first, self.mixer, second), ResidualBlock(third, self.feed_forward, fourth)]
        if parts.spec.layer_inputs:
            inner = LayerInput(parts, parts.spec.layer_inputs[1], index)
            self.blocks.append(ResidualBlock(None, inner, parts.norm("post_per_layer_input_norm")))
        self.gain = float(parts.vector("layer_scalar", 1)) if parts.spec.scaled_layers else 1.0

    def __call__(self, ctx: ForwardContext, residual: Tensor, scale: float) -> None:
        """Updates `residual` [rows, width] in place."""
        for block in self.blocks:
            block(ctx, residual, scale)
        if self.gain != 1:
            ctx.ops.blend(residual, residual, scale=self.gain)

    def write_cache(self, ctx: ForwardContext, residual: Tensor) -> None:
        """Computes only what later tokens need of an attention layer."""
        assert isinstance(self.mixer, Attention | LatentAttention)
        self.mixer.write_cache(ctx, self.blocks[0].input(ctx, residual))


class Decoder:
    """The embeddings, layers and output head that this process holds."""

    def __init__(
        self, loader: WeightLoader, spec: DecoderSpec, head: bool = True, split: ShardSpec = UNSHARDED
    ) -> None:
        self.spec, self.ops, self.group = spec, loader.backend, split.group
        prefix = next((name for name in PREFIXES if "norm.weight" in WeightScope(loader, spec, name)), PREFIXES[0])
        self.parts = parts = WeightScope(loader, spec, prefix, split=split)
        loader.skip(*spec.unused, *(prefix + name for name in spec.unused))
        embeddings = loader.first_of(parts.stored_name("embed_tokens.weight"), *HEADS * spec.tied)
        self.embeddings = loader.embeddings(embeddings, spec.vocabulary, spec.width)
        self.output: list[tuple[slice, Matrix]] = []
        loader.mix.width, loader.mix.last_layer = spec.width, (parts / "layers" / (len(spec.layers) - 1)).prefix
        if head and split.last_stage:  # loaded first, so that it gets more bits before the layers do
            name = loader.first_of(*HEADS, *[embeddings] * spec.tied)
            same = self.embeddings if name == embeddings and isinstance(self.embeddings, Tensor) else None
            bias = None
            if spec.dummy_tokens:
                bias = torch.zeros(spec.vocabulary).index_fill_(0, torch.tensor(spec.dummy_tokens), DUMMY_BIAS)
                bias = bias.to(self.ops.device)
            self.output = loader.head(name, spec.vocabulary, spec.width, same, split.rank, split.ranks, bias)
        else:
            loader.skip(*HEADS, "score.")
        loader.mix.parts = split.ranks * split.stages
        self.layers = [Layer(parts / "layers" / i, spec.layers[i], i) for i in stage_layers(spec, split)]
        self.kept_states: list[tuple[int, Tensor]] = []  # (n, buffer): it gets the residual stream after n layers
        self.norm = parts.norm("norm")
        self.embedding_norm = parts.norm("embedding_norm") if spec.embedding_norm else None
        self.head_norm = self.norm._replace(weight=self.norm.weight / (spec.logit_cap or 1))
        if spec.layer_inputs:
            vocabulary, size = spec.layer_inputs
            width = size * len(spec.layers)
            table = loader.table(f"{prefix}embed_tokens_per_layer.weight", vocabulary, width)
            self.layer_table = table.to(self.ops.device)
            self.layer_projection = parts.projection(parts.rows("per_layer_model_projection", width))
            weight = parts.norm("per_layer_projection_norm", size).weight.repeat(len(spec.layers))
            self.layer_norm = Norm(weight, spec.eps, group=size)
        if spec.query_growth:
            beta, span = spec.query_growth
            spans = torch.arange(spec.max_context, device=self.ops.device) // span
            self.query_scales = 1 + beta * spans.float().log1p()[:, None]  # [positions, 1]
        top_k = max(getattr(layer.feed_forward, "top_k", 1) for layer in spec.layers)
        self.footprint = footprint(loader.forms[len(self.output) :], loader.forms[: len(self.output)], top_k)
        self.frequencies = {
            rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=self.ops.device)
            for rope in dict.fromkeys(getattr(layer.mixer, "rope", None) for layer in spec.layers)
            if rope
        }
        self.rope_gains = {  # [2, 1], for short and for long sequences
            rope: torch.tensor([[1.0], [rope.long_gain]], device=self.ops.device)
            for rope in self.frequencies
            if rope.long_gain != 1
        }

    def final_layers(self) -> list[Layer]:
        """The layers whose outputs no later token needs: the last that writes a KV cache, and those that borrow one.

        There are none after a recurrence, whose state is its output, or in a pipeline stage that feeds another.
        """
        owners = [
            index
            for index, layer in enumerate(self.layers)
            if getattr(self.spec.layers[layer.index].mixer, "borrows", None) is None
        ]
        if any(depth > owners[-1] for depth, _ in self.kept_states):  # every row's is needed
            return []
        is_last_stage = self.layers[-1].index == len(self.spec.layers) - 1
        return self.layers[owners[-1] :] if is_last_stage and self.layers[owners[-1]].cache_kind != "state" else []

    def transform(
        self, ctx: ForwardContext, layers: Sequence[Layer], tokens: Tensor, axes: Tensor | None, added: Tensor | None
    ) -> None:
        """Runs the residual stream, the workspace's buffer "stream", through `layers`, which are this stage's first.

        `tokens` is [rows]. `axes` is [rows, axes], for multi-axis rope. `added` is [rows, n * width]: what a tower adds
        after each of the first n layers.
        """
        ops, spec, residual = ctx.ops, self.spec, ctx.buffer("stream", self.spec.width)
        self.fill_rotary(ctx, axes)
        if self.embedding_norm:
            ops.norm(residual, residual, self.embedding_norm)
        if spec.query_growth:
            ops.embed(ctx.buffer("query scales", 1, precise=True), self.query_scales, ctx.batch.positions)
        if spec.layer_inputs:
            inputs = ctx.buffer("layer inputs", self.layer_projection.rows)
            self.layer_projection(ctx, inputs, residual, spec.width**-0.5)
            ops.norm(inputs, inputs, self.layer_norm)
            ops.embed(inputs, self.layer_table, tokens, self.layer_norm.group**0.5, accumulate=True)
        if self.group:  # a later stage embeds the tokens only for its per-layer inputs
            self.group.receive(residual)
        self._keep_state(ctx, residual, 0)
        self.run_layers(ctx, layers, added)
        if self.group:
            self.group.send(residual)

    def run_layers(self, ctx: ForwardContext, layers: Sequence[Layer], added: Tensor | None) -> None:
        residual = ctx.buffer("stream", self.spec.width)
        additions = [] if added is None else list(added.split(self.spec.width, 1))
        for layer in layers:
            layer(ctx, residual, self.spec.residual_scale)
            if layer.index < len(additions):
                ctx.ops.blend(residual, additions[layer.index], accumulate=True)
            self._keep_state(ctx, residual, layer.index + 1)

    def _keep_state(self, ctx: ForwardContext, residual: Tensor, layers_run: int) -> None:
        for depth, buffer in self.kept_states:
            if depth == layers_run:
                ctx.ops.blend(buffer[: len(residual)], residual)

    def layer_buffers(self, workspace: Workspace) -> list[Tensor]:
        """The buffers that `transform` fills and `run_layers` reads."""
        widths: dict[object, int] = {"stream": self.spec.width, **{rope: rope.width for rope in self.frequencies}}
        if self.spec.query_growth:
            widths["query scales"] = 1
        if self.spec.layer_inputs:
            widths["layer inputs"] = self.layer_projection.rows
        return [workspace.get(name, workspace.max_rows, width) for name, width in widths.items()]

    def fill_rotary(self, ctx: ForwardContext, axes: Tensor | None) -> None:
        """Fills each rope's buffer [rows, rope_dim] with cosines and sines, from `axes` or else from the positions."""
        for rope, frequencies in self.frequencies.items():
            along = (ctx.batch.positions, frequencies[0]) if axes is None else (axes, frequencies)
            ctx.ops.rotary(rotary := ctx.buffer(rope, rope.width, precise=True), *along, rope.scale)
            if rope in self.rope_gains and ctx.long is not None:
                ctx.ops.embed(gains := ctx.buffer("rope gains", 1, precise=True), self.rope_gains[rope], ctx.long)
                ctx.ops.blend(rotary, rotary, gains)

    def final_norm(self, ops: Backend, out: Tensor, residual: Tensor, rows: Tensor, norm: Norm) -> None:
        """out [len(rows), width] = the norm of these rows of `residual`."""
        ops.embed(out, residual, rows)
        ops.norm(out, out, norm)

    def head(self, workspace: Workspace, logits: Tensor, residual: Tensor, rows: Tensor, norm: Norm) -> None:
        """Writes the logits [len(rows), vocabulary] of these rows of `residual`."""
        x, cap = workspace.get("normalized", len(rows), self.spec.width), self.spec.logit_cap
        self.final_norm(workspace.backend, x, residual, rows, norm)
        for ids, matrix in self.output:
            workspace.backend.linear(logits[:, ids], x, matrix, "tanh" if cap else "none", cap or self.spec.logit_scale)
