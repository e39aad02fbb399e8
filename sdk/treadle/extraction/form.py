"""Has the model fill in a schema from one input, whole or in parts, and makes a checked record of the answer."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.checks.checker import ValueChecker
from treadle.extraction.checks.line_items import check_line_items
from treadle.extraction.checks.row_by_row import RowCorrector
from treadle.extraction.conversion import Conventions
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.inputs import ShownInput
from treadle.extraction.parts.reading import AnswerCutOff, PartReader, parsed
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.record import Record, is_empty
from treadle.extraction.rows import ground_leaves
from treadle.extraction.schema.fields import Field, UntypedField, field_tree, has_lists, part_tree
from treadle.extraction.schema.pointers import join_pointer, value_at
from treadle.extraction.values import leaves_of, parse_answer
from treadle.structured.validation import json_reader
from treadle.types.reply import Reply
from treadle.types.request import AnswerFormat
from treadle_types.errors import ContextLengthError, OutputError

MAX_CHARACTERS = 10_000_000  # of one record's text, which is about 4,000 pages


class Form:
    """A schema and the caller's prompt, as the questions that the model answers about any number of inputs."""

    def __init__(self, shape: AnswerFormat, schema_text: str, prompt: str) -> None:
        self._shape, self._schema_text, self._prompt = shape, schema_text, prompt
        self.tree = field_tree(json.loads(schema_text))
        fields = prompts.form_question(self.tree or UntypedField())
        self.question = f"{prompt}\n\n{fields}" if prompt else fields
        self._judged: dict[str, bool] = {}

    def fill(self, asker: Asker, shown: ShownInput, locale: str | Conventions | None) -> Task[Record]:
        """A record that is valid under the JSON Schema."""
        if (length := len(shown.source_text.text)) > MAX_CHARACTERS:
            raise ContextLengthError(f"the input has {length:,} characters, and the limit is {MAX_CHARACTERS:,}")
        grounder = yield from in_thread(Grounder, shown.source_text, locale)
        try:
            return (yield from self._whole_or_in_parts(asker, shown, grounder))
        except AnswerCutOff as error:  # a server names the class to its clients
            context = "" if asker.has_token_limit else f" (the context has {asker.core.info.max_context:,} tokens)"
            raise OutputError(f"{error}{context}", error.text) from None

    def _whole_or_in_parts(self, asker: Asker, shown: ShownInput, grounder: Grounder) -> Task[Record]:
        tree = self.tree or UntypedField()
        reader = yield from in_thread(PartReader, shown, grounder, asker, tree, self.question, self._judged)
        if reader.is_long and (record := (yield from self._in_parts(reader, asker, shown, grounder))):
            return record
        try:
            return (yield from self._whole(reader.limited(asker.about(shown.parts)), grounder))
        except (ContextLengthError, AnswerCutOff) as error:
            # With no list, a shorter text gives no shorter answer, and only leaves it more of the context.
            is_hopeless = isinstance(error, AnswerCutOff) and asker.has_token_limit and not has_lists(tree)
            if not reader.is_long and (is_hopeless or not reader.may_help(error)):
                raise
        if not reader.is_long and (record := (yield from self._in_parts(reader, asker, shown, grounder))):
            return record
        raise OutputError("the values of the document's parts break the schema, and it is too long to read whole", "")

    def _whole(self, asker: Asker, grounder: Grounder) -> Task[Record]:
        """Reads the input in one request."""
        record = None
        if self.tree is not None:
            reply = yield from asker.fill_form(self.question, prompts.working_schema(self.tree))
            record = yield from self._record(reply, self.tree, asker, grounder)
        if record is None:  # conditions between fields, or a recursive schema: the model writes under the user's own
            reply = yield from self._ask_under_own_schema(asker)
            record = yield from self._record(reply, UntypedField(), asker, grounder)
        if record is None:
            raise OutputError("the answer is invalid: it breaks the schema once its values are copied", reply.text)
        return record

    def _in_parts(self, reader: PartReader, asker: Asker, shown: ShownInput, grounder: Grounder) -> Task[Record | None]:
        """None if the merged record is not valid under the JSON Schema."""
        root = yield from reader.read(self._ask_about_part)
        if record := (yield from in_thread(self._fill_record, asker.core.info.model, root, grounder)):
            for reason in reader.gaps:
                record.flag("", reason)
            record.notices += shown.notices_if_cut
        return record

    def _ask_about_part(self, asker: Asker) -> Task[Reply]:
        if self.tree is None:
            return self._ask_under_own_schema(asker)
        return asker.fill_form(prompts.PART_NOTE + self.question, prompts.working_schema(part_tree(self.tree)))

    def _ask_under_own_schema(self, asker: Asker) -> Task[Reply]:
        shape = replace(self._shape, reader=partial(json_reader, self._schema_text), show=True)
        return asker.ask(self._prompt or "Extract the values from the document.", shape, retries=1)

    def _record(self, reply: Reply, tree: Field, asker: Asker, grounder: Grounder) -> Task[Record | None]:
        """Ground and check an answer. None if the record is not valid under the JSON Schema."""
        try:
            root = parse_answer(tree, parsed(reply))
        except ValueError:
            return None
        yield from in_thread(ground_leaves, root, grounder)
        yield from in_thread(check_line_items, root, grounder)
        checker = ValueChecker(asker, grounder, self._judged, can_ask=reply.has_probabilities)
        for leaf in leaves_of(root):
            leaf.confidence = reply.confidence.get(join_pointer(leaf.answer_path), 1.0)
        if checker.can_ask:
            yield from RowCorrector(asker, grounder, self._prompt).correct(tree, root)
        leaves = list(leaves_of(root))
        for leaf in leaves:
            if not (yield from checker.check_by_label(leaf)):
                yield from checker.check(leaf)
        checker.flag_doubts(leaves)
        record = yield from in_thread(self._fill_record, asker.core.info.model, root, grounder)
        if record is None and isinstance(tree, UntypedField):  # the answer was valid as the model wrote it
            for leaf in leaves:
                leaf.restore(value_at(reply.parsed, leaf.answer_path))
            record = yield from in_thread(self._fill_record, asker.core.info.model, root, grounder)
        return record

    def _fill_record(self, model: str, root: Any, grounder: Grounder) -> Record | None:
        record = Record(model)
        record.fill(root, grounder.source_text)
        if is_empty(root):
            record.flag("", "none of the values was found in the document")
        return record if self.allows(record.data) else None

    def allows(self, data: Any) -> bool:
        """Whether a record's data is valid under the JSON Schema."""
        try:
            json_reader(self._schema_text)(json.dumps(data))
        except ValueError:
            return False
        return True
