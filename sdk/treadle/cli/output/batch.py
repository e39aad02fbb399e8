"""The output of `treadle batch`, which is its own journal.

Each result is appended as it comes, and its `id` is a digest of its request. At the start and the end of a run, the
file is rewritten in the input's order.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.bulk.journal import Journal
from treadle.cli.output.job import START_AGAIN
from treadle.server.encoding import compact
from treadle_types.errors import RequestError

ID_PREFIX = "batch_req_v1_"  # with the version of the digest that follows it
_OUR_ID = re.compile(rf"{ID_PREFIX}[0-9a-f]+")


@dataclass(frozen=True, slots=True)
class ResultIds:
    """The ids that the result of one input row must have."""

    custom_id: str | None  # None for a line that is not a request
    id: str


class BatchOutput:
    """The results so far. Opening only checks the file, and `begin` is the first to change it."""

    def __init__(self, path: Path, expected: Sequence[ResultIds], overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a regular file")
        self._name, self._expected = path, expected
        self.done: dict[int, int] = {}  # from a row's index to the offset of its result
        self._existed, self._begun = path.exists(), False
        self._journal = Journal(path.resolve())
        self._journal.lock(path)
        try:
            if not overwrite:
                self._resume()
        except BaseException:
            self._journal.close()
            raise

    def begin(self) -> None:
        """Drop the failures, which are tried again, and a line that a crash tore."""
        self._rewrite()
        self._begun = True

    def add(self, index: int, result: Mapping[str, Any]) -> None:
        line = compact({**result, "id": self._expected[index].id}) + "\n"
        self.done[index] = self._journal.append(line.encode())

    def close(self) -> None:
        try:
            if self._begun:
                self._rewrite()
        finally:
            self._journal.close(remove_if_empty=not (self._begun or self._existed))

    def _resume(self) -> None:
        indexes = {row.custom_id: index for index, row in enumerate(self._expected) if row.custom_id}
        for number, (offset, line) in enumerate(self._journal.lines(), 1):
            match _parse_or_none(line):
                case {"custom_id": _, "response": _, "error": {}}:
                    continue
                case {"id": str(result_id), "custom_id": str(name), "response": {"status_code": 200}}:
                    index = indexes.get(name)
                    if index is None or (_OUR_ID.fullmatch(result_id) and result_id != self._expected[index].id):
                        changed = "is not in the input" if index is None else "had another request or model"
                        raise RequestError(
                            f"{self._name} has a result for {name!r:.80}, which {changed}; {START_AGAIN}"
                        )
                    self.done[index] = offset
                case None if not line.strip() or (line.startswith(b"{") and not line.endswith(b"\n")):
                    continue
                case _:
                    raise RequestError(f"line {number} of {self._name} is not a batch's result; {START_AGAIN}")

    def _rewrite(self) -> None:
        order = sorted(self.done)
        # An editor may have added a byte-order mark, or changed the line endings.
        lines = (self._journal.line_at(self.done[index]).strip(b"\xef\xbb\xbf\r\n") + b"\n" for index in order)
        self.done = dict(zip(order, self._journal.rewrite(lines), strict=True))


def _parse_or_none(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
