"""The caches, and the launches of attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle_engine.backends.base import Batch, BlockSparsity, Heads
from treadle_engine.backends.triton import tiles, worklist
from treadle_engine.backends.triton.device import Device, check_shape, strided
from treadle_engine.backends.triton.kernels import attention as kernels
from treadle_engine.backends.triton.matrices import FP8_TYPES, MAX_VALUES
from treadle_engine.backends.triton.tiles import Tile, power_of_two
from treadle_engine.quantization.formats import FLOAT_TYPES
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_types.errors import ModelError

assert PAGE_TOKENS == 16, "the kernels are written for pages of 16"

MAX_UNTILED_ROWS = 8  # in a step with no more rows than this, no tiles are launched
PROGRAMS_PER_PROCESSOR = 8  # for untiled rows: enough that few processors idle while the last ones finish
TILES_PER_PROCESSOR = 2  # with fewer, the tiles of long contexts are split along their keys


def new_cache(device: Device, pages: int, width: int, parts: int, dtype: str) -> Tensor:
    """Allocates [pages, PAGE_TOKENS * width]. An 8-bit cache adds a float32 scale for each of a token's `parts`."""
    if dtype in FLOAT_TYPES:
        return device.empty(FLOAT_TYPES[dtype], pages, PAGE_TOKENS * width)
    if dtype == "int8":
        return device.empty(torch.int8, pages, PAGE_TOKENS * (width + 4 * parts))
    platform = device.platform
    if not (variant := platform.fp8 if dtype == "fp8" else "e5m2" if platform.converts_e5m2 else None):
        raise ModelError(f"kv_dtype={dtype!r} needs a card with {dtype}, which {platform.card} is not; use 'int8'")
    return device.empty(FP8_TYPES[variant], pages, PAGE_TOKENS * (width + 4 * parts))


def scales_of(cache: Tensor, width: int) -> Tensor | None:
    """A view of an 8-bit cache's float32 scales, [pages, PAGE_TOKENS * parts]. None for a cache of floats."""
    return cache.view(torch.float32)[:, PAGE_TOKENS * width // 4 :] if cache.itemsize == 1 else None


def destination(device: Device, cache: Tensor | None, batch: Batch | None, width: int) -> dict[str, Any]:
    """The arguments with which a kernel writes tokens to the cache."""
    if cache is None or batch is None:
        return {"cache": None, "scales": None, "page_stride": 0, "slots": None, "MAX_VALUE": 0}
    return {
        "cache": cache,
        "scales": scales_of(cache, width),
        "page_stride": cache.stride(0),
        "slots": worklist.slots(device, batch, len(cache)),
        "MAX_VALUE": MAX_VALUES.get(cache.dtype, 0),
    }


class AttentionShape(NamedTuple):
    """The head sizes from which attention's tiles and kernel constants follow."""

    heads: Heads
    rope_dim: int = 0  # for latent attention, the rope columns beside the latent, which is both key and value
    by_head: bool = False  # a tile has one query head, not all that share a key head

    @property
    def group(self) -> int:
        return self.heads.queries // self.heads.keys

    def tile(self, device: Device, rows: int, queries: Tensor, keys: Tensor) -> Tile:
        sizes = power_of_two(self.heads.size, 16), self.rope_dim and power_of_two(self.rope_dim, 16)
        return tiles.attention(device.platform, rows, *sizes, queries.itemsize, keys.itemsize)

    def tile_heads(self, tile: Tile) -> int:
        return 1 if self.by_head else min(self.group, tile.rows)

    def tokens(self, tile: Tile) -> int:
        return tile.rows // self.tile_heads(tile)

    def programs(self, tile: Tile) -> int:
        """The programs to launch for each item of work."""
        return self.heads.keys * -(-self.group // self.tile_heads(tile))

    def constants(self, tile: Tile, sparsity: BlockSparsity | None = None) -> dict[str, int]:
        return {
            "HEADS": self.heads.queries,
            "GROUP": self.group,
            "SIZE": self.heads.size,
            "ROPE_DIM": self.rope_dim,
            "SIZE_TILE": power_of_two(self.heads.size, 16),
            "ROPE_TILE": power_of_two(self.rope_dim, 16),
            "GROUP_TILE": self.tile_heads(tile),
            "ROWS": tile.rows,
            "KEYS": tile.columns,
            **tile.options,
            **(_sparse_arguments(sparsity, self.tile_heads(tile)) if sparsity else {}),
        }


def _sparse_arguments(pattern: BlockSparsity, tile_heads: int) -> dict[str, int]:
    distinct = pattern.stride // math.gcd(pattern.step, pattern.stride)  # after this many heads, the blocks repeat
    return {
        "local": pattern.local,
        "block_offset": pattern.offset,
        "BLOCK": pattern.block,
        "STRIDE": pattern.stride,
        "STEP": pattern.step,
        "VERTICALS": min(tile_heads, distinct),
    }


def paged(
    device: Device,
    out: Tensor,
    queries: Tensor,
    shape: AttentionShape,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    cap: float = 0.0,
    slopes: Tensor | None = None,
    distance_bias: Tensor | None = None,
    expansion: worklist.ExpandedSequences | None = None,
    sparsity: BlockSparsity | None = None,
) -> None:
    """Launches paged attention: prompts in tiles of rows, single rows, and then the merge of keys that were split.

    The prompts that `expansion` chooses are left out.
    """
    heads, rows = shape.heads, len(out)
    check_shape(out, len(batch.positions), heads.queries * heads.size)
    if not rows:
        return
    max_distance = None
    if distance_bias is not None:
        check_shape(distance_bias, heads.queries, distance_bias.shape[1] | 1)
        distance_bias, max_distance = distance_bias.contiguous(), distance_bias.shape[1] // 2
    positions = worklist.row_positions(device, batch) if sparsity or max_distance is not None else None
    scoring = scale * math.log2(math.e), cap / scale if cap else None, slopes, distance_bias, positions, max_distance
    # Where heads see different blocks, a prompt's tile of one head skips the most.
    prompt = shape._replace(by_head=bool(sparsity and sparsity.step % sparsity.stride))
    wide = shape.tile(device, 128, queries, cache)
    narrow = shape.tile(device, min(power_of_two(shape.group, 16), 64), queries, cache)
    extra_splits = -(-PROGRAMS_PER_PROCESSOR * device.platform.processors // shape.programs(narrow))
    tile_rows = prompt.tokens(wide) if rows > MAX_UNTILED_ROWS else 0
    tile_splits = -(-TILES_PER_PROCESSOR * device.platform.processors // prompt.programs(wide))
    work = worklist.paged(device, batch, window, tile_rows, extra_splits, tile_splits, expansion)
    # Tiles that are split make at most twice `tile_splits` items, and each has a row for each of its tokens.
    splits = rows + extra_splits + 2 * tile_splits * min(tile_rows, rows)
    partials, lse = (
        device.empty(torch.float32, splits, out.shape[1]),
        device.empty(torch.float32, splits, heads.queries),
    )

    scales = scales_of(cache, heads.keys * (heads.size + (shape.rope_dim or heads.size)))
    value_scales = None if scales is None else scales[:, PAGE_TOKENS * heads.keys :]
    stored = cache, cache[:, PAGE_TOKENS * heads.keys * heads.size :], scales, value_scales, cache.stride(0)
    sources = *strided(queries), *stored, worklist.page_tables(device, batch, len(cache))
    if tile_rows:
        grid = prompt.programs(wide), max(-(-rows // tile_rows), tile_splits) + 2
        arguments = *strided(out), *sources, work.tiles, work.bounds, sinks, partials, lse, *scoring
        device.launch(kernels.attend, grid, *arguments, **prompt.constants(wide, sparsity))

    grid = shape.programs(narrow), min(rows, 2 * extra_splits) + extra_splits
    split_arguments = *strided(None), *sources, work.splits, work.bounds, None, partials, lse, *scoring
    device.launch(kernels.attend, grid, *split_arguments, **shape.constants(narrow, sparsity))

    size = power_of_two(heads.size, 16)
    head_tile = max(1, min(tiles.elements(device.platform) // (4 * size), power_of_two(heads.queries)))
    grid = -(-heads.queries // head_tile), min(rows, device.platform.processors)
    merge_arguments = *strided(out), partials, lse, work.merges, sinks, heads.queries, heads.size, size, head_tile, 16
    device.launch(kernels.merge, grid, *merge_arguments)


def packed(device: Device, out: Tensor, qkv: Tensor, heads: Heads, scale: float, starts: Tensor) -> None:
    """Launches an encoder's attention over sequences packed end to end."""
    check_shape(out, len(starts), heads.queries * heads.size)
    check_shape(qkv, len(starts), heads.qkv_width)
    if not len(out):
        return
    shape = AttentionShape(heads)
    tile = shape.tile(device, 128, qkv, qkv)
    bounds, items = worklist.packed(device, starts, shape.tokens(tile))
    keys, values = qkv[:, heads.queries * heads.size :].chunk(2, 1)
    sources = *strided(qkv), keys, values, None, None, qkv.stride(0), None
    grid = shape.programs(tile), 2 * -(-len(out) // shape.tokens(tile))
    arguments = *strided(out), *sources, items, bounds, None, None, None, scale * math.log2(math.e), *[None] * 5
    device.launch(kernels.attend, grid, *arguments, **shape.constants(tile))
