"""The parts of a transformer layer. Each reads normalized rows and adds its result to the residual stream."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from treadle_engine.backends.base import Activation, Backend, Batch, Experts, Matrix
from treadle_engine.models.spec import AttentionSpec, MlpSpec, MoeSpec
from treadle_engine.weights.formats import MatrixFormat
from treadle_engine.weights.loader import Loader


class Workspace:
    """Buffers by name and width, made on first use and then fixed, so that every layer and step shares them."""

    def __init__(self, backend: Backend, most_rows: int) -> None:
        self.backend, self.most_rows = backend, most_rows
        self._buffers: dict[tuple[object, int], Tensor] = {}

    def get(self, name: object, rows: int, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self.backend.buffer(self.most_rows, width)
        return self._buffers[name, width][:rows]


class Attention:
    def __init__(self, loader: Loader, name: str, spec: AttentionSpec, width: int, eps: float) -> None:
        self.spec = spec
        queries, keys = spec.heads.queries * spec.heads.size, spec.heads.keys * spec.heads.size
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = loader.linear(projections, width, bias=spec.qkv_bias, delicate=True)
        self.out = loader.linear({f"{name}.o_proj": width}, queries, bias=spec.out_bias)
        self.norms = None
        if spec.head_norms:
            size = spec.heads.size
            self.norms = loader.norm(f"{name}.q_norm", size, eps), loader.norm(f"{name}.k_norm", size, eps)

    def __call__(self, space: Workspace, stream: Tensor, x: Tensor, scale: float, cache: Tensor, batch: Batch) -> None:
        ops, spec, heads = space.backend, self.spec, self.spec.heads
        qkv, mixed = space.get("qkv", len(x), heads.qkv_width), space.get("mixed", len(x), heads.queries * heads.size)
        rotary = space.get(spec.rope, len(x), heads.size) if spec.rope else None
        ops.linear(qkv, x, self.qkv)
        ops.rope(qkv, heads, cache, batch, rotary, self.norms)
        ops.attention(mixed, qkv, heads, cache, batch, spec.scale, spec.window)
        ops.linear(stream, mixed, self.out, scale=scale, accumulate=True)


@dataclass(frozen=True)
class Mlp:
    up: Matrix
    down: Matrix
    width: int
    activation: Activation

    @classmethod
    def gated(cls, loader: Loader, name: str, spec: MlpSpec, width: int) -> Mlp:
        halves = {f"{name}.gate_proj": spec.width, f"{name}.up_proj": spec.width}
        up = loader.linear(halves, width, gated=True, bias=spec.bias)
        down = loader.linear({f"{name}.down_proj": width}, spec.width, bias=spec.bias)
        return cls(up, down, spec.width, spec.activation)

    def __call__(self, space: Workspace, stream: Tensor, x: Tensor, scale: float = 1.0) -> None:
        hidden = space.get("hidden", len(x), self.width)
        space.backend.linear(hidden, x, self.up, self.activation)
        space.backend.linear(stream, hidden, self.down, scale=scale, accumulate=True)


class Moe:
    def __init__(self, loader: Loader, name: str, spec: MoeSpec, width: int) -> None:
        router = loader.first_of(f"{name}.router.layer.weight", f"{name}.router.weight")
        up = loader.first_of(f"{name}.input_linear.weight", f"{name}.experts.gate_up_proj")
        down = loader.first_of(f"{name}.output_linear.weight", f"{name}.experts.down_proj")
        self.experts = Experts(
            # Rounding the router's input would flip close choices, and the router is small.
            loader.matrix({router: (spec.experts, width)}, MatrixFormat("float32", spec.experts, width)),
            loader.experts(up, spec.experts, spec.width, width, gated=True),
            loader.experts(down, spec.experts, width, spec.width),
            spec.top_k,
            spec.activation,
        )

    def __call__(self, space: Workspace, stream: Tensor, x: Tensor, scale: float = 1.0) -> None:
        space.backend.moe(stream, x, self.experts, scale)
