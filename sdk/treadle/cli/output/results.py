"""Opens what `treadle extract` wrote, to read its records and to correct them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fcntl import LOCK_EX, LOCK_NB, flock
from pathlib import Path
from typing import Any

from treadle.cli.output.job import JobJournal, layout_for
from treadle.cli.output.layouts import FileResult, TableLayout, record_identity
from treadle.cli.output.saved.lines import SavedLines
from treadle.cli.output.saved.revisions import revised
from treadle.cli.output.saved.tables import SavedTable
from treadle.cli.output.views import TextView, WorkbookView, open_view
from treadle.extraction.labels.files import TABLE_SUFFIXES, leads_to_file
from treadle.extraction.labels.text import read_text
from treadle.flags.errors import UsageError
from treadle_types.errors import RequestError

ORIGINAL_KEYS = ("data", "review", "error")  # kept beside a correction, so that `eval` still measures the model
MAX_RECORDS_WRITTEN_AT_ONCE = 500  # in a workbook, which takes seconds to write if it has thousands


class ExtractOutput:
    """JSON lines, a CSV file or a workbook, with or without its journal. Not for use by two threads at once.

    Opening changes nothing. Methods raise a `TreadleError` whose message is for the user.

    Attributes:
        records: Each record, with any edits that a person has made in the file. Change them only through `correct`.
        schema: The JSON Schema, if the journal has it, or else None.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"cannot read {path}: {'it is not a regular file' if path.exists() else 'no such file'}")
        self.path = path
        self._load()
        self.records, self.schema = list(self._current), self._job.header.get("schema")

    def locate(self, record: FileResult) -> Path:
        """The path of a record's input file, whatever the working folder. It may lead into a zip, or be gone."""
        name, folder = record["file"], self._job.output.parent
        if keys := self._keys_by_name.get(name):
            return Path(os.path.normpath(folder / keys.get(id(record), next(iter(keys.values())))))
        # With no journal, the command's working folder is unknown.
        paths = [start / name for start in (folder, Path.cwd(), *folder.parents)]
        return next((path for path in paths if leads_to_file(path)), paths[0])

    def was_example(self, record: FileResult) -> bool:
        """Whether the record's file was among the job's `--examples`, as far as the journal says."""
        examples = self._job.header.get("settings", {}).get("--examples") or ()
        keys = self._keys_by_name.get(record["file"], {}).values()
        # The journal has an example's hash, or the path of one that is inside an archive.
        return any(self._job.entries[key].sha256 in examples for key in keys) or record["file"] in examples

    def correct(self, index: int, data: Any) -> None:
        """Replace a record's data, and mark it as reviewed. The correction is on the disk when this returns.

        Flags are cleared, and changed values lose their sources and confidence. For a large workbook the correction is
        in the journal, and reaches the workbook with `close`, or else with the next `extract` or review.
        """
        old = self.records[index]
        original = old.get("original") or {key: value for key, value in old.items() if key in ORIGINAL_KEYS}
        record = revised(old, json.loads(json.dumps(data))) | {"review": {}, "reviewed": True, "original": original}
        with self._locked():
            position = self._position(index)
            origin = self._origins[position]
            if self._saved:  # first, since it may refuse
                self._save_unsaved(self._saved)
                self._saved.replace(position, record)
                self._saved.save()
            if origin:
                self._job.add_correction(*origin, record)
                self._keys_by_name[record["file"]][id(record)] = origin[0]
            if not self._view:
                self._job.mark_saved()
            elif isinstance(self._view, TextView) or len(self._current) <= MAX_RECORDS_WRITTEN_AT_ONCE:
                self._view.rewrite()
            self._current[position] = self.records[index] = record

    def close(self) -> None:
        """Bring the file up to date with the corrections in its journal. A program that only reads need not call it."""
        if not self._job.unsaved:
            return
        with self._locked():
            if self._view:
                self._view.rewrite()
            elif self._saved:
                self._save_unsaved(self._saved)
                self._saved.save()
                self._job.mark_saved()

    def _load(self) -> None:
        """Take the records from the journal if the file is as it was written, and otherwise from the file."""
        self._job = job = JobJournal(self.path)
        self._stamp = self._read_stamp()
        if job.file.path.exists():
            job.read()
        settings, schema = job.header.get("settings", {}), job.header.get("schema")
        written = list(job.results())
        # Where the journal has each record: its file's key, and its index there.
        places = [(key, index) for key, entry in job.entries.items() for index in range(len(entry.results))]
        self._keys_by_name = defaultdict[str, dict[int, str]](dict)
        self._view: TextView | WorkbookView | None = None
        self._saved: SavedLines | SavedTable | None = None
        layout = layout_for(self.path, schema, settings) if schema is not None or not self._is_table() else None
        if job.header and layout and (view := open_view(job, layout)).is_unedited():
            self._view, self._current, origins = view, written, list[int | None](range(len(written)))
        else:
            if isinstance(layout, TableLayout) or self._is_table():
                self._saved = SavedTable(job.output, written if job.header else None, schema, settings)
                origins = self._saved.origins if job.header else [None] * len(self._saved.records)
            else:
                self._saved = SavedLines(job.output)
                indexes = {record_identity(record): index for index, record in enumerate(written)}
                origins = [indexes.get(record_identity(record)) for record in self._saved.records]
            self._current = [
                written[origin] if origin is not None and places[origin] in job.unsaved else record
                for record, origin in zip(self._saved.records, origins, strict=True)
            ]
        self._origins = [None if origin is None else places[origin] for origin in origins]
        for record, place in zip(self._current, self._origins, strict=True):
            if place:
                self._keys_by_name[record["file"]][id(record)] = place[0]

    def _is_table(self) -> bool:
        if self.path.suffix.lower() in TABLE_SUFFIXES:
            return self.path.suffix.lower() == ".xlsx" or not read_text(self.path).lstrip().startswith('{"')
        return self.path.suffix.lower() not in (".jsonl", ".json") and read_text(self.path).lstrip()[:1] not in "[{"

    def _save_unsaved(self, saved: SavedLines | SavedTable) -> None:
        for position, place in enumerate(self._origins):
            if place in self._job.unsaved:
                saved.replace(position, self._current[position])

    def _position(self, index: int) -> int:
        """Where the file has one of `records` now."""
        record = self.records[index]
        if index < len(self._current) and self._current[index] is record:
            return index
        for position, current in enumerate(self._current):
            if record_identity(current) == record_identity(record) and current.get("data") == record.get("data"):
                return position
        raise UsageError(
            f"the record of {record['file']} in {self.path} was changed since it was opened; open it again"
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other runs out, and take in what they or a person have changed."""
        with ExitStack() as stack:
            try:
                flock(stack.enter_context(self.path.open("rb")), LOCK_EX | LOCK_NB)  # which `extract > OUT` holds
                journal = self._job.file
                if journal.path.exists():
                    journal.lock(self.path)
                    stack.callback(journal.close)
            except (BlockingIOError, RequestError):
                raise UsageError(f"another run is writing {self.path}; save the correction when it has ended") from None
            except OSError as error:
                raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
            if self._stamp != self._read_stamp():
                self._load()
                self._job.file = journal
            self._stamp = None  # if saving fails, what is in memory may differ from the disk
            try:
                if self._job.header:
                    self._job.begin({}, self._job.header.get("schema"))
                yield
            except OSError as error:
                raise UsageError(f"cannot write {self.path}: {error.strerror}") from None
            self._stamp = self._read_stamp()

    def _read_stamp(self) -> object:
        """A value that changes whenever the file or its journal does."""
        statuses = [path.stat() for path in (self.path, self._job.file.path) if path.exists()]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
