"""The one path of extraction: read the input, fill in the form, and validate the record."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, astuple, replace
from os import PathLike
from typing import Any

from treadle.concurrency.flow import Task, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.conversion import check_locale
from treadle.extraction.examples.known_parties import KnownParties
from treadle.extraction.examples.pairs import read_examples
from treadle.extraction.examples.turns import ExampleTurns
from treadle.extraction.form import Form
from treadle.extraction.inputs import read_input, show_input
from treadle.extraction.models import ModelChoice
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker, example_turns
from treadle.extraction.prompting.worked_examples import worked_example
from treadle.extraction.record import Extraction, Extractions, Record, failed_extraction
from treadle.extraction.splitting.selections import Selection, flag_several_documents, split_input
from treadle.intake import chat_settings
from treadle.intake.messages import check_text, read_turns
from treadle.types.job import Core, Usage
from treadle.types.media import is_volatile, snapshot_if_mutable
from treadle.types.options import ExtractOptions
from treadle.types.request import Request, Turn
from treadle_types.errors import RequestError, TreadleError
from treadle_types.grammar import Json
from treadle_types.media import Media
from treadle_types.options import check_keywords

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
        check_keywords(options, ExtractOptions.__annotations__)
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
        self._form: Form | None = None
        self._example_turns: ExampleTurns | None = None

    def check_schema(self) -> None:
        """Compile the schema and read the examples' open files. Raises `SchemaError`. This blocks."""
        self._shape.reader()
        form = Form(self._shape, self._schema_text, self._prompt)
        for index, example in enumerate(self.examples):  # an open file can be read only once
            request = self._settings.with_turns(example.turns)
            if any(map(is_volatile, request.media)):
                self.examples[index] = example._replace(turns=tuple(request.with_media(snapshot_if_mutable).turns))
        self._example_turns = ExampleTurns(self.examples, form, self._locale) if self.examples else None
        self._form = form

    def request(self, input: Any) -> Request:
        """The input as a request, from which the reply's history is made."""
        return self._settings.with_turns(read_turns(input))

    def for_key(self, request: Request) -> Request:
        """A request that differs whenever the record would, for a checkpoint's key."""
        answers = [example.answer for example in self.examples]
        settings = ["extract", PIPELINE_VERSION, self._prompt, self._locale, answers]
        settings.append([_file_name(item) for item in request.media])  # the sources name their files
        settings += [] if self.each == "file" else [self.each]
        turns = [Turn("system", (json.dumps(settings),))]
        turns += [turn for example in self.examples for turn in example.turns]
        return replace(request.with_turns([*turns, *request.turns]), shape=self._shape)

    def to_checkpoint(self, reply: Extraction[Any]) -> dict[str, Any]:
        return {"usage": astuple(reply.usage), "extraction": asdict(reply.record), "checks": reply.checks}

    def from_checkpoint(self, request: Request, stored: Mapping[str, Any]) -> Extraction[Any]:
        """Rebuild a reply from a checkpoint, under validators that may have changed since it was stored."""
        record = replace(Record.from_json(stored["extraction"]), review=dict(stored["checks"]))
        return self._validated(request, record, Usage(*stored["usage"]))

    def extract(self, models: ModelChoice, request: Request, untrusted: bool = False) -> Task[Extraction[Any]]:
        """One input's record. `untrusted` is as for `answer`: a server's client gave the schema."""
        request, whole, core, prefix = yield from self._read(models, request)
        with closing(Asker(core, prefix, (), untrusted)) as asker:
            return (yield from self._extract(models, request, whole, asker))

    def extract_each(self, models: ModelChoice, request: Request, untrusted: bool = False) -> Task[Extractions]:
        """A record for each page or document of one input. It raises only if all of them fail."""
        request, whole, core, prefix = yield from self._read(models, request)
        splitter, selections = Asker(core, prefix, (), untrusted), [whole]
        if self.each != "file":
            selections = yield from split_input(whole, self.each, splitter)
        errors: list[TreadleError] = []

        def extract_one(selection: Selection) -> Task[Extraction[Any]]:
            asker = Asker(core, prefix, (), untrusted)
            try:
                return (yield from self._extract(models, request, selection, asker))
            except TreadleError as error:
                errors.append(error)
                selection.mark(record := Record(core.info.model))
                return failed_extraction(request, record, error, asker.usage)
            finally:
                asker.close()

        records = yield from gather(map(extract_one, selections), RECORDS_AT_ONCE, self.each)
        if len(errors) == len(records):
            raise errors[0]
        records[0].usage += splitter.usage
        return Extractions(request, records)

    def _read(self, models: ModelChoice, request: Request) -> Task[tuple[Request, Selection, Core, Request]]:
        """The request with its open files read, their words, the model for them, and the prompt's prefix."""
        if self._form is None:
            yield from in_thread(self.check_schema)
        if any(map(is_volatile, request.media)):
            request = yield from in_thread(request.with_media, snapshot_if_mutable)
        turns = [turn for turn in request.turns if turn.role != "system"]
        texts = yield from read_input(models, turns)
        core = yield from models.core_for(list(texts.values()))
        return request, Selection(turns, texts), core, self._prompt_prefix(core, request)

    def _extract(
        self, models: ModelChoice, request: Request, selection: Selection, asker: Asker
    ) -> Task[Extraction[Any]]:
        assert self._form
        shown = yield from in_thread(show_input, selection.turns, selection.texts, asker.core.info.sees)
        if self._example_turns:
            examples, notices = yield from self._example_turns.choose(shown.source_text.text, models, asker.core.info)
            asker, shown.notices = asker.after(self._example_turns.turns(examples)), shown.notices + notices
            known = yield from in_thread(KnownParties, examples, self._form.tree, shown.source_text)
            record = yield from self._form.fill(asker, shown, (yield from in_thread(known.conventions, self._locale)))
            yield from in_thread(known.correct, record, self._form.allows)
        else:
            record = yield from self._form.fill(asker, shown, self._locale)
        selection.mark(record)
        record.notices = list(dict.fromkeys([*shown.notices, *record.notices, *asker.notices]))
        if not shown.source_text.text.strip():
            record.flag("", "no text or speech was found, so the values could not be checked")
        if self.each == "file":
            yield from in_thread(flag_several_documents, record, selection)
        if asker.untrusted:
            return (yield from in_thread(self._validated, request, record, asker.usage))
        return self._validated(request, record, asker.usage)

    def _prompt_prefix(self, core: Core, request: Request) -> Request:
        """The options, instructions and built-in example that come before every document."""
        assert self._form
        system = [part for turn in request.turns if turn.role == "system" for part in turn.parts]
        if not all(isinstance(part, str) for part in system):
            raise RequestError("a system message of an input to extract from may hold only text")
        turns = [Turn("system", ("\n\n".join([prompts.INSTRUCTIONS, *map(str, system)]),))]
        if not core.info.sees:  # small vision models copy the example's values
            document, question, answer = worked_example(self._form.tree)
            turns += example_turns([], prompts.tagged_document(document) + question, answer)
        if getattr(self._settings.prompt, "thinking", None) is None and core.info.thinks is None:
            return self._settings.with_turns(turns, thinking=False)
        return self._settings.with_turns(turns)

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
