"""Every op in plain torch and float32, on any device: the definition that other backends are tested against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from treadle_engine.backends.base import Activation, Batch, Experts, Heads, Norm, Shelf, Step
from treadle_engine.backends.sampling import Draw, Drawn
from treadle_engine.plan import PAGE_TOKENS
from treadle_engine.weights.formats import FLOAT_TYPES, MatrixFormat, Quantized, Weight
from treadle_engine.weights.quantize import rotate, rotated_values

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class PlainMatrix(NamedTuple):
    form: MatrixFormat
    weight: Weight
    bias: Tensor | None

    def apply(self, x: Tensor, activation: Activation = "none", expert: int = 0) -> Tensor:
        rows = slice(expert * self.form.rows, (expert + 1) * self.form.rows)
        if isinstance(self.weight, Quantized):
            x = rotate(x * self.weight.input_scale[: self.form.inputs])
            y = x @ rotated_values(self.weight, self.form, rows).T
        else:
            y = x @ self.weight[rows].float().T
        if self.bias is not None:
            y += self.bias[rows]
        activated = ACTIVATIONS[activation](y[:, : self.form.outputs])
        return activated * y[:, self.form.outputs :] if self.form.gated else activated


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def matrix(
        self, form: MatrixFormat, load: Callable[[], Weight], bias: Tensor | None = None, shelf: Shelf | None = None
    ) -> PlainMatrix:
        return PlainMatrix(form, load().to(self.device), bias)

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        shape = (pages, PAGE_TOKENS, 2 * heads.keys, heads.size)
        return torch.empty(shape, dtype=FLOAT_TYPES[dtype], device=self.device)

    def record(self, step: Step, most_rows: int) -> Step:
        return step

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0) -> None:
        out.copy_(table[ids].float() * scale)

    def norm(self, out: Tensor, x: Tensor, norm: Norm) -> None:
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        out.copy_(x if norm.bias is None else x + norm.bias)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: PlainMatrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        y = scale * matrix.apply(x, activation)
        out.copy_(out + y if accumulate else y)

    def moe(self, out: Tensor, x: Tensor, experts: Experts, scale: float = 1.0) -> None:
        logits, chosen = experts.router.apply(x).topk(experts.top_k)
        weights = logits.softmax(-1)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            y = experts.down.apply(experts.up.apply(x[rows], experts.activation, expert), expert=expert)
            out.index_add_(0, rows, scale * weights[rows, ranks, None] * y)

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        angles = positions.to(self.device)[:, None] * frequencies
        out.copy_(torch.cat([angles.cos(), angles.sin()], -1) * scale)

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        by_head = qkv.unflatten(1, (-1, heads.size))
        for which, x in enumerate(_split(qkv, heads)[:2]):
            if norms:
                self.norm(x, x, norms[which])
            if rotary is not None:
                (cos, sin), (a, b) = rotary[:, None].chunk(2, -1), x.chunk(2, -1)
                x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
        pages = batch.pages[batch.tables + batch.positions // PAGE_TOKENS]
        cache[pages, batch.positions % PAGE_TOKENS] = by_head[:, heads.queries :].to(cache.dtype)

    def attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, scale: float, window: int = 0
    ) -> None:
        queries = _split(qkv, heads)[0]
        for table in set(batch.tables.tolist()):
            rows = batch.tables == table
            known = torch.arange(int(batch.positions[rows].max()) + 1)
            keys, values = cache[batch.pages[table + known // PAGE_TOKENS], known % PAGE_TOKENS].float().chunk(2, 1)
            behind = batch.positions[rows, None] - known
            visible = (behind >= 0) & (behind < (window or len(known)))
            out[rows] = _attend(queries[rows], keys, values, scale, visible.to(self.device))

    def encoder_attention(self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, length: int) -> None:
        for first in range(0, len(qkv), length):
            queries, keys, values = _split(qkv[first : first + length], heads)
            out[first : first + length] = _attend(queries, keys, values, scale, None)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
        return [_draw(_edited(row, draw), draw) for row, draw in zip(logits.cpu(), draws, strict=True)]


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return torch.unflatten(qkv, 1, (-1, heads.size)).tensor_split([heads.queries, heads.queries + heads.keys], 1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


def _edited(logits: Tensor, draw: Draw) -> Tensor:
    repeated = torch.tensor(draw.repeated, dtype=torch.long)
    seen = logits[repeated]
    logits[repeated] = torch.where(seen < 0, seen * draw.repetition_penalty, seen / draw.repetition_penalty)
    logits.index_add_(0, torch.tensor(draw.bias_ids, dtype=torch.long), torch.tensor(draw.bias, dtype=logits.dtype))
    if draw.mask is not None:
        tokens = torch.arange(len(logits))
        logits[(torch.tensor(draw.mask)[tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    return logits.double()


def _draw(logits: Tensor, draw: Draw) -> Drawn:
    if not logits.max().isfinite():
        return Drawn(-1, 0.0)
    if draw.temperature == 0:
        token = int(logits.argmax())
    else:
        weights = ((logits - logits.max()) / draw.temperature).exp()
        if 0 < draw.top_k < len(weights):
            weights[logits < logits.topk(draw.top_k).values[-1]] = 0
        if draw.top_p < 1:
            ranked = weights.sort(descending=True).values
            weights[weights < ranked[(ranked.cumsum(0) < draw.top_p * ranked.sum()).sum()]] = 0
        weights[weights < draw.min_p] = 0
        reached = weights.cumsum(0)
        token = int((reached <= draw.uniform * reached[-1]).sum())
    return Drawn(token, 0.0 if draw.mask is None else float(logits.softmax(0)[token]))
