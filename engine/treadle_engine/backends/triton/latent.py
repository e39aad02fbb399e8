"""The launches of latent attention, in its absorbed and its expanded form."""

import math

import torch
from torch import Tensor

from treadle_engine.backends.base import Batch, Heads, Latent, UpProjections
from treadle_engine.backends.triton import attention, tiles, worklist
from treadle_engine.backends.triton.device import Device, check_shape, strided
from treadle_engine.backends.triton.kernels import latent as kernels
from treadle_engine.backends.triton.products import Epilogue, Matmuls
from treadle_engine.backends.triton.tiles import power_of_two

# A graph's buffers have fixed sizes, so a step expands at most this much. Sequences that do not fit stay absorbed.
MAX_EXPANDED_BYTES = 512 << 20
MAX_TOKENS_PER_ROW = 32


def attend(
    device: Device,
    products: Matmuls,
    out: Tensor,
    queries: Tensor,
    latent: Latent,
    up: UpProjections,
    cache: Tensor,
    batch: Batch,
    scale: float,
) -> None:
    """Launches both forms. The absorbed one leaves garbage in the rows that the expanded one then writes."""
    rows, nope_dim, value_size = len(out), up.absorb.form.inputs, up.values.form.outputs
    check_shape(out, len(batch.positions), latent.heads * value_size)
    check_shape(queries, rows, latent.heads * (nope_dim + latent.rope_dim))
    expansion = None
    if 0 < up.expand_from <= rows:
        capacity = min(MAX_TOKENS_PER_ROW * rows, MAX_EXPANDED_BYTES // (up.expand.form.outputs * out.itemsize))
        expansion = worklist.ExpandedSequences(up.expand_from, capacity)

    by_head = queries[:rows].view(-1, nope_dim + latent.rope_dim)
    absorbed = device.empty(out.dtype, rows * latent.heads, latent.size)
    products.linear(absorbed[:, : latent.rank], by_head[:, :nope_dim], up.absorb, Epilogue())
    absorbed[:, latent.rank :].copy_(by_head[:, nope_dim:])
    latents = device.empty(out.dtype, rows, latent.heads * latent.rank)
    shape = attention.AttentionShape(Heads(latent.heads, 1, latent.rank), latent.rope_dim)
    absorbed = absorbed.view(rows, latent.heads * latent.size)
    attention.paged(device, latents, absorbed, shape, cache, batch, scale, expansion=expansion)
    products.linear(out.view(-1, value_size), latents.view(-1, latent.rank), up.values, Epilogue())
    if expansion is None:
        return

    sizes = nope_dim, latent.rope_dim, value_size
    nope_tile, rope_tile, value_tile = (power_of_two(size, 16) for size in sizes)
    tile = tiles.attention(device.platform, 128, nope_tile, rope_tile, out.itemsize, out.itemsize, value_tile)
    slots, items = worklist.expanded(device, batch, len(cache), expansion, tile.rows)
    tokens = _gather(device, out.dtype, latent, cache, slots, expansion.capacity)
    expanded = device.empty(out.dtype, expansion.capacity, up.expand.form.outputs)
    products.first_rows(expanded, tokens[:, : latent.rank], up.expand, slots[:1])
    device.launch(
        kernels.attend_expanded,
        (latent.heads, -(-rows // tile.rows) + 1),
        *(*strided(out), *strided(queries), expanded, *strided(tokens[:, latent.rank :]), items),
        *(scale * math.log2(math.e), latent.heads, *sizes, nope_tile, rope_tile, value_tile, tile.rows, tile.columns),
        **tile.options,
    )


def _gather(device: Device, dtype: torch.dtype, latent: Latent, cache: Tensor, slots: Tensor, capacity: int) -> Tensor:
    """[capacity, rank + rope_dim], whose first rows are the cached tokens in `slots`."""
    tokens, tile = device.empty(dtype, capacity, latent.size), tiles.whole_rows(device.platform, latent.size)
    tile = tile._replace(rows=max(tile.rows, 2))  # Ascend's port cannot divide a tensor of one slot
    grid = (min(-(-capacity // tile.rows), attention.PROGRAMS_PER_PROCESSOR * device.platform.processors),)
    sources = cache, attention.scales_of(cache, latent.size), cache.stride(0), slots
    device.launch(kernels.gather, grid, tokens, *sources, latent.rank, latent.rope_dim, **tile.constants)
    return tokens
