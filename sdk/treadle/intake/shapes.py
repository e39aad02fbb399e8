"""From `schema=`, `regex=`, `choices=`, `grammar=` or `response_format=` to an `AnswerFormat`."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from treadle.intake.messages import check_text
from treadle.structured.validation import json_reader, schema_text
from treadle.types.request import AnswerFormat
from treadle_engine import spell_checked
from treadle_types import grammar as nodes
from treadle_types.errors import RequestError, SchemaError

ANY_OBJECT = {"type": "object"}


def read_answer_format(*, show: bool = False, **given: Any) -> AnswerFormat | None:
    """The format that at most one of the keywords in `FORMAT_READERS` gives. `show` puts it in the prompt."""
    if given.get("response_format") == {"type": "text"}:
        del given["response_format"]
    names = [name for name in FORMAT_READERS if given.get(name) is not None]
    if len(names) > 1:
        raise RequestError(f"{' and '.join(names)} cannot be combined; give one")
    return FORMAT_READERS[names[0]](given[names[0]], show) if names else None


def _schema(schema: Any, show: bool) -> AnswerFormat:
    if isinstance(schema, Mapping | bool):
        text = schema_text(spell_checked(schema if isinstance(schema, bool) else dict(schema)))
        return AnswerFormat(nodes.Json(text), cache(lambda: json_reader(text)), show)
    if isinstance(schema, str | bytes | list | tuple):
        raise SchemaError(f"schema must be a JSON Schema as a dict, or a type, not a {type(schema).__name__}")
    from treadle.structured.typed import typed  # loads pydantic

    described = typed(schema)
    return AnswerFormat(nodes.Json(described.closed), described.reader, show)


def _response_format(form: Any, show: bool) -> AnswerFormat:
    match form:
        case {"type": "json_object"}:
            return _schema(ANY_OBJECT, show)
        case {"type": "json_schema", "json_schema": {**wrapper}}:
            schema = ANY_OBJECT if wrapper.get("schema") is None else wrapper["schema"]
            if not isinstance(schema, Mapping | bool):
                raise SchemaError("response_format.json_schema.schema must be an object")
            schema = spell_checked(schema)  # before a description can make it look like a schema
            if wrapper.get("description") and isinstance(schema, Mapping):
                descriptions = [check_text(wrapper["description"], "description"), schema.get("description")]
                schema = {**schema, "description": " ".join(text for text in descriptions if isinstance(text, str))}
            return _schema(schema, show)
        case {"type": "structural_tag"}:
            return _grammar(form, show)
    raise RequestError("response_format must be of type text, json_object, structural_tag, or json_schema with one")


def _regex(pattern: Any, show: bool) -> AnswerFormat:
    if isinstance(pattern, re.Pattern):
        if pattern.flags != re.compile(pattern.pattern).flags:
            raise SchemaError("a regex's flags must be written in its pattern, as in (?i)")
        pattern = pattern.pattern
    return _text(nodes.Regex(check_text(pattern, "regex")), f"match the pattern {pattern}", show)


def _choices(choices: Any, show: bool) -> AnswerFormat:
    if not isinstance(choices, list | tuple) or not choices:
        raise SchemaError("choices must be a list of at least one string")
    texts = dict.fromkeys(check_text(choice, "each of choices") for choice in choices)

    def read(text: str) -> str:
        if text not in texts:
            raise ValueError("it is not one of the choices")
        return text

    return AnswerFormat(nodes.OneOf(tuple(map(nodes.Text, texts))), lambda: read, show)


def _grammar(grammar: Any, show: bool) -> AnswerFormat:
    if isinstance(grammar, Mapping):
        source = nodes.GrammarText(_checked_tag(schema_text(grammar)), "structural_tag")
    elif check_text(grammar, "grammar").lstrip().startswith("{"):
        source = nodes.GrammarText(_checked_tag(grammar), "structural_tag")
    else:
        is_ebnf = re.search(r"^[ \t]*[\w-]+\s{0,80}::=", grammar, re.MULTILINE)  # Lark's rules have a single colon
        source = nodes.GrammarText(grammar, "ebnf" if is_ebnf else "lark")
    return _text(source, "follow the grammar", show)


def _checked_tag(text: str) -> str:
    """A structural tag, with the spelling of its schemas checked."""

    def checked(part: Any) -> Any:
        if isinstance(part, list):
            return [checked(item) for item in part]
        if not isinstance(part, dict):
            return part
        return {key: (spell_checked if key in ("schema", "json_schema") else checked)(part[key]) for key in part}

    try:
        tag = json.loads(text)
        return text if (corrected := checked(tag)) == tag else schema_text(corrected)
    except (json.JSONDecodeError, RecursionError):
        return text  # the compiler says what is wrong with it


def _text(node: nodes.Node, requirement: str, show: bool) -> AnswerFormat:
    @cache
    def reader() -> Callable[[str], str]:
        from treadle.structured.grammar import Grammar

        grammar = Grammar(node)

        def read(text: str) -> str:
            if not grammar.accepts(text):  # a stop string or stop token can end it early
                raise ValueError(f"it does not {requirement}")
            return text

        return read

    return AnswerFormat(node, reader, show)


FORMAT_READERS: dict[str, Callable[[Any, bool], AnswerFormat]] = {
    "schema": _schema,
    "regex": _regex,
    "choices": _choices,
    "grammar": _grammar,
    "response_format": _response_format,
}
