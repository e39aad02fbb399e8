"""Reads and writes a labels file."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.extraction.labels.tables import read_table
from treadle.extraction.labels.text import read_text
from treadle_types.errors import RequestError
from treadle_types.system.atomic import atomic_write

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_NOT_A_FILE = re.compile(r"(?:grand |sub)?totals?:?|sum:?|```", re.IGNORECASE)  # a row that ends a table
_BETWEEN_LABELS = re.compile(r"[\s,\[\]]*")  # so that one JSON array reads as its lines would


class Label(NamedTuple):
    """The right record for a file, or for some pages or an attachment of it."""

    file: Path
    data: Any
    attachment: str | None = None
    pages: str | None = None

    @property
    def key(self) -> tuple[str, str | None, str | None]:
        """Equal for two labels of the same record, however their paths are spelt."""
        return os.path.realpath(self.file), self.attachment, self.pages


def read_labels(path: Path) -> list[Label]:
    """The labels in JSON lines or a table. Of several for one record, the last counts. Raises `RequestError`."""
    return list({label.key: label for label in read_every_label(path)}.values())


def read_every_label(path: Path) -> list[Label]:
    """As `read_labels`, but with all of those that name the same file and pages."""
    lines = _table_lines(path) if path.suffix.lower() in TABLE_SUFFIXES else list(_json_lines(path))
    labels = [_label(path.parent, line) for line in lines if "data" in line]
    is_like_results = any("review" in line for line in lines)
    if not is_like_results or any(leads_to_file(label.file) for label in labels):
        return labels
    # A corrected copy of the results has its paths from the folder that `treadle extract` ran in.
    from_here = [_label(Path(), line) for line in lines if "data" in line]
    return from_here if all(leads_to_file(label.file) for label in from_here) else labels


def leads_to_file(path: Path) -> bool:
    """Whether a path leads to a file, or into an archive."""
    return any(map(os.path.isfile, (path, *path.parents)))


def save_label(path: Path, label: Label) -> None:
    """Adds a label to a file of JSON lines, in place of any for the same record. It returns once that is on disk."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise RequestError(f"cannot save labels in {path}: they are JSON lines, so end its name in .jsonl")
    path, key = path.resolve(), label.key
    name = Path(key[0]).name
    # Names are compared first, since resolving every path would make each save slow.
    lines = [
        line
        for line in (_json_lines(path) if path.exists() else ())
        if Path(line["file"]).name != name or _label(path.parent, line).key != key
    ]
    part = {name: value for name in ("attachment", "pages") if (value := getattr(label, name))}
    lines.append({"file": Path(os.path.relpath(key[0], path.parent)).as_posix(), **part, "data": label.data})
    with atomic_write(path) as file:
        for line in lines:
            file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _label(folder: Path, line: dict[str, Any]) -> Label:
    pages = line.get("pages")
    return Label(folder / line["file"], line["data"], line.get("attachment") or None, str(pages) if pages else None)


def _table_lines(path: Path) -> list[dict[str, Any]]:
    lines = read_table(path)
    return [line for line in lines if not _NOT_A_FILE.fullmatch(line["file"]) or (path.parent / line["file"]).is_file()]


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Each object in the file. One with an `error` and no `data` is a file that `treadle extract` failed on."""
    text, decoder, end = read_text(path), json.JSONDecoder(), 0
    while (start := _BETWEEN_LABELS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            line, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise RequestError(f"line {error.lineno} of {path} is not JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            line = None
        if not (isinstance(line, dict) and _is_path(line.get("file")) and line.keys() & {"data", "error"}):
            number = text.count("\n", 0, start) + 1
            raise RequestError(f'line {number} of {path} is not an object with "file" and "data"')
        yield line


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value
