"""Mamba-1's mixer: a convolution, and then a selective scan with a decay for each channel and state."""

from torch import Tensor

from treadle_engine.backends.base import Backend, ChannelRecurrence
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.spec import MambaSpec


class Mamba:
    """In the paper's terms the keys are B, the queries C, and the softplus of the gates is delta."""

    def __init__(self, layer: WeightScope, spec: MambaSpec, index: int) -> None:
        parts, channels, self.index = layer / "mamba", spec.channels, index
        self.values, self.output_gates = (
            parts.column_parallel(parts.rows("in_proj", 2 * channels, picked=range(start, start + channels)), spec.bias)
            for start in (0, channels)
        )
        self.taps = parts.vector("conv1d.weight", channels, 1, spec.taps)[:, 0].T.contiguous()  # [taps, channels]
        self.conv_bias = parts.vector("conv1d.bias", channels) if spec.conv_bias else None
        # `x_proj` gives the gates at a low rank, then the keys, then the queries.
        sizes, start = {"dt": spec.step_rank, "b": spec.state_size, "c": spec.state_size}, 0
        self.selections = []
        for name, size in sizes.items():
            rows = parts.rows("x_proj", sum(sizes.values()), channels, range(start, start := start + size))
            norm = parts.norm(f"{name}_layernorm", size) if spec.inner_norms else None
            self.selections.append((name, parts.projection(rows, sensitive=True), norm))
        self.gates = parts.projection(parts.rows("dt_proj", channels, spec.step_rank), bias=True, sensitive=True)
        rates = -parts.vector("A_log", channels, spec.state_size).exp()
        self.rule = ChannelRecurrence(rates.T.contiguous(), parts.vector("D", channels))
        self.out = parts.column_parallel(parts.rows("out_proj", layer.spec.width, channels), spec.bias)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        """The convolution's state [count, (taps - 1) * channels], and the scan's [count, state size * channels]."""
        return [ops.buffer(count, like.numel(), precise=True) for like in (self.taps[1:], self.rule.rates)]

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, channels, (conv_state, state) = ctx.ops, self.out.inputs, ctx.caches[self.index]
        raw, values, scanned = (ctx.buffer(name, channels) for name in ("raw", "qkv", "mixed"))
        self.values(ctx, raw, x)
        ops.causal_conv(values, raw, self.taps, self.conv_bias, conv_state, ctx.batch)
        selected = []
        for name, projection, norm in self.selections:
            selected.append(part := ctx.buffer(name, projection.rows))
            projection(ctx, part, values)
            if norm:
                ops.norm(part, part, norm)
        low_rank_gates, keys, queries = selected
        self.gates(ctx, gates := ctx.buffer("steps", channels, precise=True), low_rank_gates)
        ops.channel_scan(scanned, queries, keys, values, gates, self.rule, state, ctx.batch)
        self.output_gates(ctx, output_gates := ctx.buffer("gates", channels), x)
        ops.blend(scanned, scanned, output_gates, "silu")
        self.out(ctx, out, scanned, scale, accumulate)
