"""Attention layers over the paged cache: grouped-query, and multi-head latent (MLA)."""

from dataclasses import replace

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Heads, LatentWeights, Norm, UpProjections
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.layers.parts import WeightScope, strided_rows
from treadle_engine.models.spec import AttentionSpec, LatentSpec
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.sharding.split import UNSHARDED, scale_range

LATENT_EPS = 1e-6  # fixed in transformers, whatever `rms_norm_eps` is


def alibi_slopes(heads: int, last_exponent: float) -> Tensor:
    """[heads], falling by a constant ratio. Heads beyond a power of two get every other slope of the next power."""
    count = 1 << (heads - 1).bit_length()
    slopes = (-last_exponent / count * torch.arange(1, count + 1, dtype=torch.float32)).exp2()
    return slopes if count == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


class Attention:
    """Grouped-query attention, over the heads that this rank holds."""

    def __init__(self, layer: WeightScope, spec: AttentionSpec, index: int) -> None:
        self.cache_layer = index if spec.borrows is None else spec.borrows
        if spec.joint_norms:  # they need every head, so each rank has them all
            layer = replace(layer, split=UNSHARDED)
        parts, (count, _, size) = layer / "self_attn", spec.heads
        queries, keys = count * size, spec.heads.keys * size
        local_heads, local_kv_heads = layer.split.heads(spec.heads, self.cache_layer)
        sparsity = spec.sparsity.from_head(local_heads.start) if spec.sparsity else None
        self.spec = replace(spec, heads=Heads(len(local_heads), len(local_kv_heads), size), sparsity=sparsity)
        query_rows, key_rows = scale_range(local_heads, size), scale_range(local_kv_heads, size)
        stored = [parts.rows("q_proj", queries).only(query_rows), parts.rows("k_proj", keys).only(key_rows)]
        stored.append(parts.rows("k_proj" if spec.keys_are_values else "v_proj", keys).only(key_rows))
        self.gate = None
        if spec.qkv_by_head:
            group = count // spec.heads.keys
            places = [head + 2 * (head // group) for head in local_heads]
            places += [head * (group + 2) + group + part for part in range(2) for head in local_kv_heads]
            picked = [place * size + row for place in places for row in range(size)]
            stored = [parts.rows("qkv_proj", spec.heads.qkv_width, picked=picked)]
        elif "qkv_proj.weight" in parts:
            keys_and_values = (scale_range(local_kv_heads, size, start) for start in (queries, queries + keys))
            stored = [parts.rows("qkv_proj", spec.heads.qkv_width).only(query_rows, *keys_and_values)]
        elif spec.gated:
            stored[0], gates = (
                parts.rows("q_proj", 2 * queries, picked=strided_rows(count, 2 * size, start, size)).only(query_rows)
                for start in (0, size)
            )
            self.gate = parts.projection(gates, bias=spec.qkv_bias)
        if spec.borrows is not None:
            del stored[1:]
            parts.loader.skip(f"{parts.prefix}k_", f"{parts.prefix}v_")
        self.qkv = parts.projection(*stored, bias=spec.qkv_bias, sensitive=True)
        self.out = parts.row_parallel(parts.rows("o_proj", layer.spec.width, queries), query_rows, spec.out_bias, size)
        self.sinks = parts.vector("sinks", count)[local_heads.start : local_heads.stop] if spec.sinks else None
        self.slopes = None
        if spec.alibi:
            self.slopes = alibi_slopes(count, spec.alibi)[list(local_heads)].to(layer.loader.backend.device)
        self.norms: list[Norm] = []
        if spec.head_norms:
            self.norms = [parts.norm("q_norm", size), parts.norm("k_norm" if spec.borrows is None else "q_norm", size)]
        if spec.value_norm:
            self.norms.append(Norm(torch.ones_like(self.norms[0].weight), layer.spec.eps))
        self.joint_norms: list[tuple[slice, Norm]] = []
        if spec.joint_norms:
            self.joint_norms.append((slice(0, queries), parts.norm("q_norm", queries)))
            self.joint_norms.append((slice(queries, queries + keys), parts.norm("k_norm", keys)))
        self.scales_queries = layer.spec.query_growth is not None

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        return [ops.kv_cache(count, self.spec.heads, dtype)] if self.spec.borrows is None else []

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Caches the keys and values of x [rows, width], and returns [rows, qkv_width] with the queries ready."""
        ops, spec, heads, (cache,) = ctx.ops, self.spec, self.spec.heads, ctx.caches[self.cache_layer]
        batch = ctx.window_batch if spec.window else ctx.batch
        qkv = ctx.buffer("qkv", heads.qkv_width)
        rotary = ctx.buffer(spec.rope, spec.rope.width) if spec.rope else None
        self.qkv(ctx, qkv[:, : self.qkv.rows], x)
        for columns, norm in self.joint_norms:
            joint = ctx.buffer("joint norm", len(norm.weight))  # `norm` takes no range of a buffer's columns
            ops.blend(joint, qkv[:, columns])
            ops.norm(joint, joint, norm)
            ops.blend(qkv[:, columns], joint)
        if self.scales_queries:
            queries = qkv[:, : heads.queries * heads.size]
            ops.blend(queries, queries, ctx.buffer("query scales", 1))
        ops.rope(qkv, heads, cache if spec.borrows is None else None, batch, rotary, self.norms or None)
        return qkv

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        """out = (or +=) scale * attention(x). Both are [rows, width]."""
        ops, spec, heads, (cache,) = ctx.ops, self.spec, self.spec.heads, ctx.caches[self.cache_layer]
        batch = ctx.window_batch if spec.window else ctx.batch
        qkv, attended = self.write_cache(ctx, x), ctx.buffer("mixed", heads.queries * heads.size)
        scoring = spec.scale, spec.window, self.sinks, spec.score_cap, self.slopes
        ops.attention(attended, qkv, heads, cache, batch, *scoring, sparsity=spec.sparsity)
        if self.gate:
            self.gate(ctx, gates := ctx.buffer("gates", self.gate.rows), x)
            ops.blend(attended, attended, gates, "sigmoid")
        self.out(ctx, out, attended, scale, accumulate)


class LatentAttention:
    """Multi-head latent attention, over the heads that this rank holds."""

    def __init__(self, layer: WeightScope, spec: LatentSpec, index: int) -> None:
        parts, loader, (heads, rank, rope_dim) = layer / "self_attn", layer.loader, spec.latent
        local_heads = layer.split.share(heads, "attention heads", index)
        self.spec, self.index = replace(spec, latent=spec.latent._replace(heads=len(local_heads))), index
        shard = "" if len(local_heads) == heads else f" {local_heads}"
        pairs = [*range(0, rope_dim, 2), *range(1, rope_dim, 2)] if spec.neighbour_pairs else list(range(rope_dim))
        size = spec.nope_dim + rope_dim
        order = strided_rows(len(local_heads), size, local_heads.start * size, spec.nope_dim)
        order += [head * size + spec.nope_dim + index for head in local_heads for index in pairs]
        latent = parts.rows(
            "kv_a_proj_with_mqa", rank + rope_dim, picked=[*range(rank), *(rank + index for index in pairs)]
        )
        query_norm = query_up = None
        if spec.query_rank:
            query = parts.rows("q_a_proj", spec.query_rank)
            query_norm = parts.norm("q_a_layernorm", spec.query_rank)._replace(eps=LATENT_EPS)
            query_up = loader.linear([parts.rows("q_b_proj", heads * size, spec.query_rank, order)], spec.query_rank)
        else:
            query = parts.rows("q_proj", heads * size, picked=order)
        biased = {latent.layer, f"{parts.prefix}q_a_proj"} if spec.bias else set()
        form = MatrixFormat(loader.number, query.count + latent.count, layer.spec.width)
        if loader.can_fuse([query, latent]):
            down = loader.linear([query, latent], form.inputs, bias=biased, sensitive=True)
        else:  # requantized together, which costs little as both are small
            down = loader.computed(
                query.name + shard,
                form,
                lambda: torch.cat([loader.floats(query), loader.floats(latent)]),
                loader.biases([query, latent], biased),
            )

        stride, number = spec.nope_dim + spec.value_size, "int8" if loader.number == "int4" else loader.number
        # For each head in turn, `kv_b_proj` has the rows of its keys and then those of its values.
        both = parts.rows("kv_b_proj", heads * stride, rank).only(scale_range(local_heads, stride))
        keys, values = (
            replace(both, picked=strided_rows(len(local_heads), stride, local_heads.start * stride + start, count))
            for start, count in ((0, spec.nope_dim), (spec.nope_dim, spec.value_size))
        )
        expand = loader.matrix([both], MatrixFormat(number, both.count, rank))
        by_head = loader.matrix([values], MatrixFormat(number, spec.value_size, rank, experts=len(local_heads)))
        absorb = loader.computed(
            f"{keys.name} absorbed{shard}",
            MatrixFormat(number, rank, spec.nope_dim, experts=len(local_heads)),
            lambda: loader.floats(keys).view(len(local_heads), spec.nope_dim, rank).mT.flatten(0, 1),
        )
        latent_norm = parts.norm("kv_a_layernorm", rank)._replace(eps=LATENT_EPS)
        self.weights = LatentWeights(down, query_norm, query_up, latent_norm)
        # For each head and token, expanding takes rank * stride products, and saves 2 * rank - stride for each row.
        self.up = UpProjections(
            expand, absorb, by_head, rank * stride // (2 * rank - stride) + 1 if 2 * rank > stride else 0
        )
        out = parts.rows("o_proj", layer.spec.width, heads * spec.value_size)
        self.out = parts.row_parallel(out, scale_range(local_heads, spec.value_size), spec.bias, spec.value_size)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        return [ops.latent_cache(count, self.spec.latent, dtype)]

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Caches the latents of x [rows, width], and returns the queries."""
        ops, spec, latent, (cache,) = ctx.ops, self.spec, self.spec.latent, ctx.caches[self.index]
        queries = ctx.buffer("queries", latent.heads * (spec.nope_dim + latent.rope_dim))
        ops.latent_prepare(queries, x, latent, self.weights, cache, ctx.batch, ctx.buffer(spec.rope, spec.rope.width))
        return queries

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        queries, attended = self.write_cache(ctx, x), ctx.buffer("mixed", self.out.inputs)
        (cache,) = ctx.caches[self.index]
        ctx.ops.latent_attention(attended, queries, self.spec.latent, self.up, cache, ctx.batch, self.spec.scale)
        self.out(ctx, out, attended, scale, accumulate)
