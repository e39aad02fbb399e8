"""What the labels beside a document's values mean. The model is asked about each alone, and once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle.concurrency.flow import Task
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


class LabelMeaning(NamedTuple):
    """A key of `prompts.LABEL_MEANINGS`, and whether the model gave it `MIN_PROBABILITY`."""

    name: str
    is_sure: bool


class LabelMeanings:
    """Remembers what one document's labels mean. `kind` is "number", "date", or "text" for a code."""

    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._meanings: dict[tuple[str, str], LabelMeaning] = {}

    def are_reliable(self, kind: str) -> Task[bool]:
        """Whether the model knows the plainest labels."""
        yield from self.ask(kind, KNOWN_LABELS[kind])
        return all(self.of(kind, label).name == meaning for label, meaning in KNOWN_LABELS[kind].items())

    def ask(self, kind: str, labels: Iterable[str], others: Sequence[str] = ()) -> Task[None]:
        """Asks about all of `labels`, and up to `MAX_LABELS` of the `others`."""
        others = list(dict.fromkeys(others))
        wanted = dict.fromkeys([*labels, *others[: MAX_LABELS // 2], *others[-MAX_LABELS // 2 :]])
        new = [label for label in wanted if label and (kind, label) not in self._meanings]
        answers = yield from gather((self._asker.meaning(kind, label) for label in new), LABELS_AT_ONCE, "label")
        for label, (name, probability) in zip(new, answers, strict=True):
            self._meanings[kind, label] = LabelMeaning(name, probability >= MIN_PROBABILITY)

    def of(self, kind: str, label: str) -> LabelMeaning:
        """The meaning of a label that `ask` was given, or "other"."""
        return self._meanings.get((kind, label), LabelMeaning("other", False))
