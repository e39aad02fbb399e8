"""A slip in a schema is refused, and never leaves the model free to write anything."""

import json
import re
from typing import Annotated

import openai
import pydantic
import pytest

from tests.sdk.server.serving import serving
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
        ("$rfe", "#/$defs/a", r"\$ref"),
        ("$Ref", "a.json", r"\$ref"),
        ("min", 1, "minimum"),
        ("max_value", 1.5, "maximum"),
        ("minLen", 1, "minLength"),
        ("regex", "^a", "pattern"),
        ("choices", ["a"], "enum"),
    ],
)
def test_a_misspelt_keyword_is_refused_with_its_place_and_spelling(written, value, meant):
    with pytest.raises(
        SchemaError, match=f"'#/properties/a/items' has the unknown key '{re.escape(written)}'; did you mean '{meant}'"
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
        {"id": "integer", "title": "the title"},
        {"title": "string", "description": "what it is about"},
        {"title": "Invoice", "$schema": "http://json-schema.org/draft-07/schema#", "total": "number"},
        {"properties": {"address": {"street": "the street", "city": "the city"}}},
        {"properties": {"owner": {"firstName": "as printed"}}},
        {"properties": {"owner": {"address": {"city": "the city"}}}},
        {"type": "array", "items": {"description": "what was bought", "qty": "how many", "price": "of one"}},
        {"type": "array", "items": {"id": "integer", "title": "the title"}},
        {"type": "array", "items": {"name": "string", "format": "pdf or docx"}},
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
        {"items": {"title": "Date", "description": "When.", "markdownDescription": "*When.*", "readonly": True}},
        {"items": {"existingJavaType": "java.lang.Object"}},
        INT
        | {
            "min": 1,
            "minimum": 1,
            "$id": "a",
            "$defs": {},
            "$since": "2",
            "note": "a",
            "cost": 3,
            "form": "slider",
            "multiple": False,
            "_uniqueItems": True,
        },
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


@pytest.mark.parametrize(("kind", "meant"), [("string", "maxLength"), (["array", "null"], "maxItems")])
def test_a_bound_is_named_for_the_type_that_it_limits(kind, meant):
    with pytest.raises(SchemaError, match=f"did you mean '{meant}'"):
        Grammar.from_schema({"type": kind, "max": 3})


@pytest.mark.parametrize("header", [{"$schema": "http://json-schema.org/draft-07/schema#"}, {"title": "Team"}])
@pytest.mark.parametrize(("schema", "cause"), MISTAKES)
def test_a_header_excuses_no_mistake(header, schema, cause):
    for whole in (header | schema, header | {"type": "array", "items": schema}):
        with pytest.raises(SchemaError, match=cause):
            Grammar.from_schema(whole)


def test_a_schema_that_its_user_cannot_edit_is_not_guessed_at(caplog):
    schema = PERSON | {"requried": ["name"]}
    assert spell_checked(schema, published=True) == PERSON | {"x-requried": ["name"]}
    assert "did you mean 'required'? It is not enforced" in caplog.text and "requried" in schema


def test_a_real_schema_is_refused_only_for_a_true_mistake(shared):
    refusals = []
    for line in (shared / "schemas" / "cases.jsonl").read_bytes().splitlines():
        schema = json.loads(line)["schema"]
        spell_checked(spell_checked(schema, published=True))
        try:
            spell_checked(schema)
        except SchemaError as error:
            refusals.append(re.search(r"unknown key '(\w+)'|(map of names)", str(error)))
    typos = ["additonalProperties", "additonalProperties", "addtionalProperties", "formate", "maxmimum", "pettern"]
    typos += ["max", "min", "min"]
    assert sorted(found[1] or found[2] for found in refusals) == sorted([*typos, *["map of names"] * 3])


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
