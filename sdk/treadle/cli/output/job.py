"""The journal of `extract -o`, OUT.resume, of which OUT is a view.

The first line has the format's version, the job's settings and the schema. Each other line is one of:

    {"key", "sha256", "results"}   a finished file's records. The last such line for a file counts.
    {"key", "index", "corrected"}  a person's correction of one of those records
    {"saved": true}                OUT has every correction so far
    {"workbook": SHA256}           OUT is about to be replaced by a workbook with this digest

Version 1 had no schema, and only {"key", "sha256", "result"}. It is upgraded before anything is added to it.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from treadle.bulk.journal import Journal
from treadle.cli.output.layouts import FileResult, JsonLinesLayout, OutputLayout, TableLayout
from treadle.flags.errors import UsageError

FORMAT, VERSION = "treadle-extract", 2
START_AGAIN = "pass --overwrite to start again, or choose another -o"
READER_VARIABLE = "$TREADLE_READER"
LABELS_SUFFIX = ".labels.jsonl"
HEADER_START = json.dumps({"format": FORMAT}).removesuffix("}").encode()


class FileEntry(NamedTuple):
    """One finished file."""

    sha256: str  # empty if it could not be read
    results: list[FileResult]


def journal_path(output: Path) -> Path:
    """The journal that belongs to an output."""
    return output.with_name(output.name + ".resume")


def labels_path(output: Path) -> Path:
    """Where `treadle review` saves corrections by default."""
    return output.with_name(output.stem + LABELS_SUFFIX)


def is_of_a_job(path: Path) -> bool:
    """Whether a file is the output, the journal or the labels of any job, and so no document."""
    if path.name.endswith(LABELS_SUFFIX):
        return True
    journal = path if path.suffix == ".resume" else journal_path(path)
    if not journal.is_file():
        return False
    with journal.open("rb") as file:
        return file.read(len(HEADER_START)) == HEADER_START


def layout_for(output: Path | None, schema: Any, settings: Mapping[str, Any]) -> OutputLayout:
    """The layout that the output's name and the job's flags ask for."""
    if settings.get("--rows") is None and not (output and output.suffix.lower() in (".csv", ".xlsx")):
        return JsonLinesLayout()
    return TableLayout(
        schema, settings.get("--rows") or "", bool(settings.get("--confidence")), bool(settings.get("--each"))
    )


class JobJournal:
    """A job's results. A file's key is its path from OUT's folder, so the working folder does not matter."""

    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.file = Journal(journal_path(self.output))
        self.header: dict[str, Any] = {}  # empty until a job has begun
        self.entries: dict[str, FileEntry] = {}
        self.earlier = defaultdict[str, list[list[FileResult]]](list)  # replaced results, which OUT may still hold
        self.unsaved: set[tuple[str, int]] = set()  # the key and index of each correction that OUT may lack
        self.workbooks: set[str] = set()
        self.last_key: str | None = None
        self._valid_bytes = 0  # the size without a torn last line

    @property
    def from_first_release(self) -> bool:
        return bool(self.header) and READER_VARIABLE not in self.header["settings"]

    def key(self, file: str) -> str:
        path = Path(file)
        return os.path.relpath(path.parent.resolve() / path.name, self.output.parent)

    def results(self) -> Iterator[FileResult]:
        """Every record, in the order of the files."""
        return chain.from_iterable(entry.results for entry in self.entries.values())

    def read(self) -> None:
        """Load the file. Raises `UsageError` if it is damaged, or from a later version."""
        try:
            for offset, line in self.file.lines():
                if not line.endswith(b"\n") and (offset or HEADER_START.startswith(line[: len(HEADER_START)])):
                    break
                if offset:
                    self._apply(json.loads(line))
                else:
                    self._read_header(json.loads(line))
                self._valid_bytes = offset + len(line)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(f"{self.file.path} is damaged; {START_AGAIN}") from None

    def begin(self, settings: Mapping[str, Any], schema: Any) -> None:
        """Make the file ready for new lines. A job that has begun keeps its own settings."""
        self.file.make_private()
        self.file.truncate(self._valid_bytes)
        header = {"format": FORMAT, "version": VERSION, "settings": self.header.get("settings", settings)}
        if (header := header | {"schema": schema}) != self.header:
            kept = (line for offset, line in self.file.lines() if offset)
            self.file.rewrite(chain([_line(header)], kept))
            self.header, self._valid_bytes = header, self.file.path.stat().st_size

    def add(self, key: str, entry: FileEntry) -> None:
        self._append({"key": key, **entry._asdict()})

    def add_correction(self, key: str, index: int, result: FileResult) -> None:
        self._append({"key": key, "index": index, "corrected": result})

    def add_workbook(self, sha256: str) -> None:
        self._append({"workbook": sha256})

    def mark_saved(self) -> None:
        if self.unsaved:
            self._append({"saved": True})

    def _read_header(self, header: Any) -> None:
        if header["format"] != FORMAT or header["version"] not in (1, VERSION):
            raise UsageError(f"{self.file.path} is from another version of Treadle; {START_AGAIN}")
        self.header = header | {"settings": dict(header["settings"])}

    def _append(self, line: Mapping[str, Any]) -> None:
        self._valid_bytes = self.file.append(data := _line(line), durable=True) + len(data)
        self._apply(line)

    def _apply(self, line: Mapping[str, Any]) -> None:
        """Take in one line of the file. The module's docstring lists their kinds."""
        if "workbook" in line:
            self.workbooks.add(line["workbook"])
            return
        if "saved" in line:
            self.unsaved.clear()
            self.earlier.clear()
            return
        if (key := line["key"]) in self.entries:
            self.earlier[key].append(self.entries[key].results)
        if "corrected" in line:
            self.entries[key] = FileEntry(self.entries[key].sha256, list(self.entries[key].results))
            self.entries[key].results[line["index"]] = line["corrected"]
            self.unsaved.add((key, line["index"]))
            return
        results = [line["result"]] if "result" in line else line["results"]
        if not all(isinstance(result["file"], str) for result in results):
            raise ValueError("a result names no file")
        self.entries[key], self.last_key = FileEntry(line["sha256"], results), key


def _line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"
