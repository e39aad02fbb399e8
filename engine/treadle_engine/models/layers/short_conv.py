"""LFM2's mixer: a convolution over the last few tokens, between two gates."""

from torch import Tensor

from treadle_engine.backends.base import Backend
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.spec import ShortConvSpec


class ShortConv:
    """out_proj(output gates * convolution(input gates * values)), with no activation anywhere."""

    def __init__(self, layer: WeightScope, spec: ShortConvSpec, index: int) -> None:
        parts, width, self.index = layer / "conv", layer.spec.width, index
        self.projection = parts.column_parallel(parts.rows("in_proj", 3 * width), spec.bias)
        self.taps = parts.vector("conv.weight", width, 1, spec.taps)[:, 0].T.contiguous()  # [kernel size, width]
        self.bias = parts.vector("conv.bias", width) if spec.bias else None
        self.out = parts.column_parallel(parts.rows("out_proj", width), spec.bias)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        """The convolution's earlier inputs [count, (taps - 1) * width]."""
        return [ops.buffer(count, self.taps[1:].numel(), precise=True)]

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, width, (state,) = ctx.ops, x.shape[1], ctx.caches[self.index]
        projected, gated, mixed = ctx.buffer("qkv", 3 * width), ctx.buffer("raw", width), ctx.buffer("mixed", width)
        self.projection(ctx, projected, x)
        input_gates, output_gates, values = projected.split(width, 1)
        ops.blend(gated, values, input_gates)
        ops.causal_conv(mixed, gated, self.taps, self.bias, state, ctx.batch, silu=False)
        ops.blend(mixed, mixed, output_gates)
        self.out(ctx, out, mixed, scale, accumulate)
