"""From the probabilities of an answer's tokens to a probability for each of its leaves."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|\[\s*+\]|\{\s*+\}|[\[\]{},]|[^\s\[\]{},:"]++')


def confidence(text: str, certainty: Sequence[tuple[int, int, float]], is_json: bool) -> dict[str, float]:
    """A leaf's probability is the product over the tokens that wrote it. `text` has been validated."""
    if not is_json:
        return {"": math.prod((probability for _, _, probability in certainty), start=1.0)}
    starts, ends = [token[0] for token in certainty], [token[1] for token in certainty]
    return {
        pointer: math.prod(
            (p for _, _, p in certainty[bisect_right(ends, start) : bisect_left(starts, end)]), start=1.0
        )
        for pointer, start, end in _leaves(text)
    }


def _leaves(text: str) -> Iterator[tuple[str, int, int]]:
    """The JSON Pointer and span of each scalar and empty container."""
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
            # A number has no closing quote: it is the next token that says 12 and not 12.5.
            yield "".join(f"/{step}" for step in path), match.start(), match.end() + token[-1].isdigit()
