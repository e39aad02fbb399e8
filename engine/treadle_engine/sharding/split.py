"""Which layers, heads, columns and experts of a decoder one process holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine.backends.base import Heads
    from treadle_engine.sharding.group import Group

# Columns are dealt out in the largest of these that leaves the shares even: quantized weights are padded to 64 inputs,
# and published codes can be cut at any 16.
UNITS = (256, 128, 64, 32, 16)
UNEVEN_BY = 16  # at worst one unit in so many


@dataclass(frozen=True, slots=True)
class Split:
    """This process is `rank` of the `ranks` that split each layer of `stage`. By default it holds everything."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    whole_experts: bool = False
    group: Group | None = None

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def share(self, count: int, what: str, turn: int = 0) -> range:
        """Where shares are uneven, `turn` moves the larger ones on to other ranks."""
        if count < self.ranks:
            raise ModelError(f"tensor_parallel={self.ranks} is more than this model's {count} {what}")
        place = (self.rank + turn) % self.ranks
        return range(place * count // self.ranks, (place + 1) * count // self.ranks)

    def columns(self, count: int) -> range:
        even = (unit for unit in UNITS if count % (unit * self.ranks) == 0 or count >= unit * self.ranks * UNEVEN_BY)
        unit = next(even, UNITS[-1] if count >= UNITS[-1] * self.ranks else 1)
        own = spanning(self.share(-(-count // unit), "columns in one layer"), unit)
        return range(own.start, min(own.stop, count))

    def heads(self, heads: Heads, turn: int) -> tuple[range, range]:
        """Query heads, and the key heads that they read. With too few key heads, several ranks hold each."""
        each = heads.queries // heads.keys
        if heads.keys >= self.ranks:
            keys = self.share(heads.keys, "key heads", turn)
            return spanning(keys, each), keys
        self.share(heads.queries, "attention heads")
        place = (self.rank + turn) % self.ranks
        key = place * heads.keys // self.ranks
        holders = [other for other in range(self.ranks) if other * heads.keys // self.ranks == key]
        own = Split(holders.index(place), len(holders)).share(each, "query heads to a key head")
        return range(key * each + own.start, key * each + own.stop), range(key, key + 1)

    def experts(self, count: int, width: int) -> tuple[range, range]:
        """Experts, and the hidden columns of each."""
        if self.whole_experts:
            return self.share(count, "experts"), range(width)
        return range(count), self.columns(width)


WHOLE = Split()


def spanning(items: range, size: int, offset: int = 0) -> range:
    """The rows or columns of these items, which have `size` each and start at `offset`."""
    return range(offset + items.start * size, offset + items.stop * size)
