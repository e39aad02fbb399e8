"""The mixer that keeps a state of fixed size in place of a cache: gated delta networks and Mamba-2."""

from torch import Tensor

from treadle_engine.backends.base import Backend, Norm, Recurrence
from treadle_engine.models.layers.base import Pass
from treadle_engine.models.layers.parts import Parts, from_each
from treadle_engine.models.spec import RecurrentSpec
from treadle_engine.weights.rows import Rows


class Recurrent:
    def __init__(self, layer: Parts, spec: RecurrentSpec, index: int) -> None:
        self.spec, self.index = spec, index
        parts, heads = layer / ("linear_attn" if spec.delta else "mamba"), spec.value_heads
        keys, values = spec.key_heads * spec.key_size, heads * spec.value_size
        channels = list(range(2 * keys + values))
        if spec.delta:
            qkv, result_gates, gates = _delta_rows(parts, spec)
            weight, group = parts.vector("norm.weight", spec.value_size).repeat(heads), spec.value_size
        else:  # stored as the result's gates, then values, keys and queries, then the steps' gates
            channels = channels[values + keys :] + channels[values : values + keys] + channels[:values]
            total = values + len(channels) + heads
            picks = ([values + at for at in channels], range(values), range(total - heads, total))
            qkv, result_gates, gates = ([parts.rows("in_proj", total, picked=picked)] for picked in picks)
            weight, group = parts.vector("norm.weight", values), values // spec.key_heads
        self.qkv, self.result_gates = (parts.spread(rows, spec.bias) for (rows,) in (qkv, result_gates))
        self.gates = parts.projection(*gates, bias=spec.bias, delicate=True)
        self.taps = parts.vector("conv1d.weight", len(channels), 1, spec.taps)[channels, 0].T.contiguous()
        self.conv_bias = parts.vector("conv1d.bias", len(channels))[channels] if spec.conv_bias else None
        rates, skip = -parts.vector("A_log", heads).exp(), None if spec.delta else parts.vector("D", heads)
        self.rule = Recurrence(
            spec.key_heads, heads, spec.key_size, spec.value_size, rates, parts.vector("dt_bias", heads), skip
        )
        self.norm = Norm(weight, layer.spec.eps, group=group)
        self.out = parts.spread(parts.rows("out_proj", layer.spec.width, values), spec.bias)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        widths = ((self.spec.taps - 1) * self.qkv.rows, self.out.inputs * self.spec.key_size)
        return [ops.buffer(count, width, precise=True) for width in widths]

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, (recent, state) = step.ops, step.caches[self.index]
        raw, qkv = step.buffer("raw", self.qkv.rows), step.buffer("qkv", self.qkv.rows)
        mixed, result_gates = step.buffer("mixed", self.out.inputs), step.buffer("gates", self.out.inputs)
        gates = step.buffer("steps", self.gates.rows, precise=True)
        self.qkv(step, raw, x)
        self.result_gates(step, result_gates, x)
        self.gates(step, gates, x)
        ops.causal_conv(qkv, raw, self.taps, self.conv_bias, recent, step.batch)
        ops.scan(mixed, qkv, gates, self.rule, state, step.batch)
        if self.spec.delta:
            ops.norm(mixed, mixed, self.norm)
        ops.blend(mixed, mixed, result_gates, "silu")
        if not self.spec.delta:
            ops.norm(mixed, mixed, self.norm)
        self.out(step, out, mixed, scale, accumulate)


def _delta_rows(parts: Parts, spec: RecurrentSpec) -> tuple[list[Rows], list[Rows], list[Rows]]:
    groups, heads, key = spec.key_heads, spec.value_heads, spec.key_size
    values = heads * spec.value_size
    if "in_proj_qkv.weight" in parts:
        gates = [parts.rows("in_proj_a", heads), parts.rows("in_proj_b", heads)]
        return [parts.rows("in_proj_qkv", 2 * groups * key + values)], [parts.rows("in_proj_z", values)], gates
    # Qwen3-Next stores everything of one key head together.
    value, each = values // groups, heads // groups
    stride = 2 * key + 2 * value
    qkv = [
        row
        for start, size in ((0, key), (key, key), (2 * key, value))
        for row in from_each(groups, stride, start, size)
    ]
    return (
        [parts.rows("in_proj_qkvz", groups * stride, picked=qkv)],
        [parts.rows("in_proj_qkvz", groups * stride, picked=from_each(groups, stride, stride - value, value))],
        [
            parts.rows(
                "in_proj_ba",
                2 * heads,
                picked=from_each(groups, 2 * each, each, each) + from_each(groups, 2 * each, 0, each),
            )
        ],
    )
