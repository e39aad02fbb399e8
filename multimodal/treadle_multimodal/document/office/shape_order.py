"""Puts the shapes of a slide in reading order. The file has them in the order in which they were drawn."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle_multimodal.document.office.blocks import Block, TableText, row_text


@dataclass(frozen=True, slots=True)
class PlacedShape:
    """A shape's content, and its place in any unit."""

    blocks: list[Block]
    left: float
    top: float
    height: float
    is_title: bool


def in_reading_order(shapes: Iterable[PlacedShape]) -> list[Block]:
    """The title comes first, and then each row of shapes from the left. A row of one-line shapes is one line."""
    rows: list[list[PlacedShape]] = []
    for shape in sorted((s for s in shapes if any(s.blocks)), key=lambda s: (not s.is_title, s.top)):
        first = rows[-1][0] if rows else None
        if first and not first.is_title and shape.top - first.top < min(shape.height, first.height) / 2:
            rows[-1].append(shape)
        else:
            rows.append([shape])
    blocks: list[Block] = []
    for row in rows:
        row.sort(key=lambda shape: shape.left)
        filled = [block for shape in row for block in shape.blocks if block]
        lines = [block for block in filled if isinstance(block, str) and not isinstance(block, TableText)]
        if 1 < len(row) == len(filled) == len(lines):
            blocks.append(row_text(lines))
        else:
            blocks += [block for shape in row for block in shape.blocks]
    return blocks
