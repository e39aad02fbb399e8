"""Boxes on a page."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
Box = Sequence[float]  # left, top, right, bottom
GRID = 64  # squares along a page's edge, in a BoxIndex


def in_fractions(box: Box, size: tuple[float, float]) -> Box:
    """The part of a box in points that is on the page."""
    return [min(max(edge / length, 0.0), 1.0) for edge, length in zip(box, size * 2, strict=True)]


def turned_box(box: Box, quarter_turns: int) -> list[float]:
    """Where a box in fractions lies once its page is turned anticlockwise."""
    left, top, right, bottom = box
    for _ in range(quarter_turns % 4):
        left, top, right, bottom = top, 1 - right, bottom, 1 - left
    return [left, top, right, bottom]


def area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def intersection(box: Box, other: Box) -> Box:
    return max(box[0], other[0]), max(box[1], other[1]), min(box[2], other[2]), min(box[3], other[3])


def union(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def share_inside(box: Box, other: Box) -> float:
    return area(intersection(box, other)) / (area(box) or 1)


class BoxIndex(Generic[T]):
    """Finds the things near a box without looking at all of them. Boxes are in fractions of the page."""

    def __init__(self, entries: Iterable[tuple[Box, T]] = ()) -> None:
        self._squares: defaultdict[tuple[int, int], list[tuple[Box, T]]] = defaultdict(list)
        for box, value in entries:
            self.add(box, value)

    def add(self, box: Box, value: T) -> None:
        for square in _squares(box):
            self._squares[square].append((box, value))

    def overlapping(self, box: Box) -> Iterator[tuple[Box, T]]:
        """An entry may come more than once."""
        for square in _squares(box):
            for entry in self._squares.get(square, ()):
                other = entry[0]
                if other[0] < box[2] and box[0] < other[2] and other[1] < box[3] and box[1] < other[3]:
                    yield entry

    def covers(self, box: Box, share: float) -> bool:
        """Whether the entries together take up that share of a box."""
        return sum(share_inside(box, other) for other in {tuple(other) for other, _ in self.overlapping(box)}) >= share


def _squares(box: Box) -> list[tuple[int, int]]:
    left, top, right, bottom = (int(min(max(edge, 0), 1) * GRID) for edge in box)
    return [(x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)]
