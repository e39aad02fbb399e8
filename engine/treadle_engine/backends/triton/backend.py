"""The Triton kernels, behind the `Backend` protocol."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from treadle_engine.backends.base import (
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
    Step,
    UpProjections,
)
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.backends.triton import attention, tiles, worklist
from treadle_engine.backends.triton import latent as latent_attention
from treadle_engine.backends.triton.assembler import avoid_wgmma_race
from treadle_engine.backends.triton.device import Device, GraphReplay, Ints, address_key, check_shape, host, strided
from treadle_engine.backends.triton.kernels import channel_scan, recurrent, rope, rowwise
from treadle_engine.backends.triton.matrices import DeviceMatrix, lay_out
from treadle_engine.backends.triton.products import Epilogue, Matmuls
from treadle_engine.backends.triton.sampler import MAX_ROWS, TritonSampler
from treadle_engine.backends.triton.tiles import power_of_two
from treadle_engine.platforms import Platform
from treadle_engine.quantization.formats import FLOAT_TYPES, MatrixFormat, Weight
from treadle_types.errors import ModelError


class TritonBackend:
    """The accelerator backend. Ops queue kernels and return at once. `Backend` documents them."""

    name = "triton"
    overlaps = True

    def __init__(self, platform: Platform, queue: Device | None = None) -> None:
        avoid_wgmma_race(platform)
        self.platform = platform
        self._queue = queue or Device(platform)
        self.device = self._queue.place
        self._dtype = torch.float32
        self._products, self._sampler = Matmuls(self._queue), TritonSampler(self._queue)
        self._steps: WeakKeyDictionary[GraphReplay, None] = WeakKeyDictionary()  # in order, as ranks warm up together

    def resolve_dtype(self, requested: str, stored: str) -> str:
        dtype = stored if requested == "auto" else requested
        if (requested, stored) == ("auto", "float32") and self.platform.bfloat16:
            dtype = "bfloat16"  # never float16, whose range the model may exceed
        if dtype == "bfloat16" and self.platform.interpreted:
            if requested != "auto":
                raise ModelError("Triton's interpreter cannot multiply in bfloat16; use dtype='float32' or 'float16'")
            dtype = "float32"
        if dtype == "bfloat16" and self.platform.lacks_bfloat16:
            if requested != "auto":
                raise ModelError(f"{self.platform.card} has no bfloat16; use dtype='float16' or 'float32'")
            dtype = "float16"
        self._dtype = FLOAT_TYPES[dtype]
        return dtype

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return self._queue.empty(torch.float32 if precise else self._dtype, rows, width)

    def matrix(
        self,
        form: MatrixFormat,
        load: Callable[[], Weight],
        bias: Tensor | None = None,
        pack_cache: PackCache | None = None,
    ) -> DeviceMatrix:
        """Packs a weight on the device. `pack_cache` is unused, as a device quantizes as fast as a disk reads."""
        return lay_out(self.platform, self._dtype, form, load(), bias)

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        return attention.new_cache(self._queue, pages, 2 * heads.keys * heads.size, 2 * heads.keys, dtype)

    def latent_cache(self, pages: int, latent: Latent, dtype: str) -> Tensor:
        return attention.new_cache(self._queue, pages, latent.size, 2, dtype)

    def record(self, step: Step, max_rows: int) -> Step:
        self._steps[replay := GraphReplay(self._queue, step, max_rows)] = None
        return replay

    def warm_up(self, vocabulary: int) -> None:
        """Compiles and captures now, and not under the first requests. It overwrites buffers."""
        for step in list(self._steps):
            step.warm_up()
        if vocabulary:
            self._sampler.warm_up(vocabulary)

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        (rows, width), tokens, entries = out.shape, host(ids), len(table)
        check_shape(table, 0, width)

        def fill(live_rows: int) -> Ints:
            return worklist.padded(worklist.check_range(tokens[:live_rows], -MAX_ROWS, entries, "id"), rows, 0)

        sources = *strided(table), self._queue.feed(("ids", address_key(ids)), rows, rows, fill), self._sampler.sampled
        # At least two rows, as Ascend's port cannot compute an address from a tensor of one clamped id.
        tile = tiles.flat(self.platform, min(width, tiles.elements(self.platform) // 2))
        arguments = *strided(out), *sources, rows, width, entries, float(scale), accumulate
        self._queue.launch(rowwise.embed, tile.grid(rows, width), *arguments, **tile.constants)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, accumulate: bool = False) -> None:
        (rows, width), group = out.shape, norm.group or out.shape[1]
        check_shape(x, rows, width)
        tile = tiles.whole_rows(self.platform, group)
        arguments = *strided(out), *strided(x), norm.weight, norm.bias, rows, group, float(norm.eps), norm.centred
        grid = -(-rows // tile.rows), width // group
        self._queue.launch(rowwise.norm, grid, *arguments, accumulate, **tile.constants)

    def blend(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        check_shape(x, *out.shape)
        flags = gate is not None and gate.shape[1] == 1, activation, accumulate
        tile = tiles.flat(self.platform, out.shape[1])
        arguments = *strided(out), *strided(x), *strided(gate), *out.shape, float(scale), *flags
        self._queue.launch(rowwise.blend, tile.grid(*out.shape), *arguments, **tile.constants)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: DeviceMatrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        form = matrix.form
        if not form.gated or out.shape[1] != form.rows:
            self._products.linear(out, x, matrix, Epilogue(form.gated, activation, scale, accumulate))
            return
        alternating = self._queue.empty(out.dtype, len(out), form.outputs, 2)
        self._products.linear(alternating.flatten(1), x, matrix, Epilogue(scale=scale))
        halves = torch.unflatten(out, 1, (2, form.outputs))
        (halves.add_ if accumulate else halves.copy_)(alternating.transpose(1, 2))

    def linear_by_head(self, out: Tensor, x: Tensor, matrix: DeviceMatrix) -> None:
        form, target = matrix.form, out if out.is_contiguous() else self._queue.empty(out.dtype, *out.shape)
        self._products.linear(target.view(-1, form.outputs), x.reshape(-1, form.inputs), matrix, Epilogue())
        if target is not out:
            out.copy_(target)

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Experts,
        scale: float = 1.0,
        router_input: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> None:
        self._products.moe(out, x, experts, scale, x if router_input is None else router_input, counts)

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        rows, count, values = len(out), frequencies.shape[-1], host(positions)
        axes = 1 if positions.ndim == 1 else positions.shape[1]
        check_shape(out, len(positions), 2 * count)
        key = "positions", address_key(positions)
        fed = self._queue.feed(key, rows, rows * axes, lambda live_rows: worklist.padded(values[:live_rows], rows, 0))
        tile = tiles.flat(self.platform, count)
        arguments = *strided(out), fed, frequencies.contiguous(), rows, count, float(scale), axes
        self._queue.launch(rowwise.rotary, tile.grid(rows, count), *arguments, **tile.constants)

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor | None,
        batch: Batch | None,
        rotary: Tensor | None,
        norms: Sequence[Norm] | None = None,
    ) -> None:
        check_shape(qkv, 0, heads.qkv_width)
        tile = tiles.whole_rows(self.platform, heads.size)
        weights = [*(norm.weight for norm in norms or ()), None, None, None][:3]
        self._queue.launch(
            rope.rope,
            tile.grid(len(qkv) * (heads.queries + 2 * heads.keys), 1),
            *(*strided(qkv), *strided(rotary), *weights),
            rows=len(qkv),
            eps=float(norms[0].eps) if norms else 0.0,
            QUERIES=heads.queries,
            KEYS=heads.keys,
            SIZE=heads.size,
            ROPE_DIM=0 if rotary is None else rotary.shape[1],
            **attention.destination(self._queue, cache, batch, 2 * heads.keys * heads.size),
            **tile.constants,
        )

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
        shape, scoring = attention.AttentionShape(heads), (scale, window, sinks, cap, slopes, distance_bias)
        attention.paged(self._queue, out, qkv, shape, cache, batch, *scoring, sparsity=sparsity)

    def encoder_attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, starts: Tensor, rounded: bool = False
    ) -> None:
        attention.packed(self._queue, out, qkv, heads, scale, starts)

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
        rows = len(queries)
        self.linear(down := self.buffer(rows, weights.down.form.outputs), x, weights.down)
        query, compressed = down.tensor_split([-latent.size], 1)
        if weights.query_up is not None and weights.query_norm is not None:
            self.norm(small := query, query, weights.query_norm)
            self.linear(query := self.buffer(rows, weights.query_up.form.outputs), small, weights.query_up)
        plain, rope_dim = query.tensor_split([-latent.heads * latent.rope_dim], 1)
        nope_dim = plain.shape[1] // latent.heads
        check_shape(queries, rows, query.shape[1])
        torch.unflatten(queries, 1, (latent.heads, -1))[..., :nope_dim].copy_(torch.unflatten(plain, 1, (-1, nope_dim)))
        self._queue.launch(
            rope.latent,
            (rows,),
            *(
                *strided(queries),
                *strided(rope_dim),
                *strided(compressed),
                *strided(rotary),
                weights.latent_norm.weight,
            ),
            eps=float(weights.latent_norm.eps),
            NOPE_DIM=nope_dim,
            **dict(zip(("HEADS", "RANK", "ROPE_DIM"), latent, strict=True)),
            **dict(zip(("HEAD_TILE", "RANK_TILE", "ROPE_TILE"), map(power_of_two, latent), strict=True)),
            **attention.destination(self._queue, cache, batch, latent.size),
        )

    def latent_attention(
        self, out: Tensor, queries: Tensor, latent: Latent, up: UpProjections, cache: Tensor, batch: Batch, scale: float
    ) -> None:
        latent_attention.attend(self._queue, self._products, out, queries, latent, up, cache, batch, scale)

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
        taps, width = weight.shape
        check_shape(out, len(batch.positions), width)
        check_shape(state, 0, (taps - 1) * width)
        x = x.clone() if x.data_ptr() == out.data_ptr() else x  # a row is read again after its result is written
        tile = tiles.Tile(power_of_two(taps, 16), tiles.elements(self.platform) // 16)
        arguments = *strided(out), *strided(x), weight.contiguous(), bias, *strided(state)
        grid = -(-width // tile.columns), min(len(out), self.platform.processors)
        runs = worklist.runs(self._queue, batch, len(state))
        self._queue.launch(recurrent.convolve, grid, *arguments, runs, width, taps, silu, **tile.constants)

    def scan(self, out: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch) -> None:
        check_shape(out, len(batch.positions), rule.value_heads * rule.value_size)
        check_shape(state, 0, rule.value_heads * rule.key_size * rule.value_size)
        columns = 128 if self.platform.interpreted else 32
        self._queue.launch(
            recurrent.scan,
            (rule.value_heads, -(-rule.value_size // columns), min(len(out), self.platform.processors)),
            *(*strided(out), *strided(qkv), *strided(gates), rule.rates, rule.bias, rule.skip, *strided(state)),
            *(worklist.runs(self._queue, batch, len(state)), *rule[:4], power_of_two(rule.key_size, 16), columns),
            EXACT=qkv.dtype == torch.float32,
            num_warps=8,
            num_stages=1,
        )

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
        size, channels = rule.rates.shape
        check_shape(out, len(batch.positions), channels)
        check_shape(state, 0, size * channels)
        columns = 1024 if self.platform.interpreted else 32
        self._queue.launch(
            channel_scan.channel_scan,
            (-(-channels // columns), min(len(out), self.platform.processors)),
            *(*strided(out), *strided(queries), *strided(keys), *strided(values), *strided(gates), *rule),
            *(*strided(state), worklist.runs(self._queue, batch, len(state)), channels),
            *(size, power_of_two(size), columns),
        )

    def sample(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        return self._sampler(logits, draws)
