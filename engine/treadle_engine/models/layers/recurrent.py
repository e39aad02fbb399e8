"""The mixer that keeps a state of fixed size in place of a cache: gated delta networks and Mamba-2."""

from torch import Tensor

from treadle_engine.backends.base import Backend, Norm, Recurrence
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.parts import WeightScope, strided_rows
from treadle_engine.models.spec import RecurrentSpec
from treadle_engine.weights.rows import WeightRows


class Recurrent:
    """A gated delta network or Mamba-2 layer, over all heads."""

    def __init__(self, layer: WeightScope, spec: RecurrentSpec, index: int) -> None:
        self.spec, self.index = spec, index
        parts, heads = layer / ("linear_attn" if spec.delta else "mamba"), spec.value_heads
        keys, values = spec.key_heads * spec.key_size, heads * spec.value_size
        channels = list(range(2 * keys + values))
        if spec.delta:
            qkv, output_gates, *gates = _delta_rows(parts, spec)
            weight, group = parts.vector("norm.weight", spec.value_size).repeat(heads), spec.value_size
        else:  # stored as the result's gates, then values, keys and queries, then the steps' gates
            channels = channels[values + keys :] + channels[values : values + keys] + channels[:values]
            total = values + len(channels) + heads
            picks = ([values + channel for channel in channels], range(values), range(total - heads, total))
            qkv, output_gates, *gates = (parts.rows("in_proj", total, picked=picked) for picked in picks)
            weight, group = parts.vector("norm.weight", values), values // spec.key_heads
        self.qkv, self.output_gates = (parts.column_parallel(rows, spec.bias) for rows in (qkv, output_gates))
        self.gates = parts.projection(*gates, bias=spec.bias, sensitive=True)
        # [kernel size, channels].
        self.taps = parts.vector("conv1d.weight", len(channels), 1, spec.taps)[channels, 0].T.contiguous()
        self.conv_bias = parts.vector("conv1d.bias", len(channels))[channels] if spec.conv_bias else None
        rates, skip = -parts.vector("A_log", heads).exp(), None if spec.delta else parts.vector("D", heads)
        self.rule = Recurrence(
            spec.key_heads, heads, spec.key_size, spec.value_size, rates, parts.vector("dt_bias", heads), skip
        )
        self.norm = Norm(weight, layer.spec.eps, group=group)
        self.out = parts.column_parallel(parts.rows("out_proj", layer.spec.width, values), spec.bias)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        """The convolution's state [count, (taps - 1) * channels], and the scan's [count, values * key_size]."""
        widths = ((self.spec.taps - 1) * self.qkv.rows, self.out.inputs * self.spec.key_size)
        return [ops.buffer(count, width, precise=True) for width in widths]

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, (conv_state, state) = ctx.ops, ctx.caches[self.index]
        conv_input, qkv = ctx.buffer("raw", self.qkv.rows), ctx.buffer("qkv", self.qkv.rows)
        scanned, output_gates = ctx.buffer("mixed", self.out.inputs), ctx.buffer("gates", self.out.inputs)
        gates = ctx.buffer("steps", self.gates.rows, precise=True)
        self.qkv(ctx, conv_input, x)
        self.output_gates(ctx, output_gates, x)
        self.gates(ctx, gates, x)
        ops.causal_conv(qkv, conv_input, self.taps, self.conv_bias, conv_state, ctx.batch)
        ops.scan(scanned, qkv, gates, self.rule, state, ctx.batch)
        if self.spec.delta:
            ops.norm(scanned, scanned, self.norm)
        ops.blend(scanned, scanned, output_gates, "silu")
        if not self.spec.delta:
            ops.norm(scanned, scanned, self.norm)
        self.out(ctx, out, scanned, scale, accumulate)


def _delta_rows(parts: WeightScope, spec: RecurrentSpec) -> tuple[WeightRows, ...]:
    """The stored rows of the qkv projection, of the output gates, and of the decay and update gates."""
    groups, heads, key = spec.key_heads, spec.value_heads, spec.key_size
    values = heads * spec.value_size
    if "in_proj_qkv.weight" in parts:
        gates = [parts.rows("in_proj_a", heads), parts.rows("in_proj_b", heads)]
        return parts.rows("in_proj_qkv", 2 * groups * key + values), parts.rows("in_proj_z", values), *gates
    # Qwen3-Next stores everything of one key head together.
    value, repeats = values // groups, heads // groups
    stride = 2 * key + 2 * value
    blocks = (0, key), (key, key), (2 * key, value)  # the start and size of its queries, keys and values
    qkv = [row for start, size in blocks for row in strided_rows(groups, stride, start, size)]
    decays, updates = (strided_rows(groups, 2 * repeats, start, repeats) for start in (repeats, 0))
    return (
        parts.rows("in_proj_qkvz", groups * stride, picked=qkv),
        parts.rows("in_proj_qkvz", groups * stride, picked=strided_rows(groups, stride, stride - value, value)),
        parts.rows("in_proj_ba", 2 * heads, picked=decays + updates),
    )
