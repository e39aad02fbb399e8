"""An EAGLE-3 head's weights and layers.

A row joins a hidden state at one position with the token at the next, and gives the logits of the token after that. The
hidden state is the model's, fused from several depths, or for a token that was itself drafted, the head's last output.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle_engine.backends.base import Norm
from treadle_engine.models.decoder import Decoder, Layer, ResidualBlock
from treadle_engine.models.eagle.spec import EagleSpec
from treadle_engine.models.layers.attention import Attention
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.feed_forward import GatedMlp
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.spec import AttentionSpec, LayerSpec, MlpSpec
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_types.errors import ModelError


class DoubleWidthScope(WeightScope):
    """Weights whose input is by default an embedding and a hidden state, side by side."""

    def rows(
        self, layer: str, outputs: int, inputs: int | None = None, picked: Sequence[int] | None = None
    ) -> WeightRows:
        return super().rows(layer, outputs, inputs or 2 * self.spec.width, picked)


class FirstLayer:
    """A Llama layer whose attention also reads the buffer "embedding"."""

    index = 0

    def __init__(self, parts: WeightScope, spec: LayerSpec, norm_before_residual: bool) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.feed_forward, MlpSpec)
        self.mixer = Attention(DoubleWidthScope(parts.loader, parts.spec, parts.prefix), spec.mixer, self.index)
        self._embedding_norm, self._state_norm = parts.norm("input_layernorm"), parts.norm("hidden_norm")
        self._feed_forward = ResidualBlock(parts.norm("post_attention_layernorm"), GatedMlp(parts, spec.feed_forward))
        self._norm_before_residual = norm_before_residual

    def __call__(self, ctx: ForwardContext, residual: Tensor, scale: float) -> None:
        both = self._input(ctx, residual)
        if self._norm_before_residual:
            ctx.ops.blend(residual, both[:, residual.shape[1] :])
        self.mixer(ctx, residual, both, scale, True)
        self._feed_forward(ctx, residual, scale)

    def write_cache(self, ctx: ForwardContext, residual: Tensor) -> None:
        self.mixer.write_cache(ctx, self._input(ctx, residual))

    def _input(self, ctx: ForwardContext, residual: Tensor) -> Tensor:
        ops, width = ctx.ops, residual.shape[1]
        x, both = ctx.buffer("normalized", width), ctx.buffer("embedding and state", 2 * width)
        ops.norm(x, ctx.buffer("embedding", width), self._embedding_norm)
        ops.blend(both[:, :width], x)
        ops.norm(x, residual, self._state_norm)
        ops.blend(both[:, width:], x)
        return both


class EagleHead:
    """The head. Where its checkpoint has no embeddings or output matrix, it shares the model's."""

    def __init__(self, checkpoint: Checkpoint, loader: WeightLoader, spec: EagleSpec, target: Decoder) -> None:
        self.spec, decoder, count = spec, spec.decoder, len(spec.depths)
        parts = WeightScope(loader, decoder, "model." if "model.fc.weight" in loader else "")
        loader.skip("d2t", "t2d", "verifier_")  # the last two serve only in training
        can_share = decoder.width == target.spec.width

        self.embeddings, self.output = target.embeddings, target.output
        if "embed_tokens.weight" in parts or not can_share:
            self.embeddings = loader.embeddings(
                parts.stored_name("embed_tokens.weight"), decoder.vocabulary, decoder.width
            )
        if "lm_head.weight" in loader or not can_share or spec.draft_vocabulary < decoder.vocabulary:
            self.output = loader.head("lm_head.weight", spec.draft_vocabulary, decoder.width)
        self.token_ids = _token_ids(checkpoint, spec)

        self._state_norms = [parts.norm("input_norm", count * target.spec.width)] if spec.norm_before_fc else []
        if spec.fc_norm:
            weights = [parts.norm(f"fc_norm.{index}", target.spec.width).weight for index in range(count)]
            self._state_norms.append(Norm(torch.cat(weights), decoder.eps, group=target.spec.width))
        self._fuse = parts.projection(
            parts.rows("fc", decoder.width, count * target.spec.width), bias="fc.bias" in parts
        )

        first = parts.within("hidden_norm.weight", "midlayer", "layers.0")
        mixer = decoder.layers[0].mixer
        assert isinstance(mixer, AttentionSpec) and mixer.rope
        self._rope = mixer.rope
        # Configs name a Llama whatever the layer is, so its weights say what it has.
        mixer = replace(
            mixer,
            head_norms="self_attn.q_norm.weight" in first,
            qkv_bias="self_attn.q_proj.bias" in first,
            out_bias="self_attn.o_proj.bias" in first,
        )
        layer = replace(decoder.layers[0], mixer=mixer)
        self.layers: list[FirstLayer | Layer] = [FirstLayer(first, layer, spec.norm_before_residual)]
        if not first.prefix.endswith("midlayer."):
            self.layers += [Layer(parts / "layers" / index, layer, index) for index in range(1, len(decoder.layers))]
        self._norm = parts.norm("norm")
        self._frequencies = torch.tensor(self._rope.frequencies[0], dtype=torch.float32, device=loader.backend.device)

    def read(self, ctx: ForwardContext, fused: Tensor, states: Tensor) -> None:
        """Fuses the model's `states` [rows, depths * its width] into `fused` [rows, width], and caches the rows."""
        for norm in self._state_norms:
            ctx.ops.norm(states, states, norm)
        self._fuse(ctx, fused, states)
        ctx.ops.blend(residual := ctx.buffer("stream", fused.shape[1]), fused)
        self._fill_rotary(ctx)
        for layer in self.layers[:-1]:
            layer(ctx, residual, 1.0)
        self.layers[-1].write_cache(ctx, residual)

    def draft(self, ctx: ForwardContext, logits: Tensor) -> None:
        """Writes logits [rows, draft vocabulary], and turns the buffer "stream" into the next draft token's states."""
        ops, width = ctx.ops, self.spec.decoder.width
        residual = ctx.buffer("stream", width)
        self._fill_rotary(ctx)
        for layer in self.layers:
            layer(ctx, residual, 1.0)
        ops.norm(x := residual if self.spec.norm_output else ctx.buffer("normalized", width), residual, self._norm)
        for ids, matrix in self.output:
            ops.linear(logits[:, ids], x, matrix)

    def _fill_rotary(self, ctx: ForwardContext) -> None:
        rope = self._rope
        ctx.ops.rotary(ctx.buffer(rope, rope.width, precise=True), ctx.batch.positions, self._frequencies, rope.scale)


def _token_ids(checkpoint: Checkpoint, spec: EagleSpec) -> Sequence[int]:
    """The model's id of each token that the head drafts. `d2t` holds the difference from the head's own."""
    tensors, count = SafetensorsReader(checkpoint.name, checkpoint.weight_files()), spec.draft_vocabulary
    if "d2t" not in tensors and count == spec.decoder.vocabulary:
        return range(count)
    offsets = tensors.claim("d2t", (count,), ("I64", "I32"))().tolist()
    ids = [draft_id + offset for draft_id, offset in enumerate(offsets)]
    if not 0 <= min(ids) <= max(ids) < spec.decoder.vocabulary:
        raise ModelError(f"d2t of {checkpoint.name} names tokens that are not in the model's vocabulary")
    return ids
