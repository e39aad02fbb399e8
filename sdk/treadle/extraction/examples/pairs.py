"""The caller's worked examples: pairs of an input and its answer, or a file of labels."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_jsonable_python

from treadle.extraction.labels import Label, read_labels
from treadle.extraction.labels.files import leads_to_file
from treadle.intake.messages import read_turns
from treadle.types.request import Turn
from treadle_types.errors import RequestError
from treadle_types.media import Document, Media


class Example(NamedTuple):
    """An input and its right answer."""

    turns: tuple[Turn, ...]
    answer: Any  # JSON data


def read_examples(examples: Any) -> list[Example]:
    """Validates the `examples` argument. Raises `RequestError`."""
    if isinstance(examples, str | os.PathLike):
        examples = [(labelled_item(label), label.data) for label in example_labels(Path(examples))]
    pairs = list(examples or ()) if isinstance(examples or (), Iterable) else [examples]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise RequestError("examples must be a list of (input, answer) pairs, or the path of a labels file")
    try:
        return [Example(read_turns(input), to_jsonable_python(answer, by_alias=True)) for input, answer in pairs]
    except PydanticSerializationError as error:
        raise RequestError(f"an example's answer is not JSON data: {error}") from None


def example_labels(path: Path) -> list[Label]:
    """The labels in a file, which must have some, and all their files."""
    if not (labels := read_labels(path)):
        raise RequestError(f"{path} has no examples")
    for label in labels:
        if not leads_to_file(label.file):
            raise RequestError(f"{path} names {label.file}, which does not exist")
    return labels


def labelled_item(label: Label) -> Media:
    """The file that a label is about, or its part of that file."""
    if label.pages or label.attachment:
        return Document(label.file, pages=label.pages, attachment=label.attachment)
    return Media(label.file)
