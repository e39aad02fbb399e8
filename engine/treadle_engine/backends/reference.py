"""Every op in plain torch and float32, on any device: the definition that other backends are tested against."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from treadle_engine.backends.base import (
    CLAMP_LIMITS,
    Activation,
    Batch,
    BlockSparsity,
    ChannelRecurrence,
    Experts,
    Heads,
    Latent,
    LatentWeights,
    Norm,
    PackCache,
    Recurrence,
    Routing,
    Step,
    UpProjections,
)
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.quantization.formats import (
    BYTE_TYPES,
    FLOAT_TYPES,
    CodedMatrix,
    MatrixFormat,
    QuantizedMatrix,
    Weight,
)
from treadle_engine.quantization.quantize import rotate, rotated_values
from treadle_engine.scheduling.plan import PAGE_TOKENS

PIECE = 1 << 25  # weights widened at once; a whole head in float32 would take gigabytes
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "clamped_silu": lambda x: ACTIVATIONS["quick_gelu"](x.clamp(max=CLAMP_LIMITS["clamped_silu"])),
    "gegelu": lambda x: ACTIVATIONS["quick_gelu"](x.clamp(max=CLAMP_LIMITS["gegelu"])),
}


def _gated(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    limit = CLAMP_LIMITS.get(activation)
    return ACTIVATIONS[activation](gates) * (ups.clamp(-limit, limit) + 1 if limit else ups)


class PlainMatrix(NamedTuple):
    """A weight as the reference backend keeps it: as it was loaded, with no packing."""

    form: MatrixFormat
    weight: Weight
    bias: Tensor | None

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        if isinstance(self.weight, QuantizedMatrix):
            x = rotate(x * self.weight.input_scale[: self.form.inputs])
        elif isinstance(self.weight, CodedMatrix) and self.weight.order is not None:
            x = x[:, self.weight.order[expert]]
        first, end, step = expert * self.form.rows, (expert + 1) * self.form.rows, -(-PIECE // self.form.inputs)
        blocks = (slice(start, min(start + step, end)) for start in range(first, end, step))
        y = torch.cat([x @ self._values(block).T for block in blocks], 1)
        return y if self.bias is None else y + self.bias[first:end]

    def _values(self, rows: slice) -> Tensor:
        if isinstance(self.weight, QuantizedMatrix):
            return rotated_values(self.weight, self.form, rows)
        if isinstance(self.weight, CodedMatrix):
            assert self.form.coding
            return self.weight.values(self.form.coding, rows)
        return self.weight[rows].float()

    def apply(self, x: Tensor, activation: Activation = "none", expert: int = 0) -> Tensor:
        y = self.product(x, expert)
        if not self.form.gated:
            return ACTIVATIONS[activation](y)
        return _gated(y[:, : self.form.outputs], y[:, self.form.outputs :], activation)


class ReferenceBackend:
    """A slow `Backend` that runs wherever torch does. `Backend` documents the ops."""

    name = "reference"
    overlaps = False

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def resolve_dtype(self, requested: str, stored: str) -> str:
        return stored if requested == "auto" else requested

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def matrix(
        self,
        form: MatrixFormat,
        load: Callable[[], Weight],
        bias: Tensor | None = None,
        pack_cache: PackCache | None = None,
    ) -> PlainMatrix:
        return PlainMatrix(form, load().to(self.device), bias)

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        return self._cache(pages, [heads.size] * 2 * heads.keys, dtype)

    def latent_cache(self, pages: int, latent: Latent, dtype: str) -> Tensor:
        return self._cache(pages, [latent.rank, latent.rope_dim], dtype)

    def record(self, step: Step, max_rows: int) -> Step:
        return step

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        _store(out, table[ids].float() * scale, accumulate)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, accumulate: bool = False) -> None:
        x = torch.unflatten(x, -1, (-1, norm.group or x.shape[-1]))
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        x = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2) * norm.weight
        _store(out, x if norm.bias is None else x + norm.bias, accumulate)

    def blend(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        _store(out, scale * (x if gate is None else _gated(gate, x, activation)), accumulate)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: PlainMatrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        is_split = out.shape[1] != matrix.form.outputs
        _store(out, scale * (matrix.product(x) if is_split else matrix.apply(x, activation)), accumulate)

    def linear_by_head(self, out: Tensor, x: Tensor, matrix: PlainMatrix) -> None:
        shares = x.split(matrix.form.inputs, 1)
        out.copy_(torch.cat([matrix.apply(share, expert=head) for head, share in enumerate(shares)], 1))

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Experts,
        scale: float = 1.0,
        router_input: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> None:
        logits = experts.router.apply(x if router_input is None else router_input)
        chosen, weights = route(logits, experts.top_k, experts.routing)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            y = experts.down.apply(experts.up.apply(x[rows], experts.activation, expert), expert=expert)
            out.index_add_(0, rows, scale * weights[rows, ranks, None] * y)
            if counts is not None:
                counts[expert] += len(rows)

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        angles = positions.to(self.device)[..., None] * frequencies
        angles = angles if positions.ndim == 1 else angles.sum(1)
        out.copy_(torch.cat([angles.cos(), angles.sin()], -1) * scale)

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor | None,
        batch: Batch | None,
        rotary: Tensor | None,
        norms: Sequence[Norm] | None = None,
    ) -> None:
        queries, keys, values = _split(qkv, heads)
        for x, norm in zip((queries, keys, values), norms or (), strict=False):
            self.norm(x, x, norm)
        if rotary is not None:
            _apply_rope(queries, rotary)
            _apply_rope(keys, rotary)
        if cache is not None and batch is not None:
            _write(cache, batch, [*keys.unbind(1), *values.unbind(1)])

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
        distance_bias: Tensor | None = None,
        sparsity: BlockSparsity | None = None,
    ) -> None:
        queries = _split(qkv, heads)[0]
        for rows, parts, visible in _contexts(cache, batch, [heads.size] * 2 * heads.keys, window):
            keys, values = torch.stack(parts, 1).chunk(2, 1)
            positions, bias = batch.positions[rows, None], None
            first = max(0, int(positions.min()) + 1 - window) if window else 0
            known = torch.arange(first, first + len(keys))
            if distance_bias is not None:
                max_distance = distance_bias.shape[1] // 2
                distances = (known - positions).clamp(-max_distance, max_distance)
                bias = distance_bias[:, (distances + max_distance).to(cache.device)]
            if sparsity:
                mask = _block_mask(sparsity, heads.queries, positions, known).to(cache.device)
                bias = mask if bias is None else bias + mask
            out[rows] = _attend(queries[rows], keys, values, scale, visible, sinks, cap, slopes, bias)

    def encoder_attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, starts: Tensor, rounded: bool = False
    ) -> None:
        for rows in _runs(starts):
            queries, keys, values = _split(qkv[rows], heads)
            out[rows] = _attend(queries, keys, values, scale)

    def latent_prepare(
        self,
        queries: Tensor,
        x: Tensor,
        latent: Latent,
        weights: LatentWeights,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor,
    ) -> None:
        query, compressed, key = weights.down.apply(x).tensor_split([-latent.size, -latent.rope_dim], 1)
        if weights.query_up is not None and weights.query_norm is not None:
            self.norm(query, query, weights.query_norm)
            query = weights.query_up.apply(query)
        plain, rope_dim = query.tensor_split([-latent.heads * latent.rope_dim], 1)
        plain, rope_dim = (torch.unflatten(part, 1, (latent.heads, -1)) for part in (plain, rope_dim))
        self.norm(compressed, compressed, weights.latent_norm)
        _apply_rope(rope_dim, rotary)
        _apply_rope(key[:, None], rotary)
        queries.copy_(torch.cat([plain, rope_dim], 2).flatten(1))
        _write(cache, batch, [compressed, key])

    def latent_attention(
        self, out: Tensor, queries: Tensor, latent: Latent, up: UpProjections, cache: Tensor, batch: Batch, scale: float
    ) -> None:
        queries, nope_dim = torch.unflatten(queries, 1, (latent.heads, -1)), up.absorb.form.inputs
        for rows, (latents, rope_keys), visible in _contexts(cache, batch, [latent.rank, latent.rope_dim]):
            if 0 < up.expand_from <= len(visible):
                expanded = torch.unflatten(up.expand.apply(latents), 1, (latent.heads, -1))
                keys = torch.cat([expanded[..., :nope_dim], rope_keys[:, None].expand(-1, latent.heads, -1)], 2)
                out[rows] = _attend(queries[rows], keys, expanded[..., nope_dim:], scale, visible)
                continue
            absorbed = out.new_empty(len(visible), latent.heads, latent.rank)
            self.linear_by_head(absorbed.flatten(1), queries[rows, :, :nope_dim].flatten(1), up.absorb)
            absorbed, keys = torch.cat([absorbed, queries[rows, :, nope_dim:]], 2), torch.cat([latents, rope_keys], 1)
            attended = _attend(absorbed, keys[:, None], latents[:, None], scale, visible)
            self.linear_by_head(out[rows], attended, up.values)

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        batch: Batch,
        silu: bool = True,
    ) -> None:
        for rows, kept in _states(state, batch):
            inputs = torch.cat([kept.view(-1, x.shape[1]), x[rows]])
            y = (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1)
            kept.copy_(inputs[len(y) :].flatten())
            y = y if bias is None else y + bias
            out[rows] = functional.silu(y) if silu else y

    def scan(self, out: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch) -> None:
        heads, key_width = rule.value_heads, rule.key_heads * rule.key_size
        *shared, values = qkv.tensor_split([key_width, 2 * key_width], 1)
        values = torch.unflatten(values, 1, (heads, -1))
        queries, keys = (
            torch.unflatten(x, 1, (-1, rule.key_size)).repeat_interleave(heads // rule.key_heads, 1) for x in shared
        )
        if rule.skip is None:
            queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
            queries = queries / rule.key_size**0.5
        steps = functional.softplus(gates[:, :heads] + rule.bias)
        for rows, kept in _states(state, batch):
            memory = kept.view(heads, rule.key_size, rule.value_size)
            for row in range(rows.start, rows.stop):
                memory *= (rule.rates * steps[row]).exp()[:, None, None]
                if rule.skip is None:
                    update = gates[row, heads:, None].sigmoid() * (values[row] - (keys[row, :, None] @ memory)[:, 0])
                else:
                    update = steps[row, :, None] * values[row]
                memory += keys[row, :, :, None] * update[:, None]
                y = (queries[row, :, None] @ memory)[:, 0]
                out[row] = (y if rule.skip is None else y + rule.skip[:, None] * values[row]).flatten()

    def channel_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: Tensor,
        rule: ChannelRecurrence,
        state: Tensor,
        batch: Batch,
    ) -> None:
        steps = functional.softplus(gates)
        for rows, kept in _states(state, batch):
            memory = kept.view(rule.rates.shape)
            for row in range(rows.start, rows.stop):
                memory *= (rule.rates * steps[row]).exp()
                memory += keys[row, :, None] * (steps[row] * values[row])
                out[row] = queries[row] @ memory + rule.skip * values[row]

    def sample(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        return [sample_row(row, draw) for row, draw in zip(logits.cpu(), draws, strict=True)]

    def _cache(self, pages: int, parts: Sequence[int], dtype: str) -> Tensor:
        """A token is its parts, end to end. In bytes, the float32 scale of each part follows them."""
        width = sum(parts) + (4 * len(parts) if dtype in BYTE_TYPES else 0)
        return torch.empty(pages, PAGE_TOKENS, width, dtype=(FLOAT_TYPES | BYTE_TYPES)[dtype], device=self.device)


def route(logits: Tensor, top_k: int, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts and their weights, both [rows, top_k], from logits [rows, experts]."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    ranked = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = torch.unflatten(ranked, 1, (routing.groups, -1))
        best = grouped.topk(2 if routing.sigmoid else 1).values.sum(-1).topk(routing.top_groups).indices
        ranked = (grouped + torch.full_like(grouped[..., 0], -torch.inf).scatter(1, best, 0.0)[..., None]).flatten(1)
    chosen = ranked.topk(top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


def _store(out: Tensor, values: Tensor, accumulate: bool) -> None:
    out.copy_(out + values if accumulate else values)


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return torch.unflatten(qkv, 1, (-1, heads.size)).tensor_split([heads.queries, heads.queries + heads.keys], 1)


def _apply_rope(heads: Tensor, rotary: Tensor) -> None:
    x = heads[..., : rotary.shape[1]]
    (cos, sin), (a, b) = rotary[:, None].chunk(2, -1), x.chunk(2, -1)
    x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


def _runs(labels: Tensor) -> Iterator[slice]:
    """The rows of each run of equal labels."""
    end = 0
    for count in labels.unique_consecutive(return_counts=True)[1].tolist():
        yield slice(end, end := end + count)


def _states(state: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    assert batch.slots is not None
    for rows in _runs(batch.tables):
        kept = state[int(batch.slots[rows.start])]
        yield rows, kept if batch.positions[rows.start] else kept.zero_()


def _write(cache: Tensor, batch: Batch, parts: Sequence[Tensor]) -> None:
    if cache.itemsize == 1:
        max_code = 448 if cache.is_floating_point() else 127
        scales = [part.abs().amax(1, keepdim=True) / max_code + 1e-30 for part in parts]
        levels = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], 1)
        levels = levels.clamp(-max_code, max_code)
        codes = (levels if cache.is_floating_point() else levels.round()).to(cache.dtype)
        tokens, cache = torch.cat([x.view(torch.uint8) for x in (codes, *scales)], 1), cache.view(torch.uint8)
    else:
        tokens = torch.cat(list(parts), 1).to(cache.dtype)
    cache[batch.pages[batch.tables + batch.positions // PAGE_TOKENS], batch.positions % PAGE_TOKENS] = tokens


def _contexts(
    cache: Tensor, batch: Batch, sizes: list[int], window: int = 0
) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
    """Yields each sequence's rows, the cached tokens that any of them sees, and the attention mask."""
    for rows in _runs(batch.tables):
        positions = batch.positions[rows, None]
        reach = positions if batch.reach is None else batch.reach[rows, None]
        earliest = (positions + 1 - window).clamp(min=0) if window else torch.zeros_like(positions)
        known = torch.arange(int(earliest.min()), int(reach.max()) + 1)
        stored = cache.view(torch.uint8)[
            batch.pages[batch.tables[rows.start] + known // PAGE_TOKENS], known % PAGE_TOKENS
        ]
        parts = list(stored.view(cache.dtype)[:, : sum(sizes)].float().split(sizes, 1))
        if cache.itemsize == 1:
            scales = stored[:, sum(sizes) :].flatten().clone().view(torch.float32).view(len(known), -1)
            parts = [part * scale[:, None] for part, scale in zip(parts, scales.T, strict=True)]
        yield rows, parts, ((known >= earliest) & (known <= reach)).to(cache.device)


def _block_mask(pattern: BlockSparsity, heads: int, positions: Tensor, keys: Tensor) -> Tensor:
    """[heads, rows, keys]: 0 where the queries at `positions` [rows, 1] see the block of a key, and otherwise -inf."""
    blocks, head = keys // pattern.block, torch.arange(heads)[:, None, None]
    vertical = (blocks + pattern.offset + head * pattern.step) % pattern.stride == 0
    return torch.where(vertical | (positions // pattern.block - blocks < pattern.local), 0.0, -torch.inf)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    visible: Tensor | None = None,
    sinks: Tensor | None = None,
    cap: float = 0.0,
    slopes: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
    if cap:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        if slopes is not None:  # a key's distance from the reach is the count of visible keys after it
            scores = scores - slopes[:, None, None] * (visible.sum(1, keepdim=True) - visible.cumsum(1))
        scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)


def apply_penalties_and_mask(logits: Tensor, draw: SampleInput) -> Tensor:
    """One row of logits [vocabulary] after the repetition penalty, the biases and the mask."""
    repeated = torch.tensor(draw.repeated, dtype=torch.long)
    seen = logits[repeated]
    logits[repeated] = torch.where(seen < 0, seen * draw.repetition_penalty, seen / draw.repetition_penalty)
    logits.index_add_(0, torch.tensor(draw.bias_ids, dtype=torch.long), torch.tensor(draw.bias, dtype=logits.dtype))
    if draw.mask is not None:
        tokens = torch.arange(len(logits))
        logits[(torch.tensor(draw.mask)[tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    return logits.double()


def sample_row(logits: Tensor, draw: SampleInput, narrow: Callable[[Tensor], None] | None = None) -> SampleOutput:
    """Draws from one row [vocabulary]. `narrow` may zero more of the tokens' weights, after the draw's own filters."""
    logits = apply_penalties_and_mask(logits, draw)
    if not logits.max().isfinite():
        return SampleOutput(-1, 0.0)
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
        if narrow:
            narrow(weights)
        reached = weights.cumsum(0)
        token = int((reached <= draw.uniform * reached[-1]).sum())
    return SampleOutput(token, 0.0 if draw.mask is None else float(logits.softmax(0)[token]))
