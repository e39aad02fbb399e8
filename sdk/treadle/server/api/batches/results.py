"""The file of `treadle batch -o`, which is also all that a later run needs to go on.

Each result is appended in one write as it comes, and its `id` is a digest of its request. On opening and closing, the
file is written anew in the input's order, and takes the old one's place in one step.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fcntl import LOCK_EX, LOCK_NB, flock
from pathlib import Path
from typing import Any, BinaryIO

from treadle.server.api.batches.rows import written
from treadle_types.errors import RequestError

ID_PREFIX = "batch_req_v1_"  # with the version of the digest that follows it
START_AGAIN = "pass --overwrite to start again, or choose another -o"

_OUR_ID = re.compile(rf"{ID_PREFIX}[0-9a-f]+")


@dataclass(frozen=True, slots=True)
class Expected:
    custom_id: str | None  # None for a line that is not a request
    id: str


class Results:
    """Opening checks and changes nothing. Rows are known by their place in `expected`."""

    def __init__(self, path: Path, expected: Sequence[Expected], overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a regular file")
        self._name, self._path, self._expected = path, path.resolve(), expected
        self.done: dict[int, tuple[int, int]] = {}  # where each row's line starts, and its size
        self._existed, self._begun = path.exists(), False
        self._file = self._locked(path)
        try:
            if not overwrite:
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def begin(self) -> None:
        """Drop the failures, which are tried again, and a line that a crash tore."""
        self._rewrite()
        self._begun = True

    def add(self, place: int, result: Mapping[str, Any]) -> None:
        line = written({**result, "id": self._expected[place].id}).encode()
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()
        self.done[place] = start, len(line)

    def close(self) -> None:
        try:
            if self._begun:
                self._rewrite()
            elif not self._existed:
                self._path.unlink()
        finally:
            self._file.close()

    def _locked(self, path: Path) -> BinaryIO:
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # it holds answers
        file = path.open("a+b")
        try:
            flock(file, LOCK_EX | LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its holder has just written it anew
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise RequestError(f"another run is writing {self._name}") from None
        return file

    def _resume(self) -> None:
        places = {row.custom_id: place for place, row in enumerate(self._expected) if row.custom_id}
        end = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            start, end = end, end + len(line)
            match _parsed(line):
                case {"custom_id": _, "response": _, "error": {}}:
                    continue
                case {"id": str(result_id), "custom_id": str(name), "response": {"status_code": 200}}:
                    place = places.get(name)
                    if place is None or (_OUR_ID.fullmatch(result_id) and result_id != self._expected[place].id):
                        changed = "is not in the input" if place is None else "had another request or model"
                        raise RequestError(
                            f"{self._name} has a result for {name!r:.80}, which {changed}; {START_AGAIN}"
                        )
                    self.done[place] = start, len(line)
                case None if not line.strip() or (line.startswith(b"{") and not line.endswith(b"\n")):
                    continue
                case _:
                    raise RequestError(f"line {number} of {self._name} is not a batch's result; {START_AGAIN}")

    def _rewrite(self) -> None:
        path = self._path.with_name(f".{self._path.name}.draft")
        draft, moved = self._locked(path), {}
        try:
            draft.truncate(0)
            draft.seek(0)
            for place, (start, size) in sorted(self.done.items()):
                line = os.pread(self._file.fileno(), size, start).strip(b"\xef\xbb\xbf\r\n") + b"\n"
                moved[place] = draft.tell(), draft.write(line)
            draft.flush()
            os.fsync(draft.fileno())
            shutil.copymode(self._path, path)
            path.replace(self._path)
        except BaseException:
            path.unlink(missing_ok=True)
            draft.close()
            raise
        self._file.close()
        self._file, self.done = draft, moved


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
