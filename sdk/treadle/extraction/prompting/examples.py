"""The caller's worked examples: pairs of an input and its answer, or a file of labels."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_jsonable_python

from treadle.intake.messages import read_turns
from treadle.types.request import Turn
from treadle_types.errors import RequestError


class Example(NamedTuple):
    turns: tuple[Turn, ...]
    answer: Any  # JSON data


def read_examples(examples: Any) -> list[Example]:
    pairs = read_labels(Path(examples)) if isinstance(examples, str | os.PathLike) else examples or ()
    pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise RequestError("examples must be a list of (input, answer) pairs, or the path of a labels file")
    try:
        return [Example(read_turns(input), to_jsonable_python(answer, by_alias=True)) for input, answer in pairs]
    except PydanticSerializationError as error:
        raise RequestError(f"an example's answer is not JSON data: {error}") from None


def read_labels(path: Path) -> list[tuple[Path, Any]]:
    """Each file that a labels file names, and its answer."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    pairs = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                label = json.loads(line)
                pairs.append((path.parent / label["file"], label["data"]))
            except (ValueError, LookupError, TypeError):
                raise RequestError(f'line {number} of {path} is not JSON in UTF-8 with "file" and "data"') from None
            if not os.path.exists(pairs[-1][0]):  # noqa: PTH110 (it takes any name without raising)
                raise RequestError(f"line {number} of {path} names {label['file']!r}, which does not exist")
    if not pairs:
        raise RequestError(f"{path} has no examples")
    return pairs
