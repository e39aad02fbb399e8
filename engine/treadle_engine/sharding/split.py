"""Which layers, heads, columns and experts of a decoder one process holds."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from treadle_engine.models.spec import DecoderSpec, LayerSpec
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

    def layers(self, spec: DecoderSpec) -> range:
        """Stages hold about as many weights each, the last one counting the head."""
        count = len(spec.layers)
        borrowed = [(getattr(layer.mixer, "borrows", None), index) for index, layer in enumerate(spec.layers)]
        cuts = [at for at in range(1, count) if not any(one is not None and one < at <= by for one, by in borrowed)]
        if self.stages > len(cuts) + 1:
            raise ModelError(
                f"pipeline_parallel={self.stages} is more than the {len(cuts) + 1} stages that this model allows"
            )
        before = list(accumulate((_rough_rows(layer, spec.width) for layer in spec.layers), initial=0))
        edges = [0]
        for stage in range(1, self.stages):
            wanted = (before[-1] + spec.vocabulary) * stage / self.stages
            free = [at for at in cuts[: len(cuts) - (self.stages - 1 - stage)] if at > edges[-1]]
            edges.append(min((abs(before[at] - wanted), at) for at in free)[1])
        return range(*list(pairwise([*edges, count]))[self.stage])


WHOLE = Split()


def spanning(items: range, size: int, offset: int = 0) -> range:
    """The rows or columns of these items, which have `size` each and start at `offset`."""
    return range(offset + items.start * size, offset + items.stop * size)


def _rough_rows(layer: LayerSpec, width: int) -> int:
    return 3 * (width + layer.feed_forward.width * int(getattr(layer.feed_forward, "experts", 1)))
