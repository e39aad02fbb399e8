"""What becomes of a record's sources, confidence and flags when its data is changed."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, cast

from treadle.cli.output.layouts import FileResult
from treadle.extraction.schema.pointers import join_pointer


def revised(record: FileResult, data: Any) -> FileResult:
    """The record with new data. What it said about a value is dropped if that has changed, and follows it if moved."""
    pointers = dict(_unchanged(record.get("data"), data, "", ""))
    result: dict[str, Any] = {name: value for name, value in record.items() if name != "error"} | {"data": data}
    for name in result.keys() & {"sources", "confidence", "review"}:
        kept = (pointers | {"": ""}) if name == "review" else pointers
        result[name] = {kept[pointer]: value for pointer, value in result[name].items() if pointer in kept}
    if "data" not in record:
        result |= {"sources": {}, "review": {}, "notices": []}
    return cast(FileResult, result)


def aligned(old: Sequence[Any], new: Sequence[Any]) -> list[int | None]:
    """For each new element, the index of the old one that it is or was changed from. None if it was added."""
    before, after = ([json.dumps(_comparable(element), sort_keys=True) for element in side] for side in (old, new))
    origins: list[int | None] = [None] * len(new)
    for _, old_start, old_end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        for old_index, new_index in zip(range(old_start, old_end), range(new_start, new_end), strict=False):
            origins[new_index] = old_index
    return origins


def _unchanged(old: Any, new: Any, old_pointer: str, new_pointer: str) -> Iterator[tuple[str, str]]:
    """Yield the old and new pointers of each value that is the same."""
    if old == new:
        yield old_pointer, new_pointer
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() & new.keys():
            yield from _unchanged(
                old[key], new[key], old_pointer + join_pointer([key]), new_pointer + join_pointer([key])
            )
    elif isinstance(old, list) and isinstance(new, list):
        for index, origin in enumerate(aligned(old, new)):
            if origin is not None:
                yield from _unchanged(old[origin], new[index], f"{old_pointer}/{origin}", f"{new_pointer}/{index}")


def _comparable(value: Any) -> Any:
    """The value with 2.0 as 2, which is how a browser sends it back."""
    if isinstance(value, dict):
        return {key: _comparable(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_comparable(child) for child in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
