"""Joins the lists of neighbouring parts. Two elements are one if they were read from the same place."""

from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from treadle.extraction.grounding.text_search import letters
from treadle.extraction.parts.cutting import cells_of
from treadle.extraction.schema.fields import ListField
from treadle.extraction.sources import SourceText, Span
from treadle.extraction.values import ABSENT, Branch, Leaf, leaves_of

MAX_OVERLAPPING = 16  # earlier parts that one may overlap, once they have been cut again


class PartAnswer(NamedTuple):
    """What one part gave for a field. Its spans are those of the whole text."""

    node: Any
    body: Span


def merge_lists(
    field: ListField | None, found: Sequence[PartAnswer], source_text: SourceText, notices: list[str]
) -> Branch:
    """The elements of all the parts in the document's order, with those at the cuts once."""
    lists = [
        [element for element in node.children if not (_is_invented(element, source_text) or _is_header(element, body))]
        for node, body in found
    ]
    names_things = not any(map(_has_repeats, lists))
    for later, (_, body) in enumerate(found):
        for earlier in reversed(range(max(later - MAX_OVERLAPPING, 0), later)):
            if _intersect(before := found[earlier].body, body):
                overlap = Span(max(before.start, body.start), min(before.end, body.end))
                lists[earlier], lists[later] = _join(lists[earlier], lists[later], overlap)
    elements, seen = [], set()
    for element in _in_order(lists, [part.body.start for part in found]):
        is_unique = (field and field.is_unique) or (names_things and _is_mention(element, source_text))
        if not (is_unique and _values(element) in seen):
            elements.append(element)
            seen.add(_values(element))
    merged = Branch(elements, all(part.node.nullable for part in found), any(part.node.is_required for part in found))
    if invented := [element for part in found for element in part.node.children if _is_invented(element, source_text)]:
        example = next((leaf.answer for leaf in leaves_of(invented[0]) if leaf.answer is not None), None)
        reason = f"{len(invented)} of the model's elements, such as {example!r:.60}, are not printed and were left out"
        (notices if elements else merged.reasons).append(reason)
    if field and len(elements) > (limit := field.limits.get("maxItems", len(elements))):
        merged.reasons.append(f"{len(elements)} were found, and the schema allows only the first {limit}")
        del elements[int(limit) :]
    return merged


def _join(earlier: Sequence[Any], later: Sequence[Any], overlap: Span) -> tuple[list[Any], list[Any]]:
    """Both lists, with each element that both have only in the later one."""
    tail, head = (
        [(index, element) for index, element in enumerate(elements) if any(_places(element, overlap))]
        for elements in (earlier, later)
    )
    pairs = [(_agreement(first, second, overlap), i, j) for i, first in tail for j, second in head]
    joined = list(later)
    taken: dict[int, int] = {}
    for agreement, i, j in sorted(pairs, key=lambda pair: -pair[0]):
        if agreement >= 0 and i not in taken and j not in taken.values():
            taken[i], joined[j] = j, _combined(earlier[i], later[j], overlap)
    return [element for index, element in enumerate(earlier) if index not in taken], joined


def _agreement(first: Any, second: Any, overlap: Span) -> int:
    """How many more fields two elements have in the same place than in different ones. Negative if they share none."""
    shared = {
        name
        for name, span in _places(first, overlap)
        for other_name, other in _places(second, overlap)
        if name == other_name and _intersect(span, other)
    }
    others = {leaf.name: leaf for leaf in _own_leaves(second) if leaf.is_printed}
    differing = [
        leaf
        for leaf in _own_leaves(first)
        if leaf.is_printed and leaf.name not in shared and (other := others.get(leaf.name))
        # A value that many rows have, such as the currency, may be printed anywhere.
        if leaf.value != other.value or (any(_places(leaf, overlap)) and any(_places(other, overlap)))
    ]
    return len(shared) - len(differing) if shared else -1


def _combined(first: Any, second: Any, overlap: Span, prefers_first: bool | None = None) -> Any:
    """One element from two readings of it. The part in which it is further from the cut saw more of it."""
    if prefers_first is None:
        middle = median_low(span.start for _, span in _places(first, overlap))
        prefers_first = 2 * middle < overlap.start + overlap.end
    best, other = (first, second) if prefers_first else (second, first)
    if isinstance(best, Leaf) and isinstance(other, Leaf):
        return _better_leaf(best, other)
    if not (isinstance(first, Branch) and isinstance(second, Branch)):
        return other if best is None else best
    if isinstance(first.children, list) and isinstance(second.children, list):
        best.children = _in_order(_join(first.children, second.children, overlap), [0, overlap.start])
    elif isinstance(first.children, dict) and isinstance(second.children, dict):
        both = {
            key: _combined(child, second.children[key], overlap, prefers_first)
            for key, child in first.children.items()
            if key in second.children
        }
        best.children = (best.children or other.children) | both
    return best


def _better_leaf(best: Leaf, other: Leaf) -> Leaf:
    if not (best.is_printed and other.is_printed):
        return other if other.is_printed or best.answer is None else best
    # The cut may have shortened one.
    if any(_intersect(span, other_span) for span in best.spans for other_span in other.spans):
        return max(best, other, key=lambda leaf: sum(end - start for start, end in leaf.spans))
    if best.value != other.value and other.value is not ABSENT:
        best.reasons.append(f"it may be {best.value!r:.80} or {other.value!r:.80}")
    return best


def _in_order(lists: Sequence[Sequence[Any]], starts: Sequence[int]) -> list[Any]:
    """The elements by where they are printed. One that is not printed stays after the one before it."""
    placed = []
    for elements, position in zip(lists, starts, strict=True):
        for element in elements:
            leaves = [leaf for leaf in leaves_of(element) if leaf.is_printed]
            if offsets := [leaf.spans[0].start for leaf in leaves if leaf.field.kind != "choice"]:
                position = sorted(offsets)[len(offsets) // 2]  # the first may be in a heading or a header
            placed.append((position, element))
    return [element for _, element in sorted(placed, key=lambda entry: entry[0])]


def _is_invented(element: Any, source_text: SourceText) -> bool:
    """Whether it has values and none is printed. Models write such a row for a part that has no rows."""
    leaves = [leaf for leaf in leaves_of(element) if leaf.field.kind != "choice" and leaf.answer is not None]
    return source_text.is_complete and bool(leaves) and not any(leaf.is_printed or leaf.is_judged for leaf in leaves)


def _is_header(element: Any, body: Span) -> bool:
    """Whether it was read from the header that was put over its part, which may be an earlier part's first row."""
    return any(_places(element, Span(0, body.start))) and not any(_places(element, body))


def _is_mention(element: Any, source_text: SourceText) -> bool:
    """Whether it names a thing, as a party or a topic does, which a long document mentions many times."""
    leaves = list(leaves_of(element))
    lines = (source_text.line_around(leaf.spans[0]) for leaf in leaves if leaf.is_printed)
    is_words = all(leaf.field.kind in ("text", "choice") for leaf in leaves)
    return is_words and not any(cells_of(source_text.text[start : min(end, start + 500)]) for start, end in lines)


def _has_repeats(elements: Sequence[Any]) -> bool:
    return len(set(map(_values, elements))) < len(elements)


def _values(element: Any) -> tuple[Any, ...]:
    return tuple(
        letters(leaf.value) if leaf.field.kind == "text" and isinstance(leaf.value, str) else repr(leaf.value)
        for leaf in leaves_of(element)
    )


def _places(element: Any, within: Span) -> Iterator[tuple[str, Span]]:
    """The name and span of each value that is printed within a span. A choice's word may be there by chance."""
    for leaf in leaves_of(element):
        if leaf.field.kind != "choice":
            yield from ((leaf.name, span) for span in leaf.spans if _intersect(span, within))


def _own_leaves(node: Any) -> Iterator[Leaf]:
    """Those that are in no list inside it."""
    if isinstance(node, Leaf) and node.field.kind != "choice":
        yield node
    elif isinstance(node, Branch) and isinstance(node.children, dict):
        for child in node.children.values():
            yield from _own_leaves(child)


def _intersect(first: Span, second: Span) -> bool:
    return first.start < second.end and second.start < first.end
