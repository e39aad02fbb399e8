"""Finds the record that each label is about."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from treadle.extraction.labels import Label
from treadle_types.errors import RequestError

Line = TypeVar("Line", bound=Mapping[str, Any])
Part: TypeAlias = tuple[str | None, str | None]  # a record's attachment and pages


def pair_labels(labels: Sequence[Label], lines: Sequence[tuple[Path, Line]]) -> list[tuple[Label, Line | None]]:
    """Each label with its record, or None. `lines` has each record's input file.

    Of several labels for one record, the last counts. Labels that name no pages go in order with the records of
    `--each`, if their file has as many. Raises `RequestError` if a label fits several files.
    """
    by_file: defaultdict[str, dict[Part, Line]] = defaultdict(dict)
    by_name: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for path, line in lines:
        by_file[file := os.path.realpath(path)][line.get("attachment"), line.get("pages")] = line
        by_name[_name(path)][file] = None
    repeats = defaultdict(list)
    for label in labels:
        repeats[label.key].append(label)
    labelled = {file for file, _, _ in repeats}
    pairs: list[tuple[Label, Line | None]] = []
    for (file, attachment, pages), same in repeats.items():
        if file not in by_file:
            file = _moved_file(same[-1], [path for path in by_name[_name(same[-1].file)] if path not in labelled])
        records = by_file.get(file, {})
        parts = [line for part, line in records.items() if not pages and attachment in (None, part[0])]
        if (attachment, pages) not in records and len(parts) in (1, len(same)):
            pairs += zip(same[-len(parts) :], parts, strict=True)
        else:
            pairs.append((same[-1], records.get((attachment, pages))))
    return pairs


def _moved_file(label: Label, same_name: Sequence[str]) -> str:
    """A label whose path leads to no file, as after a folder was moved, is matched by the file's name."""
    paths = [path for path in same_name if not _are_other_files(path, label.file)]
    if len(paths) > 1:
        raise RequestError(f"the label of {label.file} fits {paths[0]} and {paths[1]}; give its whole path")
    return paths[0] if paths else ""


def _name(path: Path) -> str:
    return path.name.rpartition("\\")[2]  # a path may have been written on Windows


def _are_other_files(path: str, other: Path) -> bool:
    """Whether both exist, and so are no single file that has moved."""
    return os.path.exists(path) and os.path.exists(other)  # noqa: PTH110 (it takes any name without raising)
