"""Walks a grammar as it was given."""

from collections.abc import Iterator

from treadle_types.grammar import Node, OneOf, Repeat, Series


def nodes(grammar: Node | None) -> Iterator[Node]:
    """Each node once, however often it is shared."""
    waiting, seen = [] if grammar is None else [grammar], set()
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        match node:
            case Series(parts) | OneOf(parts):
                waiting += parts
            case Repeat(part):
                waiting.append(part)
