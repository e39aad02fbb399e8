"""Finds the forced tokens that may belong to a JSON value, since only those need logits for confidence."""

import re
from collections.abc import Sequence

from treadle_engine.grammar.nodes import nodes
from treadle_types.grammar import Json, Node

_KEY = rb'(?:[^"\\]|\\.)*+":'
_NOT_A_VALUE = re.compile(
    b"|".join(
        [
            rb"\A" + _KEY,  # the rest of a key
            rb'[\s,{}\[\]]*+"' + _KEY,  # a key, and the punctuation before it
            rb'[}\]][^"]*+\Z',  # closing brackets, and a format's markers after them
            rb",\Z",
        ]
    )
)
_NUMBER_THEN_COMMA = re.compile(rb"\d,?\Z")


def has_json(grammar: Node | None) -> bool:
    """Whether a grammar holds a value under a JSON Schema."""
    return any(isinstance(node, Json) for node in nodes(grammar))


def value_token_indices(before: bytes, forced: Sequence[bytes]) -> list[int]:
    """The indices of the forced tokens that are not plainly keys or punctuation. `before` is the token ahead of them.

    The two tokens after a number count too: they show whether the model meant to go on, as in `1,250`.
    """
    text = b"".join(forced)
    skipped = bytearray(len(text))
    for match in _NOT_A_VALUE.finditer(text):
        skipped[match.start() : match.end()] = b"\1" * len(match[0])
    indices, start, written = [], 0, before[-2:]
    for index, token in enumerate(forced):
        if 0 in skipped[start : start + len(token)] or _NUMBER_THEN_COMMA.search(written):
            indices.append(index)
        start, written = start + len(token), (written + token)[-2:]
    return indices
