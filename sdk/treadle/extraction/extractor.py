"""The one path of extraction: read, ask, ground, check and validate."""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from functools import partial
from os import PathLike
from typing import Any

from treadle.concurrency.flow import Wait, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.checks.checker import Checker
from treadle.extraction.checks.line_items import check_line_items
from treadle.extraction.conversion import check_locale
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.inputs import read_input, show_input
from treadle.extraction.models import ModelChoice
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker, example_turns
from treadle.extraction.prompting.examples import read_examples
from treadle.extraction.prompting.worked_examples import worked_example
from treadle.extraction.record import Extraction, Extractions, Record, failed_extraction, is_empty
from treadle.extraction.rows import ground_leaves
from treadle.extraction.schema.fields import Field, UntypedField, field_tree
from treadle.extraction.schema.pointers import join_pointer, value_at
from treadle.extraction.splitting.selections import Selection, split_input
from treadle.extraction.values import leaves_of, parse_answer
from treadle.intake import chat_settings
from treadle.intake.messages import check_text, read_turns
from treadle.structured.validation import json_reader
from treadle.types.job import Core, Usage
from treadle.types.media import is_volatile, snapshot_if_mutable
from treadle.types.options import ExtractOptions
from treadle.types.reply import Reply
from treadle.types.request import Request, Turn
from treadle_types.errors import OutputError, RequestError, TreadleError
from treadle_types.grammar import Json
from treadle_types.media import Media

PIPELINE_VERSION = 1  # part of each checkpoint key; raise it when the same input would give another record
RECORDS_AT_ONCE = 4  # of one input's pages or documents


class Extractor:
    """Checks the options once, and then extracts from any number of inputs."""

    def __init__(
        self,
        *,
        schema: Any,
        prompt: Any = None,
        examples: Any = (),
        locale: Any = None,
        each: Any = "file",
        cache_scope: str = "",
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in ExtractOptions.__annotations__]:
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        if schema is None:
            raise RequestError("extract needs a schema")
        if each not in ("file", "page", "document"):
            raise RequestError(f'each must be "file", "page" or "document", not {each!r:.60}')
        self.each: str = each
        settings = chat_settings(schema=schema, cache_scope=cache_scope, **options)
        assert settings.shape and isinstance(settings.shape.node, Json)
        self._shape, self._schema_text = settings.shape, settings.shape.node.schema
        self._type = None if isinstance(schema, Mapping | bool) else schema
        self._settings = replace(settings, shape=None)
        self._prompt = "" if prompt is None else check_text(prompt, "prompt")
        self._locale = None if locale is None else check_locale(check_text(locale, "locale"))
        self.examples = read_examples(examples)
        self._tree: Field | None = None
        self._judged: dict[str, bool] = {}

    def check_schema(self) -> None:
        """Compile the schema and read the examples' open files. Raises `SchemaError`. This blocks."""
        self._shape.reader()
        self._tree = field_tree(json.loads(self._schema_text))
        for index, example in enumerate(self.examples):  # an open file can be read only once
            request = self._settings.with_turns(example.turns)
            if any(map(is_volatile, request.media)):
                self.examples[index] = example._replace(turns=tuple(request.with_media(snapshot_if_mutable).turns))

    def request(self, input: Any) -> Request:
        """The input as a request, from which the reply's history is made."""
        return self._settings.with_turns(read_turns(input))

    def described(self, request: Request) -> Request:
        """A request that differs whenever the record would, for a checkpoint's key."""
        settings = ["extract", PIPELINE_VERSION, self._prompt, self._locale, [it.answer for it in self.examples]]
        settings.append([_file_name(item) for item in request.media])  # the sources name their files
        settings += [] if self.each == "file" else [self.each]
        turns = [Turn("system", (json.dumps(settings),)), *(turn for it in self.examples for turn in it.turns)]
        return replace(request.with_turns([*turns, *request.turns]), shape=self._shape)

    def stored(self, reply: Extraction[Any]) -> dict[str, Any]:
        return {"usage": astuple(reply.usage), "extraction": asdict(reply.record), "checks": reply.checks}

    def restored(self, request: Request, stored: Mapping[str, Any]) -> Extraction[Any]:
        """Rebuild a reply from a checkpoint, under validators that may have changed since it was stored."""
        record = replace(Record.from_json(stored["extraction"]), review=dict(stored["checks"]))
        return self._validated(request, record, Usage(*stored["usage"]))

    def extract(
        self, models: ModelChoice, request: Request, untrusted: bool = False
    ) -> Generator[Wait, None, Extraction[Any]]:
        """One input's record. `untrusted` is as for `answer`: a server's client gave the schema."""
        request, whole, core, prefix = yield from self._read(models, request)
        return (yield from self._extract(request, whole, Asker(core, prefix, (), untrusted)))

    def extract_each(
        self, models: ModelChoice, request: Request, untrusted: bool = False
    ) -> Generator[Wait, None, Extractions]:
        """A record for each page or document of one input. It raises only if all of them fail."""
        request, whole, core, prefix = yield from self._read(models, request)
        splitter, selections = Asker(core, prefix, (), untrusted), [whole]
        if self.each != "file":
            selections = yield from split_input(whole, self.each, splitter, core.info.sees)
        errors: list[TreadleError] = []

        def extract_one(selection: Selection) -> Generator[Wait, None, Extraction[Any]]:
            asker = Asker(core, prefix, (), untrusted)
            try:
                return (yield from self._extract(request, selection, asker))
            except TreadleError as error:
                errors.append(error)
                record = Record(core.info.model, pages=selection.pages, attachment=selection.attachment)
                return failed_extraction(request, record, error, asker.usage)

        records = yield from gather(map(extract_one, selections), RECORDS_AT_ONCE, self.each)
        if len(errors) == len(records):
            raise errors[0]
        records[0].usage += splitter.usage
        return Extractions(request, records)

    def _read(
        self, models: ModelChoice, request: Request
    ) -> Generator[Wait, None, tuple[Request, Selection, Core, Request]]:
        """The request with its open files read, their words, the model for them, and the prompt's prefix."""
        if self._tree is None:
            yield from in_thread(self.check_schema)
        if any(map(is_volatile, request.media)):
            request = yield from in_thread(request.with_media, snapshot_if_mutable)
        turns = [turn for turn in request.turns if turn.role != "system"]
        texts = yield from read_input(models, turns)
        core = yield from models.core_for(list(texts.values()))
        return request, Selection(turns, texts), core, (yield from self._prompt_prefix(models, core, request))

    def _extract(self, request: Request, selection: Selection, asker: Asker) -> Generator[Wait, None, Extraction[Any]]:
        core, untrusted = asker.core, asker.untrusted
        shown = yield from in_thread(show_input, selection.turns, selection.texts, core.info.sees)
        asker = asker.about(shown.parts)
        grounder = yield from in_thread(Grounder, shown.source_text, self._locale)

        record = None
        if self._tree is not None:
            reply = yield from asker.fill_form(self._question(), prompts.working_schema(self._tree))
            record = yield from self._record(core, reply, self._tree, asker, grounder)
        if record is None:  # conditions between fields, or a recursive schema: the model writes under the user's own
            shape = replace(self._shape, reader=partial(json_reader, self._schema_text), show=True)
            reply = yield from asker.ask(self._prompt or "Extract the values from the document.", shape, retries=1)
            record = yield from self._record(core, reply, UntypedField(), asker, grounder)
        if record is None:
            raise OutputError("the answer is invalid: it breaks the schema once its values are copied", reply.text)
        record.pages, record.attachment = selection.pages, selection.attachment
        record.notices = list(dict.fromkeys([*shown.notices, *asker.notices]))
        if not shown.source_text.text.strip():
            record.flag("", "no text or speech was found, so the values could not be checked")
        if untrusted:
            return (yield from in_thread(self._validated, request, record, asker.usage))
        return self._validated(request, record, asker.usage)

    def _question(self) -> str:
        fields = prompts.form_question(self._tree or UntypedField())
        return f"{self._prompt}\n\n{fields}" if self._prompt else fields

    def _prompt_prefix(self, models: ModelChoice, core: Core, request: Request) -> Generator[Wait, None, Request]:
        """The options, instructions and examples that come before every document."""
        system = [part for turn in request.turns if turn.role == "system" for part in turn.parts]
        if not all(isinstance(part, str) for part in system):
            raise RequestError("a system message of an input to extract from may hold only text")
        turns = [Turn("system", ("\n\n".join([prompts.INSTRUCTIONS, *map(str, system)]),))]
        for example in self.examples:
            texts = yield from read_input(models, example.turns)
            turns += example_turns(
                show_input(example.turns, texts, core.info.sees).parts, self._question(), example.answer
            )
        if not self.examples and not core.info.sees:  # small vision models copy the example's values
            document, question, answer = worked_example(self._tree)
            turns += example_turns([], prompts.tagged_document(document) + question, answer)
        if getattr(self._settings.prompt, "thinking", None) is None and core.info.thinks is None:
            return self._settings.with_turns(turns, thinking=False)
        return self._settings.with_turns(turns)

    def _record(
        self, core: Core, reply: Reply, tree: Field, asker: Asker, grounder: Grounder
    ) -> Generator[Wait, None, Record | None]:
        """Ground and check an answer. None if the record is not valid under the JSON Schema."""
        try:
            root = parse_answer(tree, reply.parsed)
        except ValueError:
            return None
        yield from in_thread(ground_leaves, root, grounder)
        yield from in_thread(check_line_items, root, grounder)
        checker = Checker(asker, grounder, self._judged, can_ask=reply.has_probabilities)
        for leaf in leaves_of(root):
            leaf.confidence = reply.confidence.get(join_pointer(leaf.answer_path), 1.0)
            yield from checker.check(leaf)
        checker.check_party(list(leaves_of(root)))
        record = yield from in_thread(self._fill_record, core.info.model, root, grounder)
        if record is None and isinstance(tree, UntypedField):  # the answer was valid as the model wrote it
            for leaf in leaves_of(root):
                leaf.restore(value_at(reply.parsed, leaf.answer_path))
            record = yield from in_thread(self._fill_record, core.info.model, root, grounder)
        return record

    def _fill_record(self, model: str, root: Any, grounder: Grounder) -> Record | None:
        record = Record(model)
        record.fill(root, grounder.source_text)
        if is_empty(root):
            record.flag("", "none of the values was found in the document")
        try:
            json_reader(self._schema_text)(json.dumps(record.data))
        except ValueError:
            return None
        return record

    def _validated(self, request: Request, record: Record, usage: Usage) -> Extraction[Any]:
        """Convert a record to the schema's type, and flag each value that the type's validators reject."""
        checks, value = dict(record.review), record.data
        if self._type is not None:
            from pydantic import ValidationError

            from treadle.extraction.checks.validators import complaints, without_validators

            try:
                value = self._shape.reader()(json.dumps(record.data))
            except ValueError as error:
                cause = error.__cause__
                found: Sequence[tuple[str, str]] = [("", str(error))]
                for pointer, reason in complaints(cause, record.data) if isinstance(cause, ValidationError) else found:
                    record.flag(pointer, reason)
                value = without_validators(self._type, record.data)
        return Extraction(request, record, value, usage, checks)


def whole_file_extractor(options: Mapping[str, Any]) -> Extractor:
    """For the calls that give one record for an input."""
    if "each" in options:
        raise TypeError("unexpected keyword argument 'each'; extract_each takes it")
    return Extractor(**options)


def _file_name(item: Media) -> str:
    source = item.source
    if isinstance(source, str):
        return "" if source.startswith("data:") else source.partition("?")[0]
    return str(source if isinstance(source, PathLike) else getattr(source, "name", ""))
