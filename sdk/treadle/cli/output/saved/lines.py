"""A file of JSON lines, as it stands."""

import json
import re
from pathlib import Path
from typing import Any

from treadle.cli.console import notice
from treadle.cli.output.layouts import FileResult, JsonLinesLayout
from treadle.cli.output.views import encode
from treadle.extraction.labels.text import read_text
from treadle.flags.errors import UsageError
from treadle_types.system.atomic import atomic_write

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")  # so that one JSON array reads as its lines would
_MEMBER_TYPES = {"file": str, "sources": dict, "review": dict, "confidence": dict, "notices": list, "error": str}


class SavedLines:
    """The records of the file. Saving changes only the text of those that were replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: list[FileResult] = []
        self._pieces: list[str] = []  # the text before each record, and its own; then the rest
        text, decoder, end = read_text(path), json.JSONDecoder(), 0
        while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            try:
                record, record_end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if self.records and text.find("\n", start) < 0:
                    notice(f"the last line of {path} is unfinished, and was left out")
                    break
                raise UsageError(f"cannot read {path}: it is not JSON: {error}") from None
            if not _is_record(record):
                number = text.count("\n", 0, start) + 1
                raise UsageError(f'line {number} of {path} is not a JSON object with "file" and "data"')
            self.records.append(record)
            self._pieces += [text[end:start], text[start:record_end]]
            end = record_end
        self._pieces.append(text[end:])

    def replace(self, index: int, record: FileResult) -> None:
        self.records[index] = record
        self._pieces[2 * index + 1] = JsonLinesLayout().lines(record).removesuffix("\n")

    def save(self) -> None:
        with atomic_write(self._path) as file:
            file.write(encode("".join(self._pieces)))


def _is_record(value: Any) -> bool:
    if not (isinstance(value, dict) and "file" in value and value.keys() & {"data", "error"}):
        return False
    return all(isinstance(value[name], kind) for name, kind in _MEMBER_TYPES.items() if name in value)
