"""Accuracy by field over many records, and how many of the errors had a review flag."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from treadle.extraction.labels import Label
from treadle.extraction.schema.pointers import KeyPath, join_pointer
from treadle.extraction.scoring.fields import ComparedValue, compare
from treadle.extraction.scoring.values import ValueMatcher
from treadle_types.errors import RequestError

Line: TypeAlias = Mapping[str, Any]  # of `treadle extract`

MAX_EXAMPLES = 3  # errors that are kept for each field


@dataclass
class Score:
    """Counts of values.

    Attributes:
        right: Those that equal their label.
        total: Those that were compared.
        given: Those of them for which the record has a value.
        flagged: Those with a review flag, right or wrong.
        caught: The wrong ones with a review flag.
        examples: The first few wrong ones, those with no flag first.
    """

    right: int = 0
    total: int = 0
    given: int = 0
    flagged: int = 0
    caught: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def accuracy(self) -> float:
        return self.right / self.total

    def add(self, file: str, compared: ComparedValue, is_flagged: bool) -> None:
        self.total += 1
        self.right += compared.is_right
        self.given += compared.value is not None
        self.flagged += is_flagged
        if not compared.is_right:
            self.caught += is_flagged
            self.examples.append(
                {"file": file, "value": compared.value, "label": compared.label, "flagged": is_flagged}
            )
            self.examples = sorted(self.examples, key=lambda example: example["flagged"])[:MAX_EXAMPLES]


def score(pairs: Sequence[tuple[Label, Line | None]], locale: str | None = None) -> tuple[Score, dict[str, Score]]:
    """The score of all values, and of each field by its JSON Pointer, the worst first.

    A file that failed has every value wrong and flagged, and one with no line has them wrong with no flag.
    """
    matcher = ValueMatcher((text for label, _ in pairs for text in _strings(label.data)), locale)
    overall, fields = Score(), defaultdict[str, Score](Score)
    for label, line in pairs:
        name = line["file"] if line else str(label.file)
        # Review replaces a record with its label, so what the model gave is scored in its place.
        record = line.get("original", line) if line else {}
        try:
            for compared in compare(matcher, record.get("data"), label.data):
                compared = compared._replace(is_right=compared.is_right and "data" in record)
                is_flagged = "error" in record or _is_flagged(compared.path, record.get("review") or {})
                overall.add(name, compared, is_flagged)
                fields[join_pointer(compared.field)].add(name, compared, is_flagged)
        except (RequestError, ValueError) as error:
            raise RequestError(f"cannot score {name}: {error}") from None
    return overall, dict(sorted(fields.items(), key=lambda item: item[1].accuracy))


def _is_flagged(path: KeyPath, review: Mapping[str, str]) -> bool:
    """A flag on a list, an object or the whole record covers the values inside it."""
    return any(join_pointer(path[:length]) in review for length in range(len(path) + 1))


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for child in data.values() if isinstance(data, dict) else data:
            yield from _strings(child)
