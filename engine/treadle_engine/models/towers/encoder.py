"""The transformer layer of every encoder: vision and audio towers, Whisper and BERT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle_engine.backends.base import Activation, Heads, Matrix
from treadle_engine.models.layers.base import Mlp, Workspace
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows
from treadle_types.errors import ModelError

SLICE_WORK = 8 << 30  # multiply-adds between pauses: tens of milliseconds on a CPU
ACCELERATOR_SPEEDUP = 1024  # an accelerator would finish such a slice sooner than the next could be launched
ROW_TILE = 256  # with fewer rows than this, a product is bound by reading its weights


@dataclass(frozen=True)
class LayerNames:
    """Weight names within a layer. The defaults are those of CLIP and SigLIP."""

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    out: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)  # or a gate and an up
    down: str = "mlp.fc2"
    unbiased: tuple[str, ...] = ()  # those of the above that have no bias


@dataclass(frozen=True)
class EncoderSpec:
    """The sizes and options of an encoder's layers. `hidden` is the MLP's intermediate size."""

    names: LayerNames
    width: int
    heads: int
    hidden: int
    activation: Activation
    eps: float
    centred: bool = True  # LayerNorm, not RMSNorm
    post_norm: bool = False  # each norm follows its residual sum, as in BERT
    rounded: bool = False  # `slices` may compute attention with 8-bit products


def sequence_starts(lengths: Sequence[int]) -> Tensor:
    """For sequences packed end to end, the first row of each row's sequence."""
    counts = torch.tensor(lengths, dtype=torch.int64)
    return (counts.cumsum(0) - counts).repeat_interleave(counts).int()


def slice_work(workspace: Workspace) -> int:
    """The multiply-adds to run before yielding to other requests."""
    return SLICE_WORK * (ACCELERATOR_SPEEDUP if workspace.backend.overlaps else 1)


def row_blocks(workspace: Workspace, rows: int, weights: int) -> Iterator[slice]:
    """Divides the rows evenly, so that each block times a matrix of `weights` entries is about one slice of work."""
    count = max(1, min(round(rows * weights / slice_work(workspace)), rows // ROW_TILE))
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def attend(
    workspace: Workspace,
    attended: Tensor,
    qkv: Tensor,
    heads: Heads,
    scale: float,
    starts: Tensor,
    rounded: bool = False,
) -> Iterator[None]:
    """Attention grows with the square of a sequence, so a long one is taken a few heads at a time."""
    ops, rows, (count, _, size) = workspace.backend, len(qkv), heads
    pairs = rows**2 - 2 * int(starts.sum())
    if 2 * pairs * count * size <= slice_work(workspace):
        ops.encoder_attention(attended, qkv, heads, scale, starts, rounded)
        yield
        return
    max_heads = max(1, slice_work(workspace) // (2 * pairs * size))
    step = next(divisor for divisor in range(max_heads, 0, -1) if count % divisor == 0)
    step_qkv, out = workspace.get("some qkv", rows, 3 * step * size), workspace.get("some mixed", rows, step * size)
    for first in range(0, count * size, step * size):
        columns = slice(first, first + step * size)
        step_qkv.view(rows, 3, -1).copy_(qkv.view(rows, 3, -1)[..., columns])
        ops.encoder_attention(out, step_qkv, Heads(step, step, size), scale, starts, rounded)
        attended[:, columns] = out
        yield


class EncoderLayer:
    """Bidirectional self-attention and an MLP."""

    def __init__(self, loader: WeightLoader, name: str, spec: EncoderSpec) -> None:
        names, width = spec.names, spec.width
        if width % spec.heads:
            raise ModelError(f"an encoder of width {width} cannot have {spec.heads} heads")

        def linear(parts: Sequence[str], outputs: int, inputs: int, gated: bool = False) -> Matrix:
            biased = [f"{name}.{part}" for part in parts if part not in names.unbiased]
            return loader.linear({f"{name}.{part}": outputs for part in parts}, inputs, gated=gated, bias=biased)

        self.spec, self.heads = spec, Heads(spec.heads, spec.heads, width // spec.heads)
        self.attention_norm = loader.norm(f"{name}.{names.attention_norm}", width, spec.eps, centred=spec.centred)
        rows = 3 * width // len(names.qkv)
        # GGUF's mixes keep the values in a more precise type than the queries and keys.
        is_fused = loader.can_fuse([WeightRows.of(f"{name}.{part}", rows, width) for part in names.qkv])
        self.qkv = [linear(parts, rows, width) for parts in ([names.qkv] if is_fused else zip(names.qkv))]
        self.out = linear([names.out], width, width)
        self.mlp_norm = loader.norm(f"{name}.{names.mlp_norm}", width, spec.eps, centred=spec.centred)
        up = linear(names.up, spec.hidden, width, gated=len(names.up) == 2)
        self.mlp = Mlp(up, linear([names.down], width, spec.hidden), spec.hidden, spec.activation)

    def __call__(self, workspace: Workspace, residual: Tensor, starts: Tensor, rotary: Tensor | None = None) -> None:
        """Updates `residual` [rows, width] in place, by ops alone so it can be recorded. See `sequence_starts`."""
        attended = workspace.get("mixed", *residual.shape)
        qkv = workspace.get("qkv", len(residual), self.heads.qkv_width)
        self._project(workspace, qkv, residual, rotary)
        workspace.backend.encoder_attention(attended, qkv, self.heads, self.heads.size**-0.5, starts)
        self._combine(workspace, residual, attended)

    def slices(
        self, workspace: Workspace, residual: Tensor, starts: Tensor, rotary: Tensor | None = None
    ) -> Iterator[None]:
        """Like calling the layer, but yields after each slice of work."""
        (rows, width), spec = residual.shape, self.spec
        attended, qkv = workspace.get("mixed", rows, width), workspace.get("qkv", rows, self.heads.qkv_width)
        for block in row_blocks(workspace, rows, 3 * width**2):
            self._project(workspace, qkv[block], residual[block], None if rotary is None else rotary[block])
            yield
        yield from attend(workspace, attended, qkv, self.heads, self.heads.size**-0.5, starts, spec.rounded)
        for block in row_blocks(workspace, rows, width * (width + spec.hidden * (1 + len(spec.names.up)))):
            self._combine(workspace, residual[block], attended[block])
            yield

    def _project(self, workspace: Workspace, qkv: Tensor, residual: Tensor, rotary: Tensor | None) -> None:
        ops, x = workspace.backend, residual
        if not self.spec.post_norm:
            ops.norm(x := workspace.get("normalized", *residual.shape), residual, self.attention_norm)
        for matrix, out in zip(self.qkv, qkv.chunk(len(self.qkv), 1), strict=True):
            ops.linear(out, x, matrix)
        if rotary is not None:
            ops.rope(qkv, self.heads, None, None, rotary)

    def _combine(self, workspace: Workspace, residual: Tensor, attended: Tensor) -> None:
        ops, x = workspace.backend, workspace.get("normalized", *residual.shape)
        ops.linear(residual, attended, self.out, accumulate=True)
        if self.spec.post_norm:
            ops.norm(x, residual, self.attention_norm)
            self.mlp(workspace, x, x)
            ops.norm(residual, x, self.mlp_norm)
        else:
            ops.norm(x, residual, self.mlp_norm)
            self.mlp(workspace, residual, x)
