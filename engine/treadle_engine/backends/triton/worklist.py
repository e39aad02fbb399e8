"""Plans on the host, once a step, what the kernels of every layer need to know of its rows. Padding is left out."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.backends.triton.device import Device, Ints, address_key, host
from treadle_engine.quantization.formats import round_up
from treadle_engine.scheduling.plan import PAGE_TOKENS

SHORT_RUN = 8  # a sequence with no more rows than this is attended to row by row
MIN_SPLIT_KEYS = 128
MIN_TILE_SPLIT_KEYS = 512  # a tile's split has many more results to write and merge


class AttentionWork(NamedTuple):
    """The int32 work lists of paged attention.

    Each list but `bounds` is a count and then its items. An item of `tiles` or `splits` is a first row, a count of
    rows, a page table, and the keys' start and end. A tile adds its first row's place among the splits, and the count
    of splits that each of its rows has.
    """

    bounds: Tensor  # [rows, 2]: the first and last visible position
    tiles: Tensor  # 7 entries an item: rows of a prompt, with all of their keys or a split of them
    splits: Tensor  # 5 entries an item: one row, with a split of its keys
    merges: Tensor  # 3 entries an item: a row whose keys are split, its first split and its count of splits


class ExpandedSequences(NamedTuple):
    """Which sequences of a step get the expanded form of latent attention."""

    min_rows: int
    capacity: int  # the most tokens that they may have in all

    def chooses(self, counts: Ints, lengths: Ints) -> NDArray[np.bool_]:
        """For each sequence, from its rows in the step and its tokens so far."""
        wanted = (counts >= self.min_rows) & (lengths <= self.capacity)
        return wanted & ((lengths * wanted).cumsum() <= self.capacity)


def padded(values: Ints, rows: int, filler: int) -> Ints:
    """Pads `values` to `rows` rows with `filler`, and flattens them."""
    result = np.full((rows, *values.shape[1:]), filler, np.int32)
    result[: len(values)] = values
    return result.ravel()


def check_range(values: Ints, first_key: int, end: int, name: str) -> Ints:
    if len(values) and not first_key <= values.min() <= values.max() < end:
        raise ValueError(f"{name} out of range")
    return values


def slots(device: Device, batch: Batch, cache_pages: int) -> Tensor:
    """The cache slot of each row, int32 [rows], with -1 for padding."""
    positions, tables, pages = map(host, batch[:3])

    def fill(live_rows: int) -> Ints:
        entries = check_range(tables[:live_rows] + positions[:live_rows] // PAGE_TOKENS, 0, len(pages), "position")
        found = check_range(pages[entries], 0, cache_pages, "page") * PAGE_TOKENS + positions[:live_rows] % PAGE_TOKENS
        return padded(found, len(positions), -1)

    return device.feed(("slots", address_key(*batch[:3])), len(positions), len(positions), fill)


def row_positions(device: Device, batch: Batch) -> Tensor:
    """The position of each row, int32 [rows]."""
    positions, rows = host(batch.positions), len(batch.positions)
    key = "row positions", address_key(batch.positions)
    return device.feed(key, rows, rows, lambda live_rows: padded(positions[:live_rows], rows, 0))


def page_tables(device: Device, batch: Batch, cache_pages: int) -> Tensor:
    """As much of `batch.pages` as the rows reach. Entries that no row sees may hold anything, and are made harmless."""
    reach, tables, pages = host(batch.positions if batch.reach is None else batch.reach), *map(host, batch[1:3])

    def fill(live_rows: int) -> Ints:
        used = (
            check_range(tables[:live_rows] + reach[:live_rows] // PAGE_TOKENS, 0, len(pages), "position").max(initial=0)
            + 1
        )
        clipped: Ints = pages[:used].clip(0, cache_pages - 1)
        return clipped

    return device.feed(("pages", address_key(*batch[:4]), cache_pages), len(tables), len(pages), fill)


def runs(device: Device, batch: Batch, state_slots: int) -> Tensor:
    """A count, then for each sequence its first row, its row count, its state slot and its first position."""
    assert batch.slots is not None
    positions, tables, sequence_slots = host(batch.positions), host(batch.tables), host(batch.slots)

    def fill(live_rows: int) -> Ints:
        firsts, counts = _runs(tables[:live_rows])
        return _count_and_items(
            firsts, counts, check_range(sequence_slots[firsts], 0, state_slots, "slot"), positions[firsts]
        )

    return device.feed(("runs", address_key(*batch)), len(tables), 1 + 4 * len(tables), fill)


def paged(
    device: Device,
    batch: Batch,
    window: int,
    tile_rows: int,
    extra_splits: int,
    tile_splits: int,
    expansion: ExpandedSequences | None = None,
) -> AttentionWork:
    """Plans paged attention: long runs of rows become tiles, and keys are split so that all processors have work.

    `tile_rows` is 0 if no rows are tiled. Untiled rows have at most `extra_splits` more splits than there are rows.
    A tile is split if it has more than one in `tile_splits` of all the tiles' keys.
    """
    positions, tables = host(batch.positions), host(batch.tables)
    reaches, rows = positions if batch.reach is None else host(batch.reach), len(positions)
    max_tiles = rows // tile_rows + rows // SHORT_RUN + tile_splits if tile_rows else 0
    sizes = [round_up(size, 4) for size in (2 * rows, 1 + 7 * max_tiles, 1 + 5 * (rows + extra_splits), 1 + 3 * rows)]

    def fill(live_rows: int) -> Ints:
        reach = reaches[:live_rows]
        first_key = np.maximum(positions[:live_rows] + 1 - window, 0) if window else np.zeros_like(reach)
        untiled, tiles = np.arange(live_rows, dtype=np.int32), np.zeros(1, np.int32)
        merges: list[tuple[Ints, Ints, Ints]] = []
        # A sequence's rows are consecutive, so this finds any that has more than SHORT_RUN.
        if tile_rows and (tables[:live_rows][SHORT_RUN:] == tables[:live_rows][:-SHORT_RUN]).any():
            firsts, counts = _runs(tables[:live_rows])
            long = counts > SHORT_RUN
            tiled = long & ~expansion.chooses(counts, positions[firsts] + counts) if expansion else long
            work_tiles = _tiles(firsts[tiled], counts[tiled], tile_rows, tables, first_key, reach)
            tiles, merged = _split_tiles(work_tiles, tile_splits, rows + extra_splits)
            merges.append(merged)
            untiled = untiled[np.repeat(~long, counts)]

        lengths = reach[untiled] + 1 - first_key[untiled]
        size = round_up(max(MIN_SPLIT_KEYS, -(-int(lengths.sum()) // extra_splits)), 64)
        owner, offset, parts = _cut(lengths, size)
        row = untiled[owner]
        start = first_key[row] + offset
        splits = _count_and_items(row, np.ones_like(row), tables[row], start, np.minimum(start + size, reach[row] + 1))
        merges.append((untiled, parts.cumsum() - parts, parts))
        return _concatenate_padded(
            sizes,
            np.stack([first_key, reach], 1).ravel(),
            tiles,
            splits,
            _count_and_items(*map(np.concatenate, zip(*merges, strict=True))),
        )

    key = ("paged", address_key(*batch[:4]), window, tile_rows, extra_splits, tile_splits, expansion)
    return AttentionWork(*device.feed(key, rows, sum(sizes), fill).split(sizes))


def expanded(
    device: Device, batch: Batch, cache_pages: int, expansion: ExpandedSequences, tile_rows: int
) -> list[Tensor]:
    """The cache slots of the tokens to expand, end to end, and the tiles of their sequences' rows. Each is counted."""
    (positions, tables, pages), rows = map(host, batch[:3]), len(batch.positions)
    sizes = [round_up(1 + 5 * (rows // tile_rows + rows // expansion.min_rows), 4), 1 + expansion.capacity]

    def fill(live_rows: int) -> Ints:
        firsts, counts = _runs(tables[:live_rows])
        chosen = expansion.chooses(counts, lengths := positions[firsts] + counts)
        firsts, counts, lengths = firsts[chosen], counts[chosen], lengths[chosen]
        owner, token, _ = _cut(lengths, 1)
        entries = check_range(tables[firsts[owner]] + token // PAGE_TOKENS, 0, len(pages), "position")
        found = check_range(pages[entries], 0, cache_pages, "page") * PAGE_TOKENS + token % PAGE_TOKENS
        owner, offset, _ = _cut(counts, tile_rows)
        first, count = firsts[owner] + offset, np.minimum(counts[owner] - offset, tile_rows)
        start = (lengths.cumsum() - lengths)[owner]
        query_positions = start + positions[firsts[owner]] + offset
        tiles = _longest_first(first, count, query_positions, start, query_positions + count)
        return _concatenate_padded([sizes[0], 1 + len(found)], tiles, _count_and_items(found))

    key = "expanded", address_key(*batch[:3]), expansion, tile_rows
    fed = device.feed(key, rows, sum(sizes), fill)
    return [fed[sizes[0] :], fed[: sizes[0]]]


def packed(device: Device, starts: Tensor, tile_rows: int) -> tuple[Tensor, ...]:
    """The bounds and tiles of an encoder's sequences, whose keys are their own rows."""
    labels, rows = host(starts), len(starts)
    sizes = [round_up(2 * rows, 4), 1 + 5 * rows]

    def fill(live_rows: int) -> Ints:
        firsts, counts = _runs(labels[:live_rows])
        first_key, reach = np.repeat(firsts, counts), np.repeat(firsts + counts - 1, counts)
        return _concatenate_padded(
            sizes,
            np.stack([first_key, reach], 1).ravel(),
            _longest_first(*_tiles(firsts, counts, tile_rows, first_key, first_key, reach)),
        )

    return device.feed(("packed", address_key(starts), tile_rows), rows, sum(sizes), fill).split_with_sizes(sizes)


def _runs(labels: Ints) -> tuple[Ints, Ints]:
    """Where each stretch of equal labels begins, and its length."""
    edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1)).astype(np.int32)
    return edges[:-1], np.diff(edges)


def _cut(lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cuts lengths into pieces of at most `size`. Returns each piece's owner and offset, and each owner's count."""
    pieces = -(-lengths // size)
    owner = np.repeat(np.arange(len(lengths), dtype=np.int32), pieces)
    return owner, (np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]) * size, pieces


def _tiles(firsts: Ints, counts: Ints, tile_rows: int, tables: Ints, first_key: Ints, reach: Ints) -> tuple[Ints, ...]:
    owner, offset, _ = _cut(counts, tile_rows)
    first, count = firsts[owner] + offset, np.minimum(counts[owner] - offset, tile_rows)
    return first, count, tables[first], first_key[first], reach[first + count - 1] + 1


def _split_tiles(tiles: tuple[Ints, ...], shares: int, first_split: int) -> tuple[Ints, tuple[Ints, Ints, Ints]]:
    """Cuts the keys of tiles that have more than their share. Returns the work list, and the fields of the merges."""
    first, count, table, start, end = tiles
    size = round_up(max(MIN_TILE_SPLIT_KEYS, -(-int((end - start).sum()) // shares)), 128)
    owner, offset, parts = _cut(end - start, size)
    split_rows = count * (parts > 1)
    base = first_split + (split_rows * parts).cumsum() - split_rows * parts
    begin = start[owner] + offset
    keys = begin, np.minimum(begin + size, end[owner])
    items = _longest_first(first[owner], count[owner], table[owner], *keys, base[owner] + offset // size, parts[owner])
    tile, row, _ = _cut(split_rows, 1)
    return items, (first[tile] + row, base[tile] + row * parts[tile], parts[tile])


def _longest_first(*fields: Ints) -> Ints:
    """A work list of tiles, in an order that has the programs finish at about the same time."""
    order = np.argsort(fields[3] - fields[4], kind="stable")
    return _count_and_items(*(field[order] for field in fields))


def _count_and_items(*fields: Ints) -> Ints:
    result = np.empty(1 + len(fields) * len(fields[0]), np.int32)
    result[0] = len(fields[0])
    for index, field in enumerate(fields, 1):
        result[index :: len(fields)] = field
    return result


def _concatenate_padded(sizes: list[int], *sections: Ints) -> Ints:
    result = np.zeros(sum(sizes), np.int32)
    for start, section in zip(accumulate(sizes, initial=0), sections, strict=False):
        result[start : start + len(section)] = section
    return result
