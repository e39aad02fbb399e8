"""Grounds a whole answer, so that each element of a list has its sources on its own row of the document."""

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.sources import Span
from treadle.extraction.values import Branch, Leaf, ground_leaf

MAX_ROWS_TRIED = 4  # for one element, whose name may also stand in a heading or in other rows


def ground_leaves(node: Any, grounder: Grounder, near: int = 0) -> None:
    """Gives each leaf the value that its answer stands for. The elements of a list are looked for in turn."""
    for member in _members(node):
        if isinstance(member, Leaf):
            ground_leaf(member, grounder, near)
        else:
            position = near
            for element in member.children:
                position = _ground_element(element, grounder, position)


def _members(node: Any) -> Iterator[Leaf | Branch]:
    """The leaves and lists in a node, without what is inside the lists."""
    if isinstance(node, Branch) and isinstance(node.children, dict):
        for child in node.children.values():
            yield from _members(child)
    elif isinstance(node, Leaf | Branch):
        yield node


def _ground_element(element: Any, grounder: Grounder, near: int) -> int:
    """Finds the row by its longest text, since numbers repeat. Gives the offset at which to look for the next."""
    members = list(_members(element))
    leaves = [member for member in members if isinstance(member, Leaf)]
    leaves.sort(key=lambda leaf: (leaf.field.kind != "text", -len(str(leaf.answer))))
    anchor = None
    for leaf in leaves:
        ground_leaf(leaf, grounder, near)
        if anchor is None and leaf.is_printed and leaf.field.kind != "choice":
            anchor = leaf
    end = near
    if anchor:
        others = [leaf for leaf in members if isinstance(leaf, Leaf) and leaf is not anchor and leaf.is_printed]
        end = _ground_best_row(anchor, others, grounder, near)
    for member in members:
        if isinstance(member, Branch):
            for child in member.children:
                end = _ground_element(child, grounder, end)
    return end


def _ground_best_row(anchor: Leaf, others: Sequence[Leaf], grounder: Grounder, near: int) -> int:
    """Of the next few places where the anchor is printed, takes the first with the most of the others on its line."""
    counts: dict[int, int] = {}  # by the offset from which the anchor was looked for
    position = near
    while len(counts) < MAX_ROWS_TRIED and position not in counts:
        counts[position], end = _ground_row(anchor, others, grounder, position)
        if counts[position] == len(others):
            return end
        # A row that has some of the values is the right one: an element may run over several lines.
        if counts[position] or _span(anchor).start < position:
            break
        position = _span(anchor).end
    return _ground_row(anchor, others, grounder, max(counts, key=counts.__getitem__))[1]


def _ground_row(anchor: Leaf, others: Sequence[Leaf], grounder: Grounder, near: int) -> tuple[int, int]:
    """Gives the number of the others that are on the anchor's line, and where the last value on it ends."""
    ground_leaf(anchor, grounder, near)
    taken = [_span(anchor)]
    line = grounder.source_text.line_around(taken[0])
    start = max(line.start, near) if near <= taken[0].start else line.start  # prose has several elements on a line
    for leaf in others:
        ground_leaf(leaf, grounder, start)
        first = span = _span(leaf)
        # A price and an amount may be equal, and a name may hold a number.
        while any(span.start < other.end and other.start < span.end for other in taken):
            ground_leaf(leaf, grounder, span.end)
            if not span.end <= _span(leaf).start < line.end:
                ground_leaf(leaf, grounder, start)
                span = first
                break
            span = _span(leaf)
        if line.start <= span.start < line.end:
            taken.append(span)
    return len(taken) - 1, max(span.end for span in taken)


def _span(leaf: Leaf) -> Span:
    return leaf.spans[0] if leaf.spans else Span(0, 0)
