"""A number that is written for a `Decimal` never passes through a float."""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
)

from tests.sdk.tools.test_tool_results import CallsOnce
from treadle import LLM
from treadle.testing import Scripted

LONG = "12345678901234567.80"


class Charge(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: Literal["charge"]
    value: Decimal = Field(alias="Value", gt=0, decimal_places=2)
    parts: list["Charge"] = []


class Note(BaseModel):
    kind: Literal["note"]
    value: float = Field(alias="Value")


@dataclass
class Line:
    price: Decimal | None
    weight: float


def parsed(schema, text):
    return LLM(Scripted([text])).chat("x", schema=schema, retries=0).parsed


@pytest.mark.parametrize("number", [LONG, "4.50", "-0.1234567890123456789012345", "1E+3", "7"])
def test_an_answer_keeps_its_digits(number):
    as_number = Annotated[Decimal, WithJsonSchema({"type": "number"})]
    assert str(parsed(Decimal, number)) == str(parsed(as_number, number)) == number
    (line,) = parsed(dict[str, list[Line]], f'{{"a": [{{"price": {number}, "weight": 1.50}}]}}')["a"]
    assert (str(line.price), line.weight) == (number, 1.5)


NUMBER = WithJsonSchema({"type": "number"})
PLAIN = PlainValidator(lambda value: Decimal(str(value)))


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Decimal, NUMBER],
        Annotated[Decimal | None, NUMBER],
        Annotated[Decimal, Field(gt=0), AfterValidator(lambda value: value), NUMBER],
        Annotated[Decimal, PLAIN],
        Annotated[Decimal, PLAIN, NUMBER],
        Annotated[Decimal, PLAIN, PlainSerializer(str), NUMBER],
        Annotated[Decimal | None, PlainSerializer(str), PLAIN, NUMBER],
    ],
)
def test_validators_and_a_replaced_json_schema_lose_no_digit(annotation):
    class Bill(BaseModel):
        total: annotation
        lines: Annotated[list[annotation], WithJsonSchema({"type": "array"})]
        weight: Annotated[float, PlainValidator(lambda value: value), NUMBER]

        @field_validator("total")
        @classmethod
        def unchanged(cls, value):
            return value

    bill = parsed(Bill, f'{{"total": {LONG}, "lines": [{LONG}], "weight": 1.50}}')
    assert (str(bill.total), str(bill.lines[0]), bill.weight) == (LONG, LONG, 1.5)
    assert str(parsed(annotation, LONG)) == LONG


def test_only_the_decimals_of_a_union_or_a_tuple_are_changed():
    charge = f'{{"kind": "charge", "Value": 1.10, "parts": [{{"kind": "charge", "Value": {LONG}}}]}}'
    first, second = parsed(list[Charge | Note], f'[{charge}, {{"kind": "note", "Value": 1.10}}]')
    assert (str(first.value), str(first.parts[0].value), second.value) == ("1.10", LONG, 1.1)
    assert parsed(tuple[Any, Decimal, Decimal | str], "[0.10, 0.10, 0.5]") == (0.1, Decimal("0.10"), Decimal("0.5"))


@pytest.mark.parametrize("pauses", [None, ["pay"]])
def test_a_tool_gets_every_digit_even_after_a_pause(pauses):
    paid = []

    def pay(amount: Decimal, rate: float):
        paid.append((str(amount), rate))

    llm = LLM(CallsOnce(f'{{"amount": {LONG}, "rate": 0.10}}'))
    reply = llm.run("x", tools=[pay], pause_before=pauses)
    if pauses:
        llm.run(json.loads(json.dumps(reply.messages)), tools=[pay], decisions={"c1": True})
    assert paid == [(LONG, 0.1)]
