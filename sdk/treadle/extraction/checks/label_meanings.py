"""What the labels beside a document's values mean. The model is asked about each alone, and once."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from treadle.concurrency.flow import Wait
from treadle.concurrency.gather import gather
from treadle.extraction.prompting.asking import Asker

MAX_LABELS = 48  # of a kind of value that the model is asked about, half from each end of a document
MAX_PLACES = 4  # of the model's own value that it is asked about, and of the values that a flag names
LABELS_AT_ONCE = 16
MIN_PROBABILITY = 0.7  # of a label's meaning, for it to decide with no flag
KNOWN_LABELS = {
    "number": {"Sales tax": "tax", "Cash": "payment"},
    "date": {"Due date": "due", "Issued": "issue"},
    "text": {"VAT number": "vat", "Purchase order": "order"},
}


class Meaning(NamedTuple):
    name: str
    is_sure: bool


class LabelMeanings:
    """For one document. `kind` is that of the labelled value: "number", "date", or "text" for a code."""

    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._meanings: dict[tuple[str, str], Meaning] = {}

    def are_reliable(self, kind: str) -> Generator[Wait, None, bool]:
        """Whether the model knows the plainest labels."""
        yield from self.ask(kind, KNOWN_LABELS[kind])
        return all(self.of(kind, label).name == meaning for label, meaning in KNOWN_LABELS[kind].items())

    def ask(self, kind: str, labels: Iterable[str], others: Sequence[str] = ()) -> Generator[Wait, None, None]:
        """Asks about all of `labels`, and up to `MAX_LABELS` of the `others`."""
        others = list(dict.fromkeys(others))
        wanted = dict.fromkeys([*labels, *others[: MAX_LABELS // 2], *others[-MAX_LABELS // 2 :]])
        new = [label for label in wanted if label and (kind, label) not in self._meanings]
        answers = yield from gather((self._asker.meaning(kind, label) for label in new), LABELS_AT_ONCE, "label")
        for label, (name, probability) in zip(new, answers, strict=True):
            self._meanings[kind, label] = Meaning(name, probability >= MIN_PROBABILITY)

    def of(self, kind: str, label: str) -> Meaning:
        return self._meanings.get((kind, label), Meaning("other", False))
