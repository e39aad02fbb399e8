"""The file of `extract -o`, which survives being killed at any moment.

Results are kept in a journal beside it. OUT is only a view of the journal, rewritten on opening and closing, so no row
is lost or doubled. Rewriting OUT would undo a person's changes, so it is first compared with the journal.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.cli.console import notice
from treadle.cli.output.job import READER_VARIABLE, START_AGAIN, FileEntry, JobJournal, journal_path
from treadle.cli.output.layouts import FileResult, OutputLayout, record_identity
from treadle.cli.output.views import open_view
from treadle.flags.errors import UsageError

MODEL_FILES = "copy of the model"
# A job of the first release may need these to run at all, and its journal lacks them, so there they are not compared.
CHECKED_IF_RECORDED = (READER_VARIABLE, MODEL_FILES, "--base-url", "--max-tokens", "--max-context")


class OutputFile:
    """The output and its journal. Opening only checks them, and `writing` is the first to change them."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], schema: Any, layout: OutputLayout, overwrite: bool
    ) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; leave out -o to write to standard output")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        self._path, self._settings, self._schema = path, settings, schema
        self.job = JobJournal(path)
        self._view = open_view(self.job, layout)
        self.job.file.lock(path)
        try:
            if not overwrite:
                self._resume()
        except BaseException:
            self.close()
            raise

    def has(self, file: str, sha256: Callable[[], str]) -> bool:
        """Whether this file, with this content, has already succeeded."""
        entry = self.job.entries.get(self.job.key(file))
        if entry is None or not entry.results or any("error" in result for result in entry.results):
            return False
        return not entry.sha256 or entry.sha256 == sha256()  # with none, a person typed an unreadable file's record

    def count_with(self, files: Iterable[str]) -> int:
        """How many files the output will hold once these are done."""
        return len({*self.job.entries, *map(self.job.key, files)})

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Start or resume the job, and rewrite OUT when the block ends.

        Yields the path of a `map` checkpoint for results that finish out of order. A complete run removes it.
        """
        output = self.job.output
        checkpoint = output.with_name(f".{output.name}.checkpoint")
        if self.job.header:
            self._check_unedited()  # again, since a model may have taken minutes to load
        else:
            checkpoint.unlink(missing_ok=True)
            if output.exists():
                os.truncate(output, 0)  # first, or a crash would leave the old rows beside the new journal
        self.job.begin(self._settings, self._schema)
        self._view.rewrite()
        try:
            yield checkpoint
        except (KeyboardInterrupt, OSError):
            self.job.read()  # it may have come after a line was written, and before the line was noted in memory
            raise
        finally:
            self._check_unedited()
            self._view.rewrite()
        checkpoint.unlink(missing_ok=True)

    def write(self, results: list[FileResult], sha256: str) -> list[FileResult]:
        """Add a file's records to the journal and to OUT, and return them, with any earlier ones that stand.

        `sha256` is empty if the file could not be read.
        """
        name = results[0]["file"]
        key = self.job.key(name)
        earlier = self.job.entries.get(key, FileEntry(sha256, []))
        succeeded = {record_identity(result)[1:]: result for result in earlier.results if "data" in result}
        if sha256 in ("", earlier.sha256):
            if succeeded and not any("data" in result for result in results):
                return results  # a file that can no longer be read keeps its earlier results
            # The file was read again for the pages that failed. The others stand, with any corrections.
            results = [succeeded.pop(record_identity(result)[1:], result) for result in results]
        if any(result.get("reviewed") for result in succeeded.values()):
            notice(f"{name} has changed since it was reviewed, so its corrected record was replaced")
        for parent in map(str, Path(key).parents):  # an archive that failed whole, and whose files can now be read
            if (entry := self.job.entries.get(parent)) and any("error" in result for result in entry.results):
                self.job.add(parent, FileEntry("", []))
        with self._view.adding(key):
            self.job.add(key, FileEntry(sha256, results))
        return results

    def close(self) -> None:
        self.job.file.close(remove_if_empty=True)

    def _resume(self) -> None:
        self.job.read()
        if self.job.header:
            self._check_settings(self.job.header["settings"])
            self._check_unedited()
        elif not self._view.is_blank():
            raise UsageError(f"{self._path} exists, with no {journal_path(self._path)} to resume by; {START_AGAIN}")

    def _check_settings(self, stored: dict[str, Any]) -> None:
        recorded = {name: self._settings.get(name) for name in CHECKED_IF_RECORDED} | {"--each": None} | stored
        changed = [name for name, value in self._settings.items() if recorded.get(name) != value]
        if different := [name for name in changed if name in recorded]:
            raise UsageError(f"{self._path} was made with a different {' and '.join(different)}; {START_AGAIN}")
        if changed:
            flags = " and ".join(changed)
            raise UsageError(
                f"{journal_path(self._path)} does not say whether its rows had this {flags}; {START_AGAIN}"
            )

    def _check_unedited(self) -> None:
        if not self.job.output.exists() or (not self.job.entries and self._view.is_blank()):
            return
        if not self._view.is_unedited():
            advice = "move it away to have it written again from the results as they were read"
            raise UsageError(
                f"{self._path} was edited after it was written, and is left as it is; {advice}, {START_AGAIN}"
            )
