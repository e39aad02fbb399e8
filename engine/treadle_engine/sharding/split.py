"""Which layers, heads, columns and experts of a decoder one process holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine.backends.base import Heads
    from treadle_engine.sharding.group import ParallelGroup

# Columns are divided in the largest of these units that keeps shares even. Quantized weights are padded to 64 inputs,
# and published codes can be cut at any 16.
UNITS = (256, 128, 64, 32, 16)
MIN_UNITS_PER_RANK = 16  # so that shares differ by at most one part in this many


@dataclass(frozen=True, slots=True)
class ShardSpec:
    """This process's place in the model: `rank` of `ranks` in tensor parallelism, in `stage` of `stages`."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    expert_parallel: bool = False
    group: ParallelGroup | None = None

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def share(self, count: int, subject: str, rotation: int = 0) -> range:
        """This rank's range of `count` items. `rotation` varies which ranks get the larger of uneven shares."""
        if count < self.ranks:
            raise ModelError(f"tensor_parallel={self.ranks} is more than this model's {count} {subject}")
        position = (self.rank + rotation) % self.ranks
        return range(position * count // self.ranks, (position + 1) * count // self.ranks)

    def columns(self, count: int) -> range:
        """This rank's range of a layer's `count` columns."""
        even = (
            unit
            for unit in UNITS
            if count % (unit * self.ranks) == 0 or count >= unit * self.ranks * MIN_UNITS_PER_RANK
        )
        unit = next(even, UNITS[-1] if count >= UNITS[-1] * self.ranks else 1)
        local = scale_range(self.share(-(-count // unit), "columns in one layer"), unit)
        return range(local.start, min(local.stop, count))

    def heads(self, heads: Heads, rotation: int) -> tuple[range, range]:
        """This rank's query heads and KV heads. With fewer KV heads than ranks, each is replicated."""
        queries_per_key = heads.queries // heads.keys
        if heads.keys >= self.ranks:
            keys = self.share(heads.keys, "key heads", rotation)
            return scale_range(keys, queries_per_key), keys
        self.share(heads.queries, "attention heads")
        position = (self.rank + rotation) % self.ranks
        key = position * heads.keys // self.ranks
        holders = [other for other in range(self.ranks) if other * heads.keys // self.ranks == key]
        local = ShardSpec(holders.index(position), len(holders)).share(queries_per_key, "query heads to a key head")
        return range(key * queries_per_key + local.start, key * queries_per_key + local.stop), range(key, key + 1)

    def experts(self, count: int, width: int) -> tuple[range, range]:
        """This rank's experts, and its intermediate columns of each."""
        if self.expert_parallel:
            return self.share(count, "experts"), range(width)
        return range(count), self.columns(width)


UNSHARDED = ShardSpec()


def scale_range(items: range, size: int, offset: int = 0) -> range:
    """The rows or columns of these items, which have `size` each and start at `offset`."""
    return range(offset + items.start * size, offset + items.stop * size)
