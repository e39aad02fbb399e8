"""Finds the record that each label is about."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle.extraction.labels import Label
from treadle_types.errors import RequestError

Line = TypeVar("Line", bound=Mapping[str, Any])


def pair_labels(labels: Sequence[Label], lines: Sequence[tuple[Path, Line]]) -> list[tuple[Label, Line | None]]:
    """Each label with its record, or None. `lines` has each record's input file.

    A label whose path leads to no file, as after a folder was moved, is matched by the file's name. Raises
    `RequestError` if several files have that name.
    """
    by_name: defaultdict[tuple[Any, ...], dict[str, Line]] = defaultdict(dict)
    for path, line in lines:
        by_name[_name(path), line.get("attachment"), line.get("pages")][os.path.realpath(path)] = line
    by_path = {(path, *key[1:]): line for key, named in by_name.items() for path, line in named.items()}
    labelled = {label.key[0] for label in labels}
    pairs = []
    for label in labels:
        found = by_path.get(label.key)
        if found is None:
            named = by_name.get((_name(label.file), label.attachment, label.pages), {})
            paths = [path for path in named if path not in labelled and not _are_other_files(path, label.file)]
            if len(paths) > 1:
                raise RequestError(f"the label of {label.file} fits {paths[0]} and {paths[1]}; give its whole path")
            found = named[paths[0]] if paths else None
        pairs.append((label, found))
    return pairs


def _name(path: Path) -> str:
    return path.name.rpartition("\\")[2]  # a path may have been written on Windows


def _are_other_files(one: str, other: Path) -> bool:
    """Whether both exist, and so are no single file that has moved."""
    return os.path.exists(one) and os.path.exists(other)  # noqa: PTH110 (it takes any name without raising)
