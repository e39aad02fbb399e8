"""Flags from the user's validators, and from asking the model again."""

from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, RootModel, field_validator, model_validator

from tests.extraction.scripts import Measured, extracted, record_of
from treadle import LLM

BILL = "Acme\nDate 27/11/24\nTwine 3.20\nRefund -1.00\nSubtotal 2.20\nTotal 9.00"
TWINE, REFUND = {"name": "Twine", "price": "3.20"}, {"name": "Refund", "price": "-1.00"}
TOTAL = record_of(total={"type": "number"})


class Item(BaseModel):
    name: str
    price: Decimal

    @field_validator("price")
    @classmethod
    def is_positive(cls, price):
        if price < 0:
            raise ValueError("a price must be positive")
        return price


class Bill(BaseModel):
    day: date = Field(validation_alias="date")
    items: list[Item]
    total: Decimal

    @model_validator(mode="after")
    def adds_up(self):
        if sum(item.price for item in self.items) != self.total:
            raise ValueError("the items do not add up")
        return self


class Shop(BaseModel):
    shop: str


@dataclass
class Basket:
    item: Item
    notes: list[str] = field(default_factory=list)


@pytest.mark.parametrize(
    ("items", "review"),
    [([TWINE], {"": "the items do not add up"}), ([TWINE, REFUND], {"/items/1/price": "a price must be positive"})],
)
def test_a_record_that_breaks_a_validator_is_flagged_and_usable(items, review):
    reply = extracted(BILL, Bill, {"date": "27/11/24", "items": items, "total": "9.00"})
    assert reply.review == review
    assert (reply.parsed.day, reply.parsed.total) == (date(2024, 11, 27), Decimal(9))
    assert [item.price for item in reply.parsed.items] == [Decimal(item["price"]) for item in items]


@pytest.mark.parametrize(
    ("schema", "answer", "pointer", "item_of"),
    [
        (dict[str, Item], {"a": REFUND}, "/a/price", lambda parsed: parsed["a"]),
        (RootModel[list[Item]], [REFUND], "/0/price", lambda parsed: parsed.root[0]),
        (list[Shop | Item], [REFUND], "/0/price", lambda parsed: parsed[0]),
        (Basket, {"item": REFUND}, "/item/price", lambda parsed: parsed.notes or parsed.item),
    ],
)
def test_validators_inside_other_types(schema, answer, pointer, item_of):
    reply = extracted(BILL, schema, answer)
    assert reply.review == {pointer: "a price must be positive"}
    assert isinstance(item := item_of(reply.parsed), Item) and item.price == Decimal(-1)


def measured(schema, *script, document=BILL, **options):
    with LLM(Measured(script, **options)) as llm:
        return llm.extract(document, schema=schema)


def test_two_readings_that_agree_need_no_person():
    reply = measured(TOTAL, {"total": "9.00"}, {"line": "Total 9.00"})
    assert (reply.data, reply.review) == ({"total": 9}, {})


def test_two_readings_that_differ_are_flagged_with_both():
    reply = measured(TOTAL, {"total": "2.20"}, {"line": "Total 9.00"}, {"line": "Total 9.00"})
    assert reply.data == {"total": 9} and reply.sources["/total"][0].text == "9.00"
    assert "2.20" in reply.review["/total"] and "9.00" in reply.review["/total"]


@pytest.mark.parametrize(("verdict", "flagged"), [("judged", []), ("copied", ["/gist"])])
def test_only_a_field_that_takes_judgement_need_not_be_printed(verdict, flagged):
    reply = measured(record_of(gist={"type": "string"}), {"gist": "Garden goods"}, verdict)
    assert (reply.data, list(reply.review)) == ({"gist": "Garden goods"}, flagged)


def test_an_absent_object_is_not_asked_for_field_by_field():
    buyer = record_of(code={"type": "string", "pattern": r"^\d{4}$"})
    schema = record_of(shop={"type": "string"}, buyer={"anyOf": [buyer, {"type": "null"}]})
    reply = measured(schema, {"shop": "Acme", "buyer": None})
    assert (reply.data, reply.review) == ({"shop": "Acme", "buyer": None}, {})
