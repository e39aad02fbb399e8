"""The file of `extract -o`, which survives being killed at any moment.

The truth is an append-only journal beside it, OUT.resume: a header line with the format's version and the
job's settings, then a line for each finished file, of which the last for a file counts. OUT is only a view
of the journal, written anew on opening and closing and appended to between, so no row is lost or doubled.
"""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

from treadle.cli.console import UsageError
from treadle.cli.layouts import Layout, Result, Table

FORMAT, VERSION = "treadle-extract", 1
START_AGAIN = "pass --overwrite to start again, or choose another -o"


class Entry(TypedDict):
    key: str  # the file's path from OUT's folder, so that its spelling and the working folder do not matter
    sha256: str
    result: Result


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


class Output:
    """Opening checks and changes nothing; only `writing` touches an earlier run's work."""

    def __init__(self, path: Path, settings: Mapping[str, Any], layout: Layout, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; leave out -o to write to standard output")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        self._name = path
        self._path = path.resolve()
        self._header = {"format": FORMAT, "version": VERSION, "settings": dict(settings)}
        self._layout = layout
        self._entries: dict[str, Entry] = {}
        self._rows: dict[str, bytes] = {}
        self._sound_bytes = 0  # of the journal, up to a line that a crash tore
        self._journal = self._lock_journal()
        try:
            if self._path.exists() and not overwrite:
                self._resume()
        except BaseException:
            self.close()
            raise

    def has(self, file: str, sha256: Callable[[], str]) -> bool:
        """Whether this file, with this content, has already succeeded."""
        entry = self._entries.get(self.key(file))
        return entry is not None and "error" not in entry["result"] and entry["sha256"] == sha256()

    def key(self, file: str) -> str:
        path = Path(file)
        return os.path.relpath(path.parent.resolve() / path.name, self._path.parent)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives `map` a checkpoint, for the answers that are ready before their turn. It goes when the run ends."""
        checkpoint = self._path.with_name(f".{self._path.name}.checkpoint")
        self._publish()
        self._journal.truncate(self._sound_bytes)
        if not self._sound_bytes:
            checkpoint.unlink(missing_ok=True)
            self._append(self._header)
        try:
            yield checkpoint
        finally:
            self._publish()
        checkpoint.unlink(missing_ok=True)

    def write(self, result: Result, sha256: str) -> None:
        entry = Entry(key=self.key(result["file"]), sha256=sha256, result=result)
        replaces = entry["key"] in self._entries
        if replaces and not sha256 and "data" in self._entries[entry["key"]]["result"]:
            return  # a file that can no longer be read keeps what was read from it
        self._append(entry)
        rows = self._remember(entry)
        if not replaces:  # a retried file's rows take their old place on closing
            with self._path.open("ab") as output:
                output.write(rows)

    def close(self) -> None:
        if not os.fstat(self._journal.fileno()).st_size:
            journal_path(self._path).unlink(missing_ok=True)
        self._journal.close()

    def _lock_journal(self) -> BinaryIO:
        journal = journal_path(self._path).open("a+b")
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            journal.close()
            raise UsageError(f"another run is writing {self._name}") from None
        return journal

    def _resume(self) -> None:
        written = self._path.read_bytes().removeprefix(codecs.BOM_UTF8)
        self._journal.seek(0)
        lines = [line for line in self._journal if line.endswith(b"\n")]
        if not lines:
            if written.strip() not in (b"", _encode(self._layout.header).strip()):
                raise UsageError(f"{self._name} exists, with no {journal_path(self._name)} to resume by; {START_AGAIN}")
            return
        earlier = self._layout.without_review()
        ours = set(_encode(self._layout.header + earlier.header).splitlines())
        try:
            self._check_header(json.loads(lines[0]))
            for line in lines[1:]:
                ours.update(self._remember(entry := json.loads(line)).splitlines())
                if "review" not in entry["result"]:
                    ours.update(_encode(earlier.lines(entry["result"])).splitlines())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(f"{journal_path(self._name)} is damaged; {START_AGAIN}") from None
        # Writing OUT anew would undo a person's corrections. Its last line may be torn, and is not judged.
        if not ours.issuperset(filter(None, written.rpartition(b"\n")[0].splitlines())):
            raise UsageError(f"{self._name} was edited after it was written; {START_AGAIN}")
        self._sound_bytes = sum(map(len, lines))

    def _check_header(self, header: Any) -> None:
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            raise UsageError(f"{journal_path(self._name)} is from another version of Treadle; {START_AGAIN}")
        settings: Any = self._header["settings"]
        if changed := [name for name, value in settings.items() if header["settings"].get(name) != value]:
            raise UsageError(f"{self._name} was made with a different {' and '.join(changed)}; {START_AGAIN}")

    def _remember(self, entry: Entry) -> bytes:
        self._entries[entry["key"]] = entry
        rows = self._rows[entry["key"]] = _encode(self._layout.lines(entry["result"]))
        return rows

    def _append(self, record: Mapping[str, Any]) -> None:
        self._journal.write(json.dumps(record).encode() + b"\n")
        self._journal.flush()
        os.fsync(self._journal.fileno())

    def _publish(self) -> None:
        content = _encode(self._layout.header) + b"".join(self._rows.values())
        if isinstance(self._layout, Table) and not content.isascii():
            content = codecs.BOM_UTF8 + content  # without it, Excel reads the file in a legacy code page
        replace_file(self._path, content)


def replace_file(path: Path, content: bytes) -> None:
    """In one step, so that a crash or a full disk leaves what it held."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as output:
            if path.exists():
                shutil.copymode(path, draft)
            output.write(content)
            output.flush()
            os.fsync(output.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid UTF-8
