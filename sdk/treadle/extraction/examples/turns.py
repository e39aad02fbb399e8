"""The turns by which examples are shown to the model."""

from collections.abc import Sequence

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.examples.choice import ExampleIndex, ShownExample, as_printed
from treadle.extraction.examples.pairs import Example
from treadle.extraction.form import Form
from treadle.extraction.inputs import read_input, show_input
from treadle.extraction.models import ModelChoice
from treadle.extraction.prompting.asking import example_turns
from treadle.types.job import Info
from treadle.types.request import Turn
from treadle_types.errors import MediaError


class ExampleTurns:
    """Reads the examples when the first document needs them, and keeps their words for the others."""

    def __init__(self, examples: Sequence[Example], form: Form, locale: str | None) -> None:
        self._examples, self._form, self._locale = examples, form, locale
        self._indexes: dict[bool, tuple[ExampleIndex, list[str]]] = {}  # by whether the model sees

    def choose(self, text: str, models: ModelChoice, info: Info) -> Task[tuple[list[ShownExample], list[str]]]:
        """The examples for a document with this text, and notices about those that could not be shown."""
        if info.sees not in self._indexes:
            self._indexes[info.sees] = yield from self._read(models, info.sees)
        index, notices = self._indexes[info.sees]
        chosen, too_long = yield from in_thread(index.choose, text, info.max_context)
        if too_long:
            notices = [*notices, f"examples that are too long to show were left out: {too_long}"]
        return chosen, notices

    def turns(self, examples: Sequence[ShownExample]) -> list[Turn]:
        return [turn for shown in examples for turn in example_turns(shown.parts, self._form.question, shown.answer)]

    def _read(self, models: ModelChoice, sees: bool) -> Task[tuple[ExampleIndex, list[str]]]:
        examples, errors = [], []
        for example in self._examples:
            try:
                texts = yield from read_input(models, example.turns)
                shown = yield from in_thread(show_input, example.turns, texts, sees)
            except MediaError as error:  # a person may have labelled a file that could not be read
                errors.append(error)
                continue
            spelt = yield from in_thread(as_printed, example.answer, self._form.tree, shown.source_text, self._locale)
            examples.append(ShownExample(shown.parts, shown.source_text.text, example.answer, *spelt))
        if not examples:
            raise MediaError(f"no example can be read: {errors[0]}")
        return (yield from in_thread(ExampleIndex, examples)), [f"an example was left out: {error}" for error in errors]
