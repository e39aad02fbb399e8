"""Values are taken from what is printed, under every kind of schema, and what is not printed is flagged."""

import enum
from datetime import date, datetime, time
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from tests.sdk.extraction.scripts import extracted, record_of

TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}


def one(annotation, document, answer, name="value", **options):
    return extracted(document, create_model("Form", **{name: (annotation, ...)}), {name: answer}, **options)


@pytest.mark.parametrize(
    ("annotation", "printed", "answer", "value"),
    [
        (date, "27/11/24", "27/11/24", date(2024, 11, 27)),
        (date, "27/11/24", "2024-11-27", date(2024, 11, 27)),
        (date, "5. März 2023", "5. März 2023", date(2023, 3, 5)),
        (time, "15:42", "15:42", time(15, 42)),
        (datetime, "27/11/24 15:42", "27/11/24 15:42", datetime(2024, 11, 27, 15, 42)),
        (datetime, "27/11/24 15:42", "2024-11-27T15:42:00", datetime(2024, 11, 27, 15, 42)),
        (Decimal, "1.234,56 €", "1.234,56 €", Decimal("1234.56")),
        (Decimal, "1.234,56 €", "1234.56", Decimal("1234.56")),
        (Decimal, "₹12,34,567.89", "12,34,567.89", Decimal("1234567.89")),
        (Decimal, "-12.50", "-12.50", Decimal("-12.5")),
        (Decimal, "12.50-", "12.50-", Decimal("-12.5")),
        (Decimal, "12.50-", "12.50", Decimal("-12.5")),
        (Decimal, "1,234,567,890,123,456.78", "1,234,567,890,123,456.78", Decimal("1234567890123456.78")),
        (float, "1,234.50", "1,234.50", 1234.5),
        (int, "12.00", "12.00", 12),
        (int | Literal["unlimited"], "unlimited", "unlimited", "unlimited"),
        (str, "ACME Supplies", "Acme supplies", "ACME Supplies"),
    ],
)
def test_a_printed_value_is_exact(annotation, printed, answer, value):
    reply = one(annotation, f"Note\nValue: {printed}\nThank you", answer)
    assert (reply.parsed.value, reply.review) == (value, {})
    assert " ".join(source.text for source in reply.sources["/value"]) == printed


def test_a_date_that_could_be_two_days_is_flagged_until_the_locale_settles_it():
    reason = one(date, "Date 03/04/2024", "03/04/2024").review["/value"]
    assert "April" in reason and "March" in reason
    for locale, day in [("en-GB", date(2024, 4, 3)), ("en-US", date(2024, 3, 4))]:
        reply = one(date, "Date 03/04/2024", "03/04/2024", locale=locale)
        assert (reply.parsed.value, reply.review) == (day, {})


@pytest.mark.parametrize("answer", ["€", "EUR"])
def test_a_currency_is_its_iso_code(answer):
    reply = one(str, "Total 12,50 €", answer, name="currency")
    assert (reply.data, reply.review, reply.sources["/currency"][0].text) == ({"currency": "EUR"}, {}, "€")


def test_a_field_too_short_for_a_code_keeps_the_symbol():
    reply = extracted("Total 12,50 €", record_of(currency=TEXT | {"maxLength": 1}), {"currency": "€"})
    assert (reply.data, reply.review) == ({"currency": "€"}, {})


def test_a_chosen_currency_is_flagged_when_another_is_printed():
    assert one(Literal["EUR", "USD"], "Total 12,50 €", "EUR", name="currency").review == {}
    assert list(one(Literal["EUR", "USD"], "Total 12,50 €", "USD", name="currency").review) == ["/currency"]


def test_a_code_loses_its_spaces_for_a_pattern_and_a_name_does_not_for_a_length():
    schema = record_of(iban=TEXT | {"pattern": "^[A-Z0-9]+$"}, name=TEXT | {"maxLength": 8})
    reply = extracted("DE89 3704 0044\nA B Smith", schema, {"iban": "DE89 3704 0044", "name": "AB Smith"})
    assert reply.data["iban"] == "DE8937040044" and list(reply.review) == ["/name"]


@pytest.mark.parametrize("answer", [None, "", "N/A"])
@pytest.mark.parametrize("kind", [TEXT, NUMBER, DATE])
def test_an_absent_value_is_null_or_omitted_or_flagged(kind, answer):
    schema = record_of(shop=TEXT, nullable={"anyOf": [kind, {"type": "null"}]}, required=kind)
    schema["properties"]["optional"] = kind
    reply = extracted("Acme", schema, {"shop": "Acme"} | dict.fromkeys(["nullable", "required", "optional"], answer))
    assert reply.data["nullable"] is None and "optional" not in reply.data
    assert list(reply.review) == ["/required"] and list(reply.sources) == ["/shop"]


@pytest.mark.parametrize(("annotation", "answer"), [(str, "Globex"), (Decimal, "99.10"), (date, "1 May 2020")])
def test_an_invented_value_is_flagged(annotation, answer):
    for each in (annotation, annotation | None):
        reply = one(each, "Acme\nTotal 199.10 on 27/11/24", answer)
        assert "/value" in reply.review and reply.sources == {}
    assert reply.parsed.value is None


def test_a_value_outside_its_limits_is_flagged():
    assert "/value" in one(int, "Weight 2.5", "2.5").review
    assert "/n" in extracted("Count 500", record_of(n=NUMBER | {"maximum": 10}), {"n": "500"}).review


def test_a_record_with_no_value_is_flagged_as_a_whole():
    assert list(one(str | None, "Nothing here", None).review) == [""]


class Kind(enum.Enum):
    FOOD = "food"
    TOOLS = "tools"


class Party(BaseModel):
    name: str
    code: str = Field(pattern=r"^\d{4}$")


class Card(BaseModel):
    method: Literal["card"]
    expires: date
    holder: str | None = None


class Cash(BaseModel):
    method: Literal["cash"]
    given: Decimal


def test_nested_objects_lists_maps_and_enums():
    class Order(BaseModel):
        kind: Kind
        is_paid: bool
        seller: Party
        buyer: Party | None
        tags: list[str]
        taxes: dict[str, Decimal]

    answer = {"kind": "tools", "is_paid": True, "seller": {"name": "Acme", "code": "4411"}, "buyer": None}
    answer |= {"tags": ["urgent", "fragile"], "taxes": {"a/b": "1.200,50"}}
    reply = extracted("Acme 4411\nurgent, fragile\nTax a/b 1.200,50", Order, answer)
    assert reply.parsed == Order(**answer | {"taxes": {"a/b": Decimal("1200.5")}}) and reply.review == {}
    assert list(reply.sources) == ["/seller/name", "/seller/code", "/tags/0", "/tags/1", "/taxes/a~1b"]


@pytest.mark.parametrize(
    ("annotation", "answer", "value"),
    [
        (Card | Cash, {"method": "cash", "given": "1.200,50"}, Cash(method="cash", given=Decimal("1200.5"))),
        (Card | Cash, {"method": "card", "expires": "27/11/24"}, Card(method="card", expires=date(2024, 11, 27))),
        (Card | Cash | None, None, None),
        (list[Decimal] | Decimal | None, None, None),
        (list[Decimal] | Decimal, "1.200,50", Decimal("1200.5")),
        (list[Decimal] | Decimal, ["1.200,50"], [Decimal("1200.5")]),
    ],
)
def test_unions(annotation, answer, value):
    reply = one(annotation, "Given 1.200,50\nExpires 27/11/24", answer)
    assert reply.parsed.value == value and reply.review.keys() <= {""}


class Part(BaseModel):
    name: str
    kind: Kind
    price: Decimal
    parts: list["Part"] = []


@pytest.mark.parametrize("heading", ["tools", "TOOLS"])
def test_a_recursive_schema(heading):
    inner = {"name": "Spoke", "kind": "tools", "price": 7.5}
    answer = {"name": "Wheel", "kind": "tools", "price": "1234.56", "parts": [inner]}
    reply = extracted(f"{heading}\nWheel 1.234,56\nBolt 7,50", Part, answer)
    assert reply.parsed == Part(**answer) and list(reply.review) == ["/parts/0/name"]
    assert reply.sources["/price"][0].text == "1.234,56"


def test_blank_elements_are_dropped_and_pointers_follow():
    schema = {"type": "array", "items": record_of(name=TEXT, price=NUMBER)}
    reply = extracted("Twine 3.20", schema, [{"name": None, "price": None}, {"name": "Twine", "price": "9.99"}])
    assert reply.data == [{"name": "Twine", "price": 9.99}] and list(reply.review) == ["/0/price"]
