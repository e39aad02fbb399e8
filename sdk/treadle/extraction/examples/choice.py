"""Chooses the examples that are most like a document, and spells their answers as the model must."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.schema.fields import Field, ListField, ObjectField, ScalarField
from treadle.extraction.scoring.values import is_choice, normalized
from treadle.extraction.sources import SourceText, one_line
from treadle_types.media import Media

MAX_SHOWN_TO_ALL = 4  # so few examples are all shown, in order, and the prefix cache computes them once
NEAREST_SHOWN = 2  # of more than that; each costs about as much as the document itself
MIN_SIMILARITY = 0.3  # a cosine, above which receipts are of one firm; see docs/accuracy.md
MAX_CHARACTERS = 24_000  # of the examples for one document


class ShownExample(NamedTuple):
    """An example that has been read."""

    parts: Sequence[str | Media]
    text: str
    label: Any  # as the caller gave it
    answer: Any  # as the model must write it
    is_copied: bool  # whether every value is printed in it, so that it shows no judgement


class ExampleIndex:
    """Ranks examples by the character n-grams that they share with a document; rare ones count most."""

    def __init__(self, examples: Sequence[ShownExample]) -> None:
        self._examples = examples
        self._ngrams = [_ngrams(example.text) for example in examples]
        counts = Counter(ngram for ngrams in self._ngrams for ngram in ngrams)
        self._weights = {ngram: math.log(1 + len(examples) / count) ** 2 for ngram, count in counts.items()}
        self._unseen_weight = math.log(1 + len(examples)) ** 2
        self._norms = [self._norm(ngrams) for ngrams in self._ngrams]
        self._shows_judgement = 2 * sum(example.is_copied for example in examples) < len(examples)

    def choose(self, text: str, context_tokens: int) -> tuple[list[ShownExample], int]:
        """The examples to show, and how many were passed over as too long."""
        order, limit = list(range(len(self._examples))), MAX_SHOWN_TO_ALL
        if is_ranked := len(order) > MAX_SHOWN_TO_ALL:
            ngrams, limit = _ngrams(text), NEAREST_SHOWN
            shared = [
                self._weight(ngrams & other) / norm for other, norm in zip(self._ngrams, self._norms, strict=True)
            ]
            order.sort(key=lambda index: -shared[index])
            # Another firm's copied values cost time, and lead the model astray as often as they help it.
            if max(shared) < MIN_SIMILARITY * self._norm(ngrams) and not self._shows_judgement:
                return [], 0
        chosen: list[ShownExample] = []
        too_long, characters = 0, min(context_tokens, MAX_CHARACTERS)  # about a third of the context
        for example in (self._examples[index] for index in order if len(chosen) < limit):
            if len(example.text) > characters:
                too_long += 1
            else:
                chosen.append(example)
                characters -= len(example.text)
        return chosen[::-1] if is_ranked else chosen, too_long  # the nearest comes straight before the document

    def _weight(self, ngrams: frozenset[str]) -> float:
        return math.fsum(self._weights.get(ngram, self._unseen_weight) for ngram in ngrams)

    def _norm(self, ngrams: frozenset[str]) -> float:
        return math.sqrt(self._weight(ngrams)) or 1


def as_printed(answer: Any, root: Field | None, source_text: SourceText, locale: str | None) -> tuple[Any, bool]:
    """A label in the form of the model's own answers: in the schema's order, with values as the document prints them.

    A model that is shown 2018-12-25 for a printed 25/12/18 learns to convert dates itself, and gets them wrong. The
    second result is whether all the values are printed.
    """
    grounder, is_copied = Grounder(source_text, locale), root is not None

    def spell(value: Any, field: Field | None) -> Any:
        nonlocal is_copied
        if is_choice(value):
            return spell(next(iter(value["any_of"]), None), field)
        if isinstance(field, ObjectField) and isinstance(value, dict):
            keys = [*(key for key in field.properties if key in value), *(value if field.values else ())]
            return {key: spell(value[key], field.properties.get(key, field.values)) for key in keys}
        if isinstance(field, ListField) and isinstance(value, dict | list):
            return [spell(item, field.item) for item in (value if isinstance(value, list) else [value])]
        if not isinstance(field, ScalarField) or value is None:
            return value
        grounded = None if field.kind == "choice" else grounder.ground(field.kind, str(value))
        is_copied &= bool(grounded and grounded.spans)
        if field.kind == "choice":  # a table has every value as text
            options = [option for form in field.forms for option in form.get("enum", (True, False))]
            if value in options:
                return value
            return next((option for option in options if normalized(option) == normalized(value)), value)
        if field.kind == "text" or not (grounded and grounded.spans):
            return str(value)
        return one_line(" ".join(source_text.text[start:end] for start, end in grounded.spans))

    spelt = spell(answer, root)
    return spelt, is_copied


def _ngrams(text: str) -> frozenset[str]:
    """Every run of four letters or digits, so that misread words and scripts without spaces still match in part."""
    return frozenset(re.findall(r"(?=([^\W\d_]{4}|\d{4}))", text.casefold()))
