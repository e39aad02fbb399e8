"""A few rows of a prompt against a long context are shared among many programs."""

import pytest
import torch

from tests.engine.backends.accelerated import triton_backend
from tests.engine.backends.test_ops import agree, paged_steps
from treadle_engine.backends.base import Batch, BlockSparsity, Heads

pytest.importorskip("triton")

from treadle_engine.backends.triton import worklist


class Host:
    def feed(self, key, rows, size, fill):
        return torch.from_numpy(fill(rows))


def plan(start, count, tile_splits=33):
    positions = torch.arange(start, start + count, dtype=torch.int32)
    work = worklist.paged(Host(), Batch(positions, positions * 0, positions), 0, 32, 100, tile_splits)
    return work.tiles[1 : 1 + 7 * work.tiles[0]].view(-1, 7), work.merges[1 : 1 + 3 * work.merges[0]].view(-1, 3)


@pytest.mark.parametrize("count", [9, 32, 100, 500])
def test_a_long_context_fills_the_processors_within_the_planned_room(count):
    tiles, merges = plan(32_000, count)
    assert 30 <= len(tiles) <= 2 * 33 and merges[:, 0].tolist() == list(range(count))
    splits = [split for _, first, parts in merges.tolist() for split in range(first, first + parts)]
    written = [first + row * parts for _, rows, *_, first, parts in tiles.tolist() for row in range(rows)]
    assert sorted(written) == splits and splits[-1] < count + 100 + 2 * 33 * min(32, count)


@pytest.mark.parametrize(("start", "count"), [(0, 500), (4096, 4096)])
def test_short_contexts_and_full_steps_are_not_split(start, count):
    tiles, merges = plan(start, count)
    assert len(tiles) == -(-count // 32) and not len(merges)


@pytest.mark.parametrize(
    ("window", "dtype", "spans", "tolerance"),
    [(0, "float32", False, 2e-5), (140, "float32", True, 2e-5), (0, "int8", False, 4e-3)],
)
def test_split_tiles_agree_with_the_reference(monkeypatch, window, dtype, spans, tolerance):
    """Splits end inside tiles, so that some rows see none of a split's keys."""
    monkeypatch.setattr(worklist, "MIN_TILE_SPLIT_KEYS", 128)
    steps = [[(0, 250), (0, 1)], [(250, 20), (1, 12)], [(270, 9), (13, 1)]]
    heads, backend = Heads(4, 2, 24), triton_backend(processors=32)
    agree(backend, lambda ops: paged_steps(ops, heads, dtype, window, steps, sinks=True, spans=spans), tolerance)


def test_splits_may_begin_anywhere_in_a_block_sparse_pattern(monkeypatch):
    monkeypatch.setattr(worklist, "MIN_TILE_SPLIT_KEYS", 128)
    steps, pattern = [[(0, 250)], [(250, 20)], [(270, 1)]], BlockSparsity(48, 1, 2, 1, 1)
    heads, backend = Heads(2, 1, 24), triton_backend(processors=16)
    agree(backend, lambda ops: paged_steps(ops, heads, "float32", 0, steps, sparsity=pattern), 2e-5)
