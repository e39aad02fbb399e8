"""OUT as a view of its journal: writes it, and tells whether a person has changed it since."""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treadle.cli.output.job import JobJournal
from treadle.cli.output.layouts import FileResult, OutputLayout, TableLayout
from treadle_types.system.atomic import atomic_write, sync
from treadle_types.system.file_modes import OWNER_ONLY


class TextView:
    """JSON lines or CSV, to which each file's rows are appended.

    The empty file .OUT.pending exists while the journal is one file ahead of OUT. Without it, missing rows were
    deleted, and not lost in a crash.
    """

    def __init__(self, job: JobJournal, layout: OutputLayout) -> None:
        self._job, self._layout, self._path = job, layout, job.output
        self._pending = self._path.with_name(f".{self._path.name}.pending")
        self._encoded: dict[int, tuple[FileResult, bytes]] = {}  # by the result's id, which holding it keeps unique

    def is_blank(self) -> bool:
        return self._read().strip() in (b"", encode(self._layout.header).strip())

    def is_unedited(self) -> bool:
        """Whether OUT has each file's rows in their order and nothing else, or was only cut short by a crash."""
        written = self._read()
        text, position = _normalized(written), 0
        for key, versions in self._versions():
            candidates = [_normalized(rows) for rows in versions]
            if lengths := [len(rows) for rows in candidates if text.startswith(rows, position)]:
                position += max(lengths)
                continue
            if not any(rows.startswith(text[position:-1]) for rows in candidates):
                return False
            # The first release left no marker, but an unfinished JSON line shows a crash too. A short CSV row does not.
            is_torn = not text or (position < len(text) and not written.endswith(b"\n"))
            is_unmarked_crash = self._job.from_first_release and is_torn and not isinstance(self._layout, TableLayout)
            return key == self._job.last_key and (self._pending.exists() or is_unmarked_crash)
        return position == len(text)

    def rewrite(self) -> None:
        content = encode(self._layout.header) + self._rows(self._job.results())
        with atomic_write(self._path) as output:
            output.write(with_byte_order_mark(content) if isinstance(self._layout, TableLayout) else content)
        self._pending.unlink(missing_ok=True)
        self._job.mark_saved()

    @contextmanager
    def adding(self, key: str) -> Iterator[None]:
        """Show the entry that the block adds to the journal."""
        is_new = key not in self._job.entries
        self._pending.touch(OWNER_ONLY)
        yield
        # A retried file's rows take their old place on closing, and an OUT that was moved away is then written whole.
        if is_new and self._path.exists():
            with self._path.open("ab") as output:
                output.write(self._rows(self._job.entries[key].results))
                sync(output)
        self._pending.unlink()

    def _read(self) -> bytes:
        return self._path.read_bytes().removeprefix(codecs.BOM_UTF8) if self._path.exists() else b""

    def _versions(self) -> Iterator[tuple[str | None, list[bytes]]]:
        """Yield the header, and then each file's rows, in every form in which OUT may hold them."""
        old_layout = self._layout.without_review() if isinstance(self._layout, TableLayout) else self._layout
        yield None, [encode(layout.header) for layout in (old_layout, self._layout)]
        for key, entry in self._job.entries.items():
            versions = [*self._job.earlier.get(key, ()), entry.results]
            forms = [self._rows(results) for results in versions]
            if self._job.from_first_release:
                forms += [encode("".join(map(old_layout.lines, results))) for results in versions]
            yield key, forms

    def _rows(self, results: Iterable[FileResult]) -> bytes:
        rows = []
        for result in results:
            if id(result) not in self._encoded:
                self._encoded[id(result)] = result, encode(self._layout.lines(result))
            rows.append(self._encoded[id(result)][1])
        return b"".join(rows)


class WorkbookView:
    """An Excel workbook, which can only be written whole. It is unedited if the journal has its digest."""

    GROWTH = 1.5  # between two writes, so that all of a job's writes cost a few times the last

    def __init__(self, job: JobJournal, table: TableLayout) -> None:
        self._job, self._table, self._path = job, table, job.output
        self._files_written = 0

    def is_blank(self) -> bool:
        return not (self._path.exists() and self._path.stat().st_size)

    def is_unedited(self) -> bool:
        return hashlib.sha256(self._path.read_bytes()).hexdigest() in self._job.workbooks

    def rewrite(self) -> None:
        from treadle.cli.output.workbook import build_workbook

        content = build_workbook(self._table, self._job.results(), self._path)
        self._job.add_workbook(hashlib.sha256(content).hexdigest())
        with atomic_write(self._path) as output:
            output.write(content)
        self._job.mark_saved()
        self._files_written = len(self._job.entries)

    @contextmanager
    def adding(self, key: str) -> Iterator[None]:
        """Show the entry that the block adds to the journal, now or with later ones."""
        yield
        if len(self._job.entries) >= self._files_written * self.GROWTH and (self.is_blank() or self.is_unedited()):
            self.rewrite()


def open_view(job: JobJournal, layout: OutputLayout) -> TextView | WorkbookView:
    """The kind of view that the output's name asks for."""
    if isinstance(layout, TableLayout) and job.output.suffix.lower() == ".xlsx":
        return WorkbookView(job, layout)
    return TextView(job, layout)


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid UTF-8


def with_byte_order_mark(table: bytes) -> bytes:
    """Without the mark, Excel reads a CSV file in a legacy code page."""
    return table if table.isascii() else codecs.BOM_UTF8 + table


def _normalized(text: bytes) -> bytes:
    """Remove the differences that an editor makes by only saving: line endings and blank lines."""
    return b"".join(line + b"\n" for line in text.splitlines() if line)
