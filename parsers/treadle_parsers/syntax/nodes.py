"""Builders that keep grammar trees small."""

import re

from treadle_types.grammar import Marker, Node, OneOf, Repeat, Series

NOTHING = Series(())


def series(*parts: Node) -> Node:
    """The parts in order, with nested series flattened and neighbouring markers joined."""
    flat: list[Node] = []
    for part in parts:
        for node in part.parts if isinstance(part, Series) else (part,):
            if isinstance(node, Marker) and flat and isinstance(flat[-1], Marker):
                flat[-1] = Marker(flat[-1].text + node.text)
            elif node != Marker(""):
                flat.append(node)
    return flat[0] if len(flat) == 1 else Series(tuple(flat))


def one_of(*options: Node) -> Node:
    return options[0] if len(options) == 1 else OneOf(options)


def optional(part: Node) -> Node:
    return Repeat(part, 0, 1)


def separated(part: Node, separator: Node, minimum: int = 1, maximum: int | None = None) -> Node:
    """Between `minimum` and `maximum` of `part`, with `separator` between them."""
    if maximum == 0:
        return NOTHING
    further = Repeat(series(separator, part), max(minimum - 1, 0), None if maximum is None else maximum - 1)
    at_least_one = part if maximum == 1 else series(part, further)
    return at_least_one if minimum else optional(at_least_one)


def in_order(members: list[tuple[Node, bool]], separator: Node) -> Node:
    """Each (member, is required) in turn, with `separator` between those that are present."""
    if separator == NOTHING:
        return series(*(node if required else optional(node) for node, required in members))
    later = [series(separator, node) if required else optional(series(separator, node)) for node, required in members]
    for index, (node, required) in enumerate(members):
        if required:
            earlier = [optional(series(member, separator)) for member, _ in members[:index]]
            return series(*earlier, node, *later[index + 1 :])
    starts = [series(node, *later[index + 1 :]) for index, (node, _) in enumerate(members)]
    return optional(one_of(*starts)) if members else NOTHING


def regex_literal(text: str) -> str:
    """Unlike `re.escape`, this writes only the escapes that ECMA-262 has too."""
    return re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text)
