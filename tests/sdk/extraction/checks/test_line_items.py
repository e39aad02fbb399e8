"""A bill's own arithmetic checks its line items."""

import pytest

from tests.sdk.extraction.scripts import Measured, extracted, prompt_of, record_of
from treadle import LLM
from treadle.testing import Scripted

BILL = "Item | Qty | Price | Amount\nTwine | 2 | 3.20 | 6.40\nTrowel | 1 | 11.25 | 11.25\nSubtotal | 17.65\nVAT | 3.53"


def rows_of(key, **keywords):
    row = record_of(name={"type": "string"}, **{key: {"type": "number", **keywords}})
    return record_of(items={"type": "array", "items": row})


def answer(key, **amounts):
    return {"items": [{"name": name, key: amount} for name, amount in amounts.items()]}


@pytest.mark.parametrize(("twine", "trowel"), [("6.40", "11.25"), ("3.20", "11.25"), ("2", "1")])
def test_a_quantity_or_a_price_gives_way_to_their_product(twine, trowel):
    reply = extracted(BILL, rows_of("amount"), answer("amount", Twine=twine, Trowel=trowel))
    assert (reply.data, reply.review) == (answer("amount", Twine=6.4, Trowel=11.25), {})
    assert reply.sources["/items/0/amount"][0].text == "6.40"


@pytest.mark.parametrize(
    ("key", "description"), [("price", ""), ("amount", "The price per unit"), ("amount", "How many")]
)
def test_other_columns_are_left_alone(key, description):
    reply = extracted(BILL, rows_of(key, description=description), answer(key, Twine="3.20"))
    assert (reply.data, reply.review) == (answer(key, Twine=3.2), {})


@pytest.mark.parametrize("amounts", [{"Twine": "6.40"}, {"Twine": "6.40", "Trowel": "11.25", "VAT": "3.53"}])
def test_a_missing_or_extra_row_flags_the_list(amounts):
    reply = extracted(BILL, rows_of("amount"), answer("amount", **amounts))
    assert list(reply.review) == ["/items"] and "add up to" in reply.review["/items"]


def test_a_list_of_payments_need_not_add_up():
    reply = extracted("Rent 500.00\nPower 80.00", rows_of("amount"), answer("amount", Rent="500.00", Power="80.00"))
    assert reply.review == {}


def test_totals_that_add_up_need_no_confidence():
    with LLM(Measured([answer("amount", Twine="6.40", Trowel="11.25")], probability=0.1)) as llm:
        assert list(llm.extract(BILL, schema=rows_of("amount")).review) == ["/items/0/name", "/items/1/name"]


def test_only_a_schema_with_rows_is_shown_an_example_with_rows():
    model = Scripted([{"items": []}, {"shop": None}])
    with LLM(model) as llm:
        llm.extract(BILL, schema=rows_of("amount"))
        llm.extract(BILL, schema=record_of(shop={"type": "string"}))
    assert ["goods (a list)" in prompt_of(request) for request in model.requests] == [True, False]
