"""Feed-forward blocks: one gated MLP, or a mixture of them."""

import torch
from torch import Tensor

from treadle_engine.backends.base import Experts, Matrix, Norm
from treadle_engine.models.layers.base import Pass
from treadle_engine.models.layers.parallel_experts import SlicedExperts, WholeExperts
from treadle_engine.models.layers.parts import Parts
from treadle_engine.models.spec import MlpSpec, MoeSpec
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.sharding.split import spanning
from treadle_engine.weights.rows import Rows


class GatedMlp:
    def __init__(self, layer: Parts, spec: MlpSpec) -> None:
        self.spec = spec
        if "shared_mlp.input_linear.weight" in layer:
            parts, fused, down = layer / "shared_mlp", "input_linear", "output_linear"
        else:
            parts = layer.within("down_proj.weight", "mlp", "mlp.shared_experts", "mlp.shared_expert")
            fused, down = "gate_up_proj", "down_proj"
        own = layer.split.columns(spec.width)
        halves = [parts.rows(half, spec.width).only(own) for half in ("gate_proj", "up_proj")]
        if f"{fused}.weight" in parts:
            halves = [parts.rows(fused, 2 * spec.width).only(own, spanning(own, 1, spec.width))]
        self.up = parts.projection(*halves, gated=True, bias=spec.bias)
        self.down = parts.summed(parts.rows(down, layer.spec.width, spec.width), own, spec.bias)

    def __call__(
        self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool, gate: Tensor | None = None
    ) -> None:
        hidden = step.buffer("hidden", self.down.inputs)
        self.up(step, hidden, x, activation=self.spec.activation)
        if gate is not None:
            step.ops.blend(hidden, hidden, gate, "sigmoid")
        self.down(step, out, hidden, scale, accumulate)


class Moe:
    def __init__(self, layer: Parts, spec: MoeSpec) -> None:
        self.spec, loader, width = spec, layer.loader, layer.spec.width
        routers = (
            "mlp.gate",
            "mlp.router",
            "router.proj",
            *(f"block_sparse_moe.{name}" for name in ("gate", "router", "router.layer")),
        )
        router = layer.within("weight", *routers)
        routing = spec.routing
        if routing.sigmoid:
            routing = routing._replace(bias=router.vector("e_score_correction_bias", spec.experts))
        if "router.per_expert_scale" in layer:
            routing = routing._replace(scales=layer.vector("router.per_expert_scale", spec.experts))
        # Rounding the router's input would flip close choices, and the router is small.
        logits = loader.computed(
            router.prefix,
            MatrixFormat("float32", spec.experts, width),
            lambda: loader.floats(Rows(f"{router.prefix}weight", (spec.experts, width))),
            router.vector("bias", spec.experts) if spec.bias else None,
        )
        home = router.prefix.removeprefix(layer.prefix).partition(".")[0]
        self.held, columns = layer.split.experts(spec.experts, spec.width)
        up, down = _experts(layer if home == "router" else layer / home, spec, self.held, columns)
        self.experts = Experts(logits, up, down, spec.top_k, spec.activation, routing)
        self.counts = torch.zeros(len(self.held), dtype=torch.int64, device=loader.backend.device)
        self.across: SlicedExperts | WholeExperts | None = None
        if layer.split.whole_experts:
            self.across = WholeExperts(loader.backend, layer.split, self.experts, spec.experts, self.counts)
        elif layer.split.ranks > 1 and layer.split.group:
            self.across = SlicedExperts(layer.split.group, self.experts, self.counts)
        self.shared = GatedMlp(layer, spec.shared) if spec.shared else None
        self.shared_gate = (
            layer.projection(layer.rows("mlp.shared_expert_gate", 1), delicate=True) if spec.shared_gate else None
        )

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        assert accumulate
        self.mix(step, out, x, scale * self.spec.scale)
        gate = None
        if self.shared_gate:
            self.shared_gate(step, gate := step.buffer("shared gate", 1), x)
        if self.shared:
            self.shared(step, out, x, scale, True, gate)

    def mix(self, step: Pass, out: Tensor, x: Tensor, scale: float, router_input: Tensor | None = None) -> None:
        if self.across:
            self.across(step, out, x, scale, router_input)
        else:
            step.ops.moe(out, x, self.experts, scale, router_input, self.counts)


class SandwichedMoe(Moe):
    """Gemma 4's: the shared MLP, the router and the experts each normalize the stream, and both results are too."""

    def __init__(self, layer: Parts, spec: MoeSpec) -> None:
        super().__init__(layer, spec)
        width = layer.spec.width
        self.router_norm = Norm(layer.vector("router.scale", width) * width**-0.5, layer.spec.eps)
        self.before, self.after = layer.norm("pre_feedforward_layernorm_2"), layer.norm("post_feedforward_layernorm_2")
        self.after_shared = layer.norm("post_feedforward_layernorm_1")

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        assert self.shared and not accumulate
        ops, (stream, routed, mixed) = (
            step.ops,
            (step.buffer(name, x.shape[1]) for name in ("stream", "routed", "mixture")),
        )
        self.shared(step, out, x, scale, False)
        ops.norm(out, out, self.after_shared)
        ops.norm(routed, stream, self.router_norm)
        ops.norm(x, stream, self.before)
        ops.blend(mixed, routed, scale=0.0)
        self.mix(step, mixed, x, scale, routed)
        ops.norm(out, mixed, self.after, accumulate=True)


def _experts(parts: Parts, spec: MoeSpec, held: range, columns: range) -> tuple[Matrix, Matrix]:
    """Published checkpoints keep experts apart or stacked, and stacks either way round."""
    loader, count, width, inner = parts.loader, spec.experts, parts.spec.width, spec.width
    up_name = loader.first_of(f"{parts.prefix}experts.gate_up_proj", f"{parts.prefix}input_linear.weight")
    down_name = loader.first_of(f"{parts.prefix}experts.down_proj", f"{parts.prefix}output_linear.weight")
    up_bias = down_bias = None
    if up_name in loader:
        shapes = {up_name: (count, 2 * inner, width), down_name: (count, width, inner)}
        flipped = {name: (count, inputs, outputs) for name, (_, outputs, inputs) in shapes.items()}
        transposed = all(loader.shape(name) == shape for name, shape in flipped.items())
        order = [*range(0, 2 * inner, 2), *range(1, 2 * inner, 2)] if spec.interleaved else None
        up, down = (
            Rows(name, (flipped if transposed else shapes)[name], picked, transposed).only_experts(held)
            for name, picked in ((up_name, order), (down_name, None))
        )
        ups, downs = [up.only(columns, spanning(columns, 1, inner))], [down.only_columns(columns)]
        if spec.bias:
            up_bias = ups[0].pick_entries(loader.vector(f"{up_name}_bias", count, 2 * inner).flatten())
        if spec.bias and columns.start == 0:  # of the ranks that share an expert, one adds it
            down_bias = down.pick_entries(loader.vector(f"{down_name}_bias", count, width).flatten())
    else:
        *halves, last = ("w1", "w3", "w2") if "experts.0.w1.weight" in parts else ("gate_proj", "up_proj", "down_proj")
        ups = [parts.rows(f"experts.{expert}.{half}", inner).only(columns) for expert in held for half in halves]
        downs = [parts.rows(f"experts.{expert}.{last}", width, inner).only_columns(columns) for expert in held]
    return (
        loader.matrix(ups, MatrixFormat(loader.number, len(columns), width, True, len(held)), up_bias),
        loader.matrix(downs, MatrixFormat(loader.number, width, len(columns), False, len(held)), down_bias),
    )
