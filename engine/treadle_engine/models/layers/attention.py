"""The mixers that attend to cached tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Heads, LatentWeights, Norm
from treadle_engine.models.layers.base import Pass
from treadle_engine.models.layers.parts import Parts, from_each
from treadle_engine.models.spec import AttentionSpec, LatentSpec
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.sharding.split import spanning

LATENT_EPS = 1e-6  # whatever the config says of the other norms


class Attention:
    def __init__(self, layer: Parts, spec: AttentionSpec, index: int) -> None:
        self.source = index if spec.borrows is None else spec.borrows
        parts, (count, _, size) = layer / "self_attn", spec.heads
        queries, keys = count * size, spec.heads.keys * size
        own, own_keys = layer.split.heads(spec.heads, self.source)
        self.spec = replace(spec, heads=Heads(len(own), len(own_keys), size))
        query_rows, key_rows = spanning(own, size), spanning(own_keys, size)
        stored = [parts.rows("q_proj", queries).only(query_rows), parts.rows("k_proj", keys).only(key_rows)]
        stored.append(parts.rows("k_proj" if spec.keys_are_values else "v_proj", keys).only(key_rows))
        self.gate = None
        if "qkv_proj.weight" in parts:
            keys_and_values = (spanning(own_keys, size, start) for start in (queries, queries + keys))
            stored = [parts.rows("qkv_proj", spec.heads.qkv_width).only(query_rows, *keys_and_values)]
        elif spec.gated:
            stored[0], gates = (
                parts.rows("q_proj", 2 * queries, picked=from_each(count, 2 * size, start, size)).only(query_rows)
                for start in (0, size)
            )
            self.gate = parts.projection(gates, bias=spec.qkv_bias)
        if spec.borrows is not None:
            del stored[1:]
            parts.loader.skip(f"{parts.prefix}k_", f"{parts.prefix}v_")
        self.qkv = parts.projection(*stored, bias=spec.qkv_bias, delicate=True)
        self.out = parts.summed(parts.rows("o_proj", layer.spec.width, queries), query_rows, spec.out_bias, size)
        self.sinks = parts.vector("sinks", count)[own.start : own.stop] if spec.sinks else None
        self.norms: list[Norm] = []
        if spec.head_norms:
            self.norms = [parts.norm("q_norm", size), parts.norm("k_norm" if spec.borrows is None else "q_norm", size)]
        if spec.value_norm:
            self.norms.append(Norm(torch.ones_like(self.norms[0].weight), layer.spec.eps))

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        return [ops.kv_cache(count, self.spec.heads, dtype)] if self.spec.borrows is None else []

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, spec, heads, (cache,) = step.ops, self.spec, self.spec.heads, step.caches[self.source]
        batch = step.window_batch if spec.window else step.batch
        qkv, mixed = step.buffer("qkv", heads.qkv_width), step.buffer("mixed", heads.queries * heads.size)
        rotary = step.buffer(spec.rope, spec.rope.width) if spec.rope else None
        self.qkv(step, qkv[:, : self.qkv.rows], x)
        ops.rope(qkv, heads, cache if spec.borrows is None else None, batch, rotary, self.norms or None)
        ops.attention(mixed, qkv, heads, cache, batch, spec.scale, spec.window, self.sinks)
        if self.gate:
            self.gate(step, gates := step.buffer("gates", self.gate.rows), x)
            ops.blend(mixed, mixed, gates, "sigmoid")
        self.out(step, out, mixed, scale, accumulate)


class LatentAttention:
    """The keys' up-projection is absorbed into the queries, and the values' is applied after attention."""

    def __init__(self, layer: Parts, spec: LatentSpec, index: int) -> None:
        parts, loader, (heads, rank, turned) = layer / "self_attn", layer.loader, spec.latent
        own = layer.split.share(heads, "attention heads", index)
        self.spec, self.index = replace(spec, latent=spec.latent._replace(heads=len(own))), index
        shard = "" if len(own) == heads else f" {own}"
        pairs = [*range(0, turned, 2), *range(1, turned, 2)] if spec.interleaved else list(range(turned))
        size = spec.plain + turned
        order = from_each(len(own), size, own.start * size, spec.plain)
        order += [head * size + spec.plain + at for head in own for at in pairs]
        latent = parts.rows("kv_a_proj_with_mqa", rank + turned, picked=[*range(rank), *(rank + at for at in pairs)])
        query_norm = query_up = None
        if spec.query_rank:
            query = parts.rows("q_a_proj", spec.query_rank)
            query_norm = parts.norm("q_a_layernorm", spec.query_rank)._replace(eps=LATENT_EPS)
            query_up = loader.linear([parts.rows("q_b_proj", heads * size, spec.query_rank, order)], spec.query_rank)
        else:
            query = parts.rows("q_proj", heads * size, picked=order)
        biased = {latent.layer, f"{parts.prefix}q_a_proj"} if spec.bias else set()
        form = MatrixFormat(loader.number, query.count + latent.count, layer.spec.width)
        if loader.joinable([query, latent]):
            down = loader.linear([query, latent], form.inputs, bias=biased, delicate=True)
        else:  # both are small beside the experts
            down = loader.computed(
                query.name + shard,
                form,
                lambda: torch.cat([loader.floats(query), loader.floats(latent)]),
                loader.biases([query, latent], biased),
            )

        stride, number = spec.plain + spec.value_size, "int8" if loader.number == "int4" else loader.number
        keys, values = (
            parts.rows("kv_b_proj", heads * stride, rank, from_each(len(own), stride, own.start * stride + at, count))
            for at, count in ((0, spec.plain), (spec.plain, spec.value_size))
        )
        self.values = loader.matrix([values], MatrixFormat(number, spec.value_size, rank, experts=len(own)))
        absorb = loader.computed(
            f"{keys.name} absorbed{shard}",
            MatrixFormat(number, rank, spec.plain, experts=len(own)),
            lambda: loader.floats(keys).view(len(own), spec.plain, rank).mT.flatten(0, 1),
        )
        latent_norm = parts.norm("kv_a_layernorm", rank)._replace(eps=LATENT_EPS)
        self.weights = LatentWeights(down, query_norm, query_up, latent_norm, absorb)
        out = parts.rows("o_proj", layer.spec.width, heads * spec.value_size)
        self.out = parts.summed(out, spanning(own, spec.value_size), spec.bias, spec.value_size)

    def new_cache(self, ops: Backend, count: int, dtype: str) -> list[Tensor]:
        return [ops.latent_cache(count, self.spec.latent, dtype)]

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        ops, spec, latent, (cache,) = step.ops, self.spec, self.spec.latent, step.caches[self.index]
        queries, latents = (
            step.buffer("queries", latent.heads * latent.size),
            step.buffer("latents", latent.heads * latent.rank),
        )
        mixed = step.buffer("mixed", self.out.inputs)
        ops.latent_prepare(queries, x, latent, self.weights, cache, step.batch, step.buffer(spec.rope, spec.rope.width))
        ops.latent_attention(latents, queries, latent, cache, step.batch, spec.scale)
        ops.linear_by_head(mixed, latents, self.values)
        self.out(step, out, mixed, scale, accumulate)
