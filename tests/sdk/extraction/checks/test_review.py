"""Flags from the user's validators, and from asking the model again."""

from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, RootModel, field_validator, model_validator

from tests.sdk.extraction.scripts import Measured, extracted, record_of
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


def test_a_sure_reading_is_not_asked_for_again():
    assert measured(TOTAL, {"total": "9.00"}).review == {}


def test_two_readings_that_agree_need_no_person():
    reply = measured(TOTAL, {"total": "9.00"}, {"line": "Total 9.00"}, probability=0.4)
    assert (reply.data, reply.review) == ({"total": 9}, {})


def test_two_readings_that_differ_are_flagged_with_both():
    reply = measured(TOTAL, {"total": "2.20"}, {"line": "Total 9.00"}, probability=0.8)
    assert (reply.data, reply.review) == ({"total": 2.2}, {"/total": 'it may be "Subtotal 2.20" or "Total 9.00"'})


TILL = "Tea 4.00\nCake 3.30\n" + "Total 7.30\nDiscount 0.00\n" * 3 + "Total 7.30\nCash 20.00\nChange 12.70"


@pytest.mark.parametrize("answer", ["7.30", "20.00", "12.70"])
def test_the_payment_less_the_change_is_the_total(answer):
    reply = measured(TOTAL, {"total": answer}, document=TILL)
    assert (reply.data, reply.review, reply.sources["/total"][0].text) == ({"total": 7.3}, {}, "7.30")


def test_a_total_that_the_payment_contradicts_is_flagged():
    reply = measured(TOTAL, {"total": "4.00"}, document=TILL)
    assert (reply.data, reply.review) == ({"total": 4}, {"/total": 'it may be "Tea 4.00" or "Total 7.30"'})


@pytest.mark.parametrize("key", ["cash", "amount_paid", "total_tendered"])
def test_another_field_may_want_the_payment(key):
    reply = measured(record_of(**{key: {"type": "number"}}), {key: "20.00"}, document=TILL)
    assert (reply.data, reply.review) == ({key: 20}, {})


@pytest.mark.parametrize(("label", "kind", "total"), [("Rückgeld", "change", 42), ("davon MwSt", "tax", 50)])
def test_a_label_tells_change_from_tax(label, kind, total):
    reply = measured(TOTAL, {"total": "50,00"}, kind, document=f"Betrag 42,00\nEUR 50,00\n{label} 8,00")
    assert (reply.data, reply.review) == ({"total": total}, {})


OVER_ADDRESS = 'it may be "{}" or "{}", which is printed over the address'
PARTY = record_of(company={"type": "string"}, address={"type": "string"})


@pytest.mark.parametrize(
    ("heading", "company", "review"),
    [
        ("Tea House\nMill Foods Ltd", "Mill Foods Ltd", {}),
        ("Mill Foods\nTrading Ltd\n(Reg 448120)\nVAT no: 220441807", "Mill Foods Trading Ltd", {}),
        ("Mill Foods Ltd\n\nRegistered office\n", "Mill Foods Ltd", {}),
        ("Tea House\nMill Foods Ltd", "Tea House", {"/company": "Mill Foods Ltd"}),
        ("Mill Foods\nTrading Ltd", "Mill Foods", {"/company": "Trading Ltd"}),
    ],
)
def test_an_address_under_another_name_flags_the_name(heading, company, review):
    document = f"{heading}\n4 Ferry Road\nWestmere"
    reply = extracted(document, PARTY, {"company": company, "address": "4 Ferry Road, Westmere"})
    assert reply.review == {key: OVER_ADDRESS.format(company, name) for key, name in review.items()}
    assert reply.data["company"] == company


def test_a_letterhead_comes_before_small_print():
    document = "Tea House\n4 Ferry Road\nOwned by\nMill Foods Ltd"
    reply = extracted(document, PARTY, {"company": "Mill Foods Ltd", "address": "4 Ferry Road"})
    assert (reply.data["company"], reply.sources["/company"][0].text) == ("Tea House", "Tea House")
    assert reply.review == {"/company": OVER_ADDRESS.format("Mill Foods Ltd", "Tea House")}


@pytest.mark.parametrize("answer", ["No: 4, Ferry Road, Unit 12, Westmere", "No: 4, Unit 12, Ferry Road, Westmere"])
def test_an_address_is_copied_whole_and_in_its_printed_order(answer):
    document = "Mill Ltd\nNo: 4\nFerry Road\nUnit 12\nWestmere"
    reply = extracted(document, PARTY, {"company": "Mill Ltd", "address": answer})
    assert (reply.data["address"], reply.review) == ("No: 4 Ferry Road Unit 12 Westmere", {})


def test_a_code_that_was_cut_short_is_completed_and_flagged():
    reply = extracted("Invoice 20441/07/B of May", record_of(number={"type": "string"}), {"number": "20441"})
    assert reply.data == {"number": "20441/07/B"} and "part of" in reply.review["/number"]


@pytest.mark.parametrize(("probability", "flagged"), [(0.9, []), (0.7, ["/company"]), (0.2, ["/company", "/address"])])
def test_a_text_of_several_lines_needs_less_confidence(probability, flagged):
    answer = {"company": "Mill Ltd", "address": "Ferry Road, Westmere"}
    reply = measured(PARTY, answer, document="Mill Ltd\nFerry Road\nWestmere", probability=probability)
    assert list(reply.review) == flagged


def test_a_name_and_an_address_lose_the_numbers_around_them():
    document = "7 Mills Ltd 448120-K (B2)\nVAT no: 220441807\n4 Ferry Road\nWestmere 81300"
    reply = extracted(document, PARTY, {"company": "7 Mills Ltd 448120-K (B2)", "address": document})
    assert reply.data == {"company": "7 Mills Ltd", "address": "4 Ferry Road Westmere 81300"}


@pytest.mark.parametrize(
    ("verdicts", "flagged"), [(["judged", "copied"], []), (["copied"], ["/gist"]), (["judged", "judged"], ["/gist"])]
)
def test_only_a_field_that_takes_judgement_need_not_be_printed(verdicts, flagged):
    """The second verdict is on a surname: a model that calls that judged too cannot tell."""
    reply = measured(record_of(gist={"type": "string"}), {"gist": "Garden goods"}, *verdicts)
    assert (reply.data, list(reply.review)) == ({"gist": "Garden goods"}, flagged)


def test_an_absent_object_is_not_asked_for_field_by_field():
    buyer = record_of(code={"type": "string", "pattern": r"^\d{4}$"})
    schema = record_of(shop={"type": "string"}, buyer={"anyOf": [buyer, {"type": "null"}]})
    reply = measured(schema, {"shop": "Acme", "buyer": None})
    assert (reply.data, reply.review) == ({"shop": "Acme", "buyer": None}, {})


def test_an_amount_that_a_float_cannot_hold_is_flagged():
    reply = extracted("Total 12,345,678,901,234,567.89", TOTAL, {"total": "12,345,678,901,234,567.89"})
    assert "rounded" in reply.review["/total"]


@pytest.mark.parametrize("line", ["Ref 20441-A", "Invoice 20441"])
def test_a_code_that_is_also_part_of_a_longer_one_is_chosen_again_and_flagged(line):
    schema, document = record_of(number={"type": "string"}), "Ref 20441-A\nInvoice 20441"
    reply = measured(schema, {"number": "20441"}, {"line": line}, document=document)
    assert reply.data == {"number": line.split()[1]}
    assert reply.review == {"/number": 'it may be "Invoice 20441" or "Ref 20441-A"'}
