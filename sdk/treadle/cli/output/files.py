"""The file of `extract -o`, which survives being killed at any moment.

Results are kept in a journal beside it, OUT.resume: a header line with the format's version and the
job's settings, then a line for each finished file, of which the last for a file counts. OUT is only a view
of the journal, rewritten on opening and closing and appended to between, so no row is lost or doubled.

Rewriting OUT would undo a person's changes, so it is first compared with the journal. The empty file .OUT.pending
exists while the journal is one result ahead of OUT. Without it, missing rows were deleted, and not lost in a crash.
"""

import codecs
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from treadle.bulk.journal import Journal
from treadle.cli.output.layouts import FileResult, OutputLayout, Table
from treadle.flags.errors import UsageError
from treadle_types.system.atomic import atomic_write, sync
from treadle_types.system.file_modes import OWNER_ONLY

FORMAT, VERSION = "treadle-extract", 1
START_AGAIN = "pass --overwrite to start again, or choose another -o"
READER_VARIABLE = "$TREADLE_READER"
MODEL_FILES = "copy of the model"
# A job of the first release may need these to run at all, and its journal lacks them, so there they are not compared.
CHECKED_IF_RECORDED = (READER_VARIABLE, MODEL_FILES, "--base-url", "--max-tokens", "--max-context")
HEADER_START = json.dumps({"format": FORMAT}).removesuffix("}").encode()


class JournalEntry(TypedDict):
    key: str  # the file's path from OUT's folder, so that its spelling and the working folder do not matter
    sha256: str
    result: FileResult


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


class OutputFile:
    """The output and its journal. Opening only checks them, and `writing` is the first to change them."""

    def __init__(self, path: Path, settings: Mapping[str, Any], layout: OutputLayout, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; leave out -o to write to standard output")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        self._given_path = path
        self._path = path.resolve()
        self._header = {"format": FORMAT, "version": VERSION, "settings": dict(settings)}
        self._layout = layout
        self._entries: dict[str, JournalEntry] = {}
        self._rows: dict[str, bytes] = {}
        self._versions: dict[str, list[bytes]] = {}  # each file's rows, in every form in which OUT may hold them
        self._last_key: str | None = None
        self.from_first_release = False  # whether that release began the job that is being resumed
        self._pending = self._path.with_name(f".{self._path.name}.pending")
        self._valid_bytes = 0  # the journal's size without a torn last line; 0 for a new job
        self._journal = Journal(journal_path(self._path))
        self._journal.lock(path)
        try:
            if not overwrite:
                self._resume()
        except BaseException:
            self.close()
            raise

    def has(self, file: str, sha256: Callable[[], str]) -> bool:
        """Whether this file, with this content, has already succeeded."""
        entry = self._entries.get(self.key(file))
        return entry is not None and "error" not in entry["result"] and entry["sha256"] == sha256()

    def count_with(self, files: Iterable[str]) -> int:
        """How many results the output will hold once these files are done."""
        return len({*self._entries, *map(self.key, files)})

    def key(self, file: str) -> str:
        path = Path(file)
        return os.path.relpath(path.parent.resolve() / path.name, self._path.parent)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Start or resume the job, and rewrite OUT when the block ends.

        Yields the path of a `map` checkpoint for results that finish out of order. A complete run removes it.
        """
        checkpoint = self._path.with_name(f".{self._path.name}.checkpoint")
        if self._valid_bytes:
            self._check_unedited()  # again, since a model may have taken minutes to load
        self._journal.make_private()
        self._rewrite_output()
        self._pending.unlink(missing_ok=True)
        self._journal.truncate(self._valid_bytes)
        if not self._valid_bytes:
            checkpoint.unlink(missing_ok=True)
            self._append(self._header)
        try:
            yield checkpoint
        finally:
            self._check_unedited()
            self._rewrite_output()
        checkpoint.unlink(missing_ok=True)

    def write(self, result: FileResult, sha256: str) -> None:
        """Add a file's result to the journal, and then to OUT. `sha256` is empty for a file that could not be read."""
        entry = JournalEntry(key=self.key(result["file"]), sha256=sha256, result=result)
        replaces = entry["key"] in self._entries
        if replaces and not sha256 and "data" in self._entries[entry["key"]]["result"]:
            return  # a file that can no longer be read keeps its earlier result
        self._pending.touch(OWNER_ONLY)
        self._append(entry)
        rows = self._add_entry(entry)
        # A retried file's rows take their old place on closing, and an OUT that was moved away is then written whole.
        if not replaces and self._path.exists():
            with self._path.open("ab") as output:
                output.write(rows)
                sync(output)
        self._pending.unlink()

    def close(self) -> None:
        self._journal.close(remove_if_empty=True)

    def _resume(self) -> None:
        lines = [line for _, line in self._journal.lines()]
        torn = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if not lines and HEADER_START.startswith(torn[: len(HEADER_START)]):
            if self._read_output().strip() not in (b"", _encode(self._layout.header).strip()):
                raise UsageError(
                    f"{self._given_path} exists, with no {journal_path(self._given_path)} to resume by; {START_AGAIN}"
                )
            return
        old_layout = self._layout.without_review()
        try:
            self._check_header(json.loads(lines[0]))
            for line in lines[1:]:
                self._add_entry(entry := json.loads(line))
                if "review" not in entry["result"]:
                    self._versions[entry["key"]].append(_encode(old_layout.lines(entry["result"])))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(f"{journal_path(self._given_path)} is damaged; {START_AGAIN}") from None
        self._check_unedited()
        self._valid_bytes = sum(map(len, lines))

    def _check_header(self, header: Any) -> None:
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            raise UsageError(f"{journal_path(self._given_path)} is from another version of Treadle; {START_AGAIN}")
        settings: Any = self._header["settings"]
        self.from_first_release = READER_VARIABLE not in header["settings"]
        recorded = {name: settings.get(name) for name in CHECKED_IF_RECORDED} | header["settings"]
        changed = [name for name, value in settings.items() if recorded.get(name) != value]
        if different := [name for name in changed if name in recorded]:
            raise UsageError(f"{self._given_path} was made with a different {' and '.join(different)}; {START_AGAIN}")
        if changed:
            flags = " and ".join(changed)
            raise UsageError(
                f"{journal_path(self._given_path)} does not say whether its rows had this {flags}; {START_AGAIN}"
            )

    def _read_output(self) -> bytes:
        return self._path.read_bytes().removeprefix(codecs.BOM_UTF8) if self._path.exists() else b""

    def _check_unedited(self) -> None:
        if self._path.exists() and not self._matches_journal(self._read_output()):
            advice = "move it away to have it written again from the results as they were read"
            raise UsageError(
                f"{self._given_path} was edited after it was written, and is left as it is; {advice}, {START_AGAIN}"
            )

    def _matches_journal(self, written: bytes) -> bool:
        """Whether OUT has each file's rows in their order and nothing else, or was only cut short by a crash."""
        text, position = _normalized(written), 0
        headers = [_encode(layout.header) for layout in (self._layout.without_review(), self._layout)]
        for key, versions in [(None, headers), *self._versions.items()]:
            candidates = [_normalized(rows) for rows in versions]
            if lengths := [len(rows) for rows in candidates if text.startswith(rows, position)]:
                position += max(lengths)
                continue
            if not any(rows.startswith(text[position:-1]) for rows in candidates):
                return False
            # The first release left no marker, but an unfinished JSON line shows a crash too. A short CSV row does not.
            is_torn = not text or (position < len(text) and not written.endswith(b"\n"))
            is_unmarked_crash = self.from_first_release and is_torn and not isinstance(self._layout, Table)
            return key == self._last_key and (self._pending.exists() or is_unmarked_crash)
        return position == len(text)

    def _add_entry(self, entry: JournalEntry) -> bytes:
        key = self._last_key = entry["key"]
        self._entries[key] = entry
        rows = self._rows[key] = _encode(self._layout.lines(entry["result"]))
        self._versions.setdefault(key, []).append(rows)
        return rows

    def _append(self, record: Mapping[str, Any]) -> None:
        self._journal.append(json.dumps(record).encode() + b"\n", durable=True)

    def _rewrite_output(self) -> None:
        content = _encode(self._layout.header) + b"".join(self._rows.values())
        if isinstance(self._layout, Table) and not content.isascii():
            content = codecs.BOM_UTF8 + content  # without it, Excel reads the file in a legacy code page
        with atomic_write(self._path) as output:
            output.write(content)


def _normalized(text: bytes) -> bytes:
    """Remove the differences that an editor makes by only saving: line endings and blank lines."""
    return b"".join(line + b"\n" for line in text.splitlines() if line)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid UTF-8
