"""The records under review, and the saving of each correction to the labels and then to the results."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Protocol

from treadle.extraction.labels import Label, read_labels, save_label
from treadle.review.shapes import record_shape
from treadle.structured.validation import json_reader, read_json, schema_text
from treadle_types.errors import RequestError, TreadleError

MAX_REASON_LENGTH = 120  # in the list of records, which has one line for it


class ResultsFile(Protocol):
    """A file that `treadle extract` wrote. Each record is like one of its JSON lines."""

    @property
    def records(self) -> Sequence[Mapping[str, Any]]: ...

    @property
    def schema(self) -> Any: ...

    def locate(self, record: Any) -> Path: ...

    def correct(self, index: int, data: Any) -> None: ...

    def close(self) -> None: ...


class ReviewJob:
    """The results and their labels. Saves take turns, so it may be used from several threads."""

    def __init__(self, results: ResultsFile, results_path: Path, labels_path: Path) -> None:
        self.results, self._results_path, self._labels_path = results, results_path, labels_path
        self._read = read_json if results.schema is None else json_reader(schema_text(results.schema))
        self._saving = threading.Lock()
        self._labelled: dict[int, Any] = {}  # each label's data, by the index of its record
        if labels_path.exists() and (labels := {label.key: label.data for label in read_labels(labels_path)}):
            keys = (self._label(record, None).key for record in results.records)
            self._labelled = {index: labels[key] for index, key in enumerate(keys) if key in labels}

    def overview(self) -> dict[str, Any]:
        """All that the page needs at its start."""
        records = self.results.records
        common = os.path.commonprefix([record["file"].split("/")[:-1] for record in records])  # noqa: RUF071 (of lists)
        return {
            "results": self._results_path.name,
            "labels": self._labels_path.name,
            "folder": "".join(f"{name}/" for name in common),
            "shape": record_shape(self.results.schema, (record.get("data") for record in records)),
            "entries": [self._entry(index) for index in range(len(records))],
        }

    def record(self, index: int) -> dict[str, Any]:
        """One record, with its `data`, and the `label` if that differs, as JSON text."""
        record = self.results.records[index]
        return {
            "data": None if record.get("error") else json.dumps(record.get("data")),
            "label": json.dumps(self._labelled_data(index)) if self._label_differs(index) else None,
            "error": record.get("error"),
            "sources": record.get("sources") or {},
            "review": record.get("review") or {},
            "notices": record.get("notices") or [],
        }

    def save(self, index: int, text: str) -> dict[str, Any]:
        """Saves JSON text as a record's right data, and gives its new entry. Raises `TreadleError` or `OSError`."""
        try:
            data = self._read(text)
            json.loads(text, parse_float=_check_exact)
        except ValueError as error:
            raise RequestError(str(error)) from None
        with self._saving:
            # The label comes first. After a kill between the two, the page offers it for the results again.
            save_label(self._labels_path, self._label(self.results.records[index], data))
            self._labelled[index] = data
            try:
                self.results.correct(index, data)
            except (TreadleError, OSError) as error:
                places = f"it is in {self._labels_path.name}, but not in {self._results_path.name}"
                raise TreadleError(f"{places}: {getattr(error, 'strerror', None) or error}") from None
            return self._entry(index)

    def close(self) -> None:
        with self._saving:
            self.results.close()

    def _label(self, record: Mapping[str, Any], data: Any) -> Label:
        attachment, pages = (str(record[name]) if record.get(name) else None for name in ("attachment", "pages"))
        return Label(self.results.locate(record), data, attachment, pages)

    def _labelled_data(self, index: int) -> Any:
        """A label that was written by hand may have only some of the fields."""
        data, label = self.results.records[index].get("data"), self._labelled[index]
        return data | label if isinstance(data, dict) and isinstance(label, dict) else label

    def _label_differs(self, index: int) -> bool:
        return index in self._labelled and self._labelled_data(index) != self.results.records[index].get("data")

    def _entry(self, index: int) -> dict[str, Any]:
        record = self.results.records[index]
        name = "/".join(filter(None, (record["file"], record.get("attachment"))))
        if pages := record.get("pages"):
            name += f", page {pages}" if str(pages).isdecimal() else f", pages {pages}"
        if self._label_differs(index):
            state, reason = "flagged", "Its label has other values"
        elif record.get("error"):
            state, reason = "failed", record["error"]
        elif record.get("review"):
            state, reason = "flagged", "; ".join(map(str, record["review"].values()))
        else:
            is_labelled = index in self._labelled and self._labelled[index] == record.get("data")
            state, reason = "reviewed" if is_labelled or record.get("reviewed") else "unchecked", ""
        return {"index": index, "name": name, "state": state, "reason": reason[:MAX_REASON_LENGTH]}


def _check_exact(number: str) -> None:
    """A record's fractions are floats, so one that a float would round is refused."""
    if Decimal(number) != Decimal(repr(float(number))):
        raise ValueError(f"{number:.40} has too many digits to be kept as a number; it would become {float(number)}")
