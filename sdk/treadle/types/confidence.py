"""From the probabilities of an answer's tokens to a probability for each of its leaves."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from treadle.types.overrides import AnswerToken, LeafValue, Parent

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|\[\s*+\]|\{\s*+\}|[\[\]{},]|[^\s\[\]{},:"]++')


def confidence(text: str, certainty: Sequence[tuple[int, int, float]], is_json: bool) -> dict[str, float]:
    """A leaf's probability is the product over the spans of `certainty` that overlap it. `text` has been validated."""
    if not is_json:
        return {"": math.prod((probability for _, _, probability in certainty), start=1.0)}
    starts, ends = [token[0] for token in certainty], [token[1] for token in certainty]
    return {
        pointer: math.prod(
            # A number has no closing quote: it is the next token that says 12 and not 12.5.
            (p for *_, p in certainty[bisect_right(ends, start) : bisect_left(starts, end + text[end - 1].isdigit())]),
            start=1.0,
        )
        for pointer, start, end, _ in _leaves(text)
    }


def leaf_certainty(text: str, tokens: Sequence[AnswerToken]) -> list[tuple[int, int, float]]:
    """The span and probability of each leaf of a JSON text, allowing for tokens that the grammar masked."""
    starts, ends = [token.start for token in tokens], [token.end for token in tokens]
    certainty = []
    for _, start, end, parent in _leaves(text):
        value = LeafValue(text, start, end, parent)
        value_tokens = tokens[bisect_right(ends, value.span[0]) : bisect_left(starts, value.span[1])]
        certainty.append((start, end, value.probability(value_tokens)))
    return certainty


def _leaves(text: str) -> Iterator[tuple[str, int, int, Parent]]:
    """The JSON Pointer and span of each scalar and empty container, and what holds it."""
    path: list[int | str | None] = []  # an array's index, or an object's key; None while the key is to come
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token in ("[", "{"):
            path.append(0 if token == "[" else None)
        elif token in ("]", "}"):
            path.pop()
        elif token == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(token).replace("~", "~0").replace("/", "~1")
        else:
            parent: Parent = None if not path else "object" if isinstance(path[-1], str) else "array"
            yield "".join(f"/{step}" for step in path), match.start(), match.end(), parent
