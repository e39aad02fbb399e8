"""Feed-forward blocks: one MLP, or a mixture of them."""

import torch
from torch import Tensor

from treadle_engine.backends.base import Experts, Matrix, Norm
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.parallel_experts import ExpertParallelMoe
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.spec import MlpSpec, MoeSpec
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.sharding.split import scale_range
from treadle_engine.weights.rows import WeightRows


class GatedMlp:
    """down(activation(gate(x)) * up(x)), with the gate and up projections fused."""

    def __init__(self, layer: WeightScope, spec: MlpSpec) -> None:
        self.spec = spec
        if "shared_mlp.input_linear.weight" in layer:
            parts, fused, down = layer / "shared_mlp", "input_linear", "output_linear"
        else:
            parts = layer.within("down_proj.weight", "mlp", "mlp.shared_experts", "mlp.shared_expert")
            fused, down = "gate_up_proj", "down_proj"
        local_columns = layer.split.columns(spec.width)
        halves = [parts.rows(half, spec.width).only(local_columns) for half in ("gate_proj", "up_proj")]
        if f"{fused}.weight" in parts:
            order = [*range(0, 2 * spec.width, 2), *range(1, 2 * spec.width, 2)] if spec.alternating else None
            both = parts.rows(fused, 2 * spec.width, picked=order)
            halves = [both.only(local_columns, scale_range(local_columns, 1, spec.width))]
        self.up = parts.projection(*halves, gated=True, bias=spec.bias)
        self.down = parts.row_parallel(parts.rows(down, layer.spec.width, spec.width), local_columns, spec.bias)

    def __call__(
        self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool, gate: Tensor | None = None
    ) -> None:
        hidden = ctx.buffer("hidden", self.down.inputs)
        self.up(ctx, hidden, x, activation=self.spec.activation)
        if gate is not None:
            ctx.ops.blend(hidden, hidden, gate, "sigmoid")
        self.down(ctx, out, hidden, scale, accumulate)


class PlainMlp:
    """down(activation(up(x)))"""

    def __init__(self, layer: WeightScope, spec: MlpSpec) -> None:
        self.spec, parts, columns = spec, layer / "mlp", layer.split.columns(spec.width)
        self.up = parts.projection(parts.rows("up_proj", spec.width).only(columns), bias=spec.bias)
        self.down = parts.row_parallel(parts.rows("down_proj", layer.spec.width, spec.width), columns, spec.bias)

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        hidden = ctx.buffer("hidden", self.down.inputs)
        if self.up in ctx.adapters:  # the activation must follow the sum, and `blend` applies one only to a gate
            self.up(ctx, hidden, x)
            ctx.ops.blend(hidden, ctx.buffer("ones", self.down.inputs).fill_(1), hidden, self.spec.activation)
        else:
            self.up(ctx, hidden, x, activation=self.spec.activation)
        self.down(ctx, out, hidden, scale, accumulate)


class Moe:
    """A mixture of experts: a router, the routed experts, and perhaps a shared one."""

    def __init__(self, layer: WeightScope, spec: MoeSpec) -> None:
        self.spec, loader, width = spec, layer.loader, layer.spec.width
        routers = (
            "mlp.gate",
            "mlp.router",
            "router.proj",
            *(f"block_sparse_moe.{name}" for name in ("gate", "router", "router.layer")),
        )
        router = layer.within("weight", *routers)
        routing = spec.routing
        if spec.choice_bias:
            owner = layer.within("e_score_correction_bias", *routers, "mlp")
            routing = routing._replace(bias=owner.vector("e_score_correction_bias", spec.experts))
        if "router.per_expert_scale" in layer:
            routing = routing._replace(scales=layer.vector("router.per_expert_scale", spec.experts))
        # Rounding the router's input would flip close choices, and the router is small.
        logits = loader.computed(
            router.prefix,
            MatrixFormat("float32", spec.experts, width),
            lambda: loader.floats(WeightRows(f"{router.prefix}weight", (spec.experts, width))),
            router.vector("bias", spec.experts) if spec.bias else None,
        )
        module = router.prefix.removeprefix(layer.prefix).partition(".")[0]
        self.local_experts, columns = layer.split.experts(spec.experts, spec.width)
        up, down = _experts(layer if module == "router" else layer / module, spec, self.local_experts, columns)
        self.experts = Experts(logits, up, down, spec.top_k, spec.activation, routing)
        # Tokens routed to each local expert.
        self.counts = torch.zeros(len(self.local_experts), dtype=torch.int64, device=loader.backend.device)
        self.group = layer.split.group if layer.split.ranks > 1 else None
        self.parallel = None
        if layer.split.expert_parallel:
            self.parallel = ExpertParallelMoe(loader.backend, layer.split, self.experts, spec.experts, self.counts)
        self.shared = GatedMlp(layer, spec.shared) if spec.shared else None
        self.shared_gate = (
            layer.projection(layer.rows("mlp.shared_expert_gate", 1), sensitive=True) if spec.shared_gate else None
        )

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        assert accumulate
        self.mix(ctx, out, x, scale * self.spec.scale)
        gate = None
        if self.shared_gate:
            self.shared_gate(ctx, gate := ctx.buffer("shared gate", 1), x)
        if self.shared:
            self.shared(ctx, out, x, scale, True, gate)

    def mix(
        self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, router_input: Tensor | None = None
    ) -> None:
        """Adds the routed experts' output to `out` [rows, width]."""
        if self.parallel:
            self.parallel(ctx, out, x, scale, router_input)
        elif self.group:  # each rank holds a slice of every expert, and all route alike
            partial = ctx.buffer("partial", x.shape[1])
            ctx.ops.blend(partial, ctx.buffer("zeros", x.shape[1]))
            ctx.ops.moe(partial, x, self.experts, scale, router_input, self.counts)
            self.group.all_reduce(out, partial, accumulate=True)
        else:
            ctx.ops.moe(out, x, self.experts, scale, router_input, self.counts)


class SandwichedMoe(Moe):
    """Gemma 4's mixture: the shared MLP, the router and the experts each have their own norms."""

    def __init__(self, layer: WeightScope, spec: MoeSpec) -> None:
        super().__init__(layer, spec)
        width = layer.spec.width
        self.router_norm = Norm(layer.vector("router.scale", width) * width**-0.5, layer.spec.eps)
        self.before, self.after = layer.norm("pre_feedforward_layernorm_2"), layer.norm("post_feedforward_layernorm_2")
        self.after_shared = layer.norm("post_feedforward_layernorm_1")

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        assert self.shared and not accumulate
        ops = ctx.ops
        residual, routed, mixed = (ctx.buffer(name, x.shape[1]) for name in ("stream", "routed", "mixture"))
        self.shared(ctx, out, x, scale, False)
        ops.norm(out, out, self.after_shared)
        ops.norm(routed, residual, self.router_norm)
        ops.norm(x, residual, self.before)
        ops.blend(mixed, routed, scale=0.0)
        self.mix(ctx, mixed, x, scale, routed)
        ops.norm(out, mixed, self.after, accumulate=True)


def _experts(parts: WeightScope, spec: MoeSpec, local_experts: range, columns: range) -> tuple[Matrix, Matrix]:
    """Loads the up and down matrices of these experts, whether stored one by one, stacked, or stacked transposed."""
    loader, count, width, inner = parts.loader, spec.experts, parts.spec.width, spec.width
    up_name = loader.first_of(f"{parts.prefix}experts.gate_up_proj", f"{parts.prefix}input_linear.weight")
    down_name = loader.first_of(f"{parts.prefix}experts.down_proj", f"{parts.prefix}output_linear.weight")
    up_bias = down_bias = None
    if up_name in loader:
        shapes = {up_name: (count, 2 * inner, width), down_name: (count, width, inner)}
        flipped = {name: (count, inputs, outputs) for name, (_, outputs, inputs) in shapes.items()}
        transposed = all(loader.shape(name) == shape for name, shape in flipped.items())
        order = [*range(0, 2 * inner, 2), *range(1, 2 * inner, 2)] if spec.alternating else None
        up, down = (
            WeightRows(name, (flipped if transposed else shapes)[name], picked, transposed).with_experts(local_experts)
            for name, picked in ((up_name, order), (down_name, None))
        )
        ups, downs = [up.only(columns, scale_range(columns, 1, inner))], [down.with_columns(columns)]
        if spec.bias:
            up_bias = ups[0].select_rows(loader.vector(f"{up_name}_bias", count, 2 * inner).flatten())
        if spec.bias and columns.start == 0:  # of the ranks that share an expert, one adds it
            down_bias = down.select_rows(loader.vector(f"{down_name}_bias", count, width).flatten())
    else:
        *halves, last = ("w1", "w3", "w2") if "experts.0.w1.weight" in parts else ("gate_proj", "up_proj", "down_proj")
        ups = [
            parts.rows(f"experts.{expert}.{half}", inner).only(columns) for expert in local_experts for half in halves
        ]
        downs = [parts.rows(f"experts.{expert}.{last}", width, inner).with_columns(columns) for expert in local_experts]
        up_bias, down_bias = loader.biases(ups, spec.bias), loader.biases(downs, spec.bias and columns.start == 0)
    return (
        loader.matrix(ups, MatrixFormat(loader.number, len(columns), width, True, len(local_experts)), up_bias),
        loader.matrix(downs, MatrixFormat(loader.number, width, len(columns), False, len(local_experts)), down_bias),
    )
