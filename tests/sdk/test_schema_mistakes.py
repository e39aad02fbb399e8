"""A slip in a schema is refused or corrected, and never leaves the model free to write anything."""

import json
from typing import Annotated

import openai
import pydantic
import pytest

from tests.server.serving import serving
from treadle import LLM, Grammar, SchemaError
from treadle.cores.chat.tool_schemas import enforceable_tools
from treadle.intake.tools import read_tools
from treadle.testing import Scripted
from treadle_engine.grammar.schema.spelling import spell_checked
from treadle_parsers import get_format, turn_grammar
from treadle_types.events import ToolCall

TEXT, INT = {"type": "string"}, {"type": "integer"}
PERSON = {"type": "object", "properties": {"name": TEXT}}
MISTAKES = [(PERSON | {"requried": ["name"]}, "requried.*did you mean 'required'"), ({"name": "string"}, "properties")]


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


@pytest.mark.parametrize(
    ("written", "value", "meant"),
    [
        ("requried", ["a"], "required"),
        ("requried", ("a",), "required"),
        ("requried", "a", "required"),
        ("enun", ("x", "y"), "enum"),
        ("Required", ["a"], "required"),
        ("propertes", {"a": TEXT}, "properties"),
        ("additional_properties", False, "additionalProperties"),
        ("aditionalPropertes", False, "additionalProperties"),
        ("maxLenght", 3, "maxLength"),
        ("min_items", 1, "minItems"),
        ("maximun", 1, "maximum"),
        ("enums", ["a"], "enum"),
        ("item", TEXT, "items"),
        ("tpye", "string", "type"),
        ("anyof", [TEXT], "anyOf"),
        ("ref", "#/$defs/a", r"\$ref"),
    ],
)
def test_a_misspelt_keyword_is_refused_with_its_place_and_spelling(written, value, meant):
    with pytest.raises(
        SchemaError, match=f"'#/properties/a/items' has the unknown key '{written}'; did you mean '{meant}'"
    ):
        Grammar.from_schema({"properties": {"a": {"items": {written: value}}}})


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "string", "age": "int"},
        {"title": "string", "author": "string"},
        {"title": "string", "description": "string"},
        {"type": "string", "amount": "number"},
        {"name": TEXT},
        {"tags": ["string"]},
        {"name": "The person's name"},
        {"name": "Ada", "age": 36},
        {"type": "object", "name": TEXT, "required": ["name"]},
        {"type": "array", "items": {"name": "string"}},
        {"properties": {"address": {"street": TEXT}}},
        {"vendor": TEXT, "total": {"type": "number"}, "items": {"type": "array", "items": TEXT}},
        {"type": "object", "vendor": TEXT, "items": {"type": "array"}},
        {"name": "string", "format": "pdf or docx"},
        {"title": TEXT, "description": TEXT},
        {"id": INT, "description": TEXT},
        {"name": TEXT, "type": TEXT, "format": TEXT},
        {"name": {"type": ["string", "null"]}, "items": TEXT},
        {"type": "array", "items": {"description": "string", "qty": "integer"}},
        {"type": "array", "items": {"description": "string", "id": "integer"}},
        {"type": "array", "items": {"tags": "list[str]", "name": "str | None"}},
        {"anyOf": ({"name": "string"}, TEXT)},
        {"$ref": "#/$defs/A", "$defs": {"A": {"name": "string", "age": "integer"}}},
        {"items": {"$ref": "#/definitions/a%20b"}, "definitions": {"a b": {"name": TEXT}}},
    ],
)
def test_a_map_of_names_is_refused(schema):
    with pytest.raises(SchemaError, match=r'map of names.*did you mean \{"type": "object", "properties"'):
        Grammar.from_schema(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"format": "date"},
        {"items": {"description": "text"}},
        {"items": {"title": "Text", "default": "text"}},
        {"$ref": "#/$defs/group/name", "$defs": {"group": {"name": TEXT}}},
        TEXT | {"format": "date", "widget": "text"},
        {"description": "Anything.", "x-type": "string"},
        INT | {"min": 1, "note": "a", "cost": 3, "form": "slider", "multiple": False, "_uniqueItems": True},
        {"type": "object", "javaType": "Object", "self": {"vendor": "acme", "format": "jsonschema"}},
        {"properties": {"requried": TEXT, "a": {"default": {"requried": ["a"]}, "const": {"name": "string"}}}},
    ],
)
def test_annotations_vendor_keys_names_and_data_are_left_alone(schema):
    assert spell_checked(schema) is schema


def test_a_rule_under_pydantics_own_name_is_no_misspelling():
    even = Annotated[int, pydantic.BeforeValidator(int), pydantic.AfterValidator(abs), pydantic.Field(multiple_of=2)]
    assert LLM(Scripted(["3", "4"])).chat("x", schema=even).parsed == 4


@pytest.mark.parametrize(("schema", "cause"), MISTAKES)
def test_chat_extract_and_tools_refuse_before_the_model_is_asked(schema, cause):
    llm = LLM(Scripted([]))
    for call in (
        lambda: llm.chat("x", schema=schema),
        lambda: llm.extract("x", schema=schema),
        lambda: llm.chat("x", tools=[tool(schema)]),
        lambda: llm.chat("x", tools=[tool(schema, strict=True)]),
        lambda: llm.chat(
            "x", grammar={"type": "structural_tag", "format": {"type": "json_schema", "json_schema": schema}}
        ),
    ):
        with pytest.raises(SchemaError, match=cause):
            call()


def test_the_server_refuses_them():
    with serving(Scripted([])) as served:
        for schema, cause in MISTAKES:
            form = {"type": "json_schema", "json_schema": {"name": "a", "description": "A thing.", "schema": schema}}
            for fields in ({"response_format": form}, {"tools": [tool(schema)]}):
                with pytest.raises(openai.BadRequestError, match=cause):
                    served.client.chat.completions.create(
                        model="m", messages=[{"role": "user", "content": "x"}], **fields
                    )


def test_a_published_schema_is_read_as_it_was_meant(caplog):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **PERSON, "requried": ["name"]}
    grammar = Grammar.from_schema(schema)
    assert grammar.accepts('{"name": "Ada"}') and not grammar.accepts("{}")
    assert "did you mean 'required'" in caplog.text and "requried" in schema
    assert read_tools([tool(schema)])[0]["function"]["parameters"]["required"] == ["name"]
    assert spell_checked(MISTAKES[0][0], published=True) == PERSON | {"required": ["name"]}


def test_every_real_schema_is_accepted(shared):
    with (shared / "schemas" / "cases.jsonl").open(encoding="utf-8") as lines:
        schemas = [json.loads(line)["schema"] for line in lines]
    # Nine of them do have a misspelt keyword, or fields with no `properties` around them.
    assert (len(schemas), sum(spell_checked(schema) is not schema for schema in schemas)) == (600, 9)


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("odd", "good", "bad"),
    [
        ({"$ref": "#/nowhere"}, 1, ...),
        (INT | {"$ref": "other.json"}, 1, "x"),
        (INT | {"required": True, "maximum": 5}, 1, 6),
        (INT | {"minimum": "0", "maximum": 5}, -1, 6),
        (INT | {"minimum": 3, "maximum": 1}, 4, 2),
        (INT | {"enum": []}, 1, "x"),
        ({"type": "int"}, 1, "x"),
        ("integer", 1, "x"),
        ({"type": "Thing"}, 1, ...),
        (TEXT | {"pattern": "(", "maxLength": 2}, "ab", "abc"),
        (INT | {"not": {"minimum": "0"}}, 1, "x"),
        ({"oneOf": [INT, {"$ref": "#/nowhere"}]}, 1, ...),
        (INT | {"allOf": [{"minimum": 3}, {"maximum": 1}]}, 1, "x"),
        ({"type": "object", "patternProperties": {"(": INT}, "additionalProperties": False}, {"a": 1}, 1),
    ],
)
def test_a_tool_that_is_not_strict_keeps_the_rest_of_its_schema(format, odd, good, bad):
    parameters = {"type": "object", "properties": {"n": INT, "odd": odd}, "required": ["n", "odd"]}
    grammar = Grammar(turn_grammar(format, tools=enforceable_tools(read_tools([tool(parameters)])), tool_choice="f"))

    def accepts(**arguments):
        return grammar.accepts(
            "".join(part.text for part in get_format(format).write_turn("", [ToolCall("f", arguments)]))
        )

    assert accepts(n=1, odd=good)
    assert not accepts(n="x", odd=good) and not accepts(odd=good)
    assert bad is ... or not accepts(n=1, odd=bad)
