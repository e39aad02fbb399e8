"""How a schema is shown to the model."""

import json
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.sdk.test_chat import png, prompt_text
from treadle import Image
from treadle.intake import chat_request
from treadle.structured.format_spellings import SPELLINGS
from treadle.structured.instructions import with_format_instructions
from treadle.structured.outline import outline
from treadle_engine.grammar.schema.formats import FORMATS


class Item(BaseModel):
    """One line."""

    name: str = Field(pattern="^[A-Z]")
    price: float = Field(ge=0, description="In € and\nwith tax")


class Bill(BaseModel):
    """A café's bill."""

    day: date | None = None
    paid: Literal["card", "cash"]
    items: list[Item] = Field(max_length=9)
    tags: set[str]


class Tree(BaseModel):
    branches: list["Tree"]


def shown(input="Read.", **options):
    return with_format_instructions(chat_request(input, **options))


def test_a_schema_becomes_a_list_that_keeps_its_descriptions_and_limits():
    assert prompt_text(shown(schema=Bill)).splitlines() == [
        "A café's bill.",
        "Answer in JSON with these fields:",
        "- day (date as YYYY-MM-DD or null, optional)",
        '- paid ("card" or "cash")',
        "- items (list, maxItems 9): One line.",
        '  - name (string, pattern "^[A-Z]")',
        "  - price (number, minimum 0): In € and with tax",
        "- tags (list, each string, uniqueItems true)",
        "",
        "Read.",
    ]


@pytest.mark.parametrize("schema", [Tree, Item | Bill, dict[str, Item]])
def test_what_a_list_cannot_say_is_shown_as_the_schema_itself(schema):
    request = shown(schema=schema)
    assert request.shape.node.schema in prompt_text(request)


def test_every_enforced_format_has_a_spelling_with_no_sample_to_copy():
    assert SPELLINGS.keys() == FORMATS.keys()
    assert not any(letter.isdigit() for spelling in SPELLINGS.values() for letter in spelling.replace("24-hour", ""))


DAY = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    "field",
    [
        DAY,
        {"format": "date"},
        {"$ref": "#/$defs/day"},
        {"type": ["string", "null"], "format": "date"},
        {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/day"}}, {"type": "null"}]},
        {"allOf": [DAY]},
        {"type": "array", "prefixItems": [DAY, DAY]},
        {"type": "object", "additionalProperties": DAY},
        {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/day"}]},  # recursive, so shown as the schema itself
    ],
)
def test_a_format_is_spelt_wherever_it_is(field):
    schema = {"type": "object", "properties": {"default": field}, "$defs": {"day": DAY}}
    assert prompt_text(shown(schema=schema)).count("date as YYYY-MM-DD") == 1


def test_data_and_unknown_formats_are_not_spelt():
    fields = {"a": {"type": "string", "format": "colour"}, "b": {"default": {"format": "date"}}}
    assert outline({"properties": fields}).splitlines()[1:] == [
        "- a (colour, optional)",
        '- b (any, default {"format": "date"}, optional)',
    ]


def test_references_cannot_blow_the_text_up():
    def level(number):
        return {"properties": {name: {"$ref": f"#/$defs/{number + 1}"} for name in map(str, range(60))}}

    assert outline(level(0) | {"$defs": {**{str(n): level(n) for n in range(1, 5)}, "5": {}}}) is None


@pytest.mark.parametrize("write", [json.dumps, str])
def test_a_types_schema_is_recognised_in_the_prompt(write):
    question = f"Read, using {write(Bill.model_json_schema())}"
    assert prompt_text(shown(question, schema=Bill)) == question


def test_it_goes_after_the_media_of_the_last_user_turn():
    picture = Image(png())
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    turns = shown([*messages, {"role": "user", "content": ["See:", picture, "How many?"]}], schema=int).turns
    assert [turn.parts for turn in turns] == [
        ("Hi.",),
        ("Hello.",),
        ("See:", picture, "Answer in JSON (integer).\n\nHow many?"),
    ]


def test_real_schemas_are_outlined_or_left_as_they_are(shared):
    with (shared / "schemas" / "cases.jsonl").open(encoding="utf-8") as cases:
        outlines = [outline(json.loads(line)["schema"]) for line in cases]
    assert sum(text is not None for text in outlines) > len(outlines) / 2
