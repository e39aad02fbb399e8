"""The example that shows a model where values begin and end. It depends on the schema alone, so it is cached."""

from typing import Any

from treadle.extraction.schema.fields import Field, ListField, ObjectField, UnionField

_DOCUMENT = """K-2291
HOLLOWAY GARDEN
SUPPLIES LTD (Reg 448120)
Unit 4, Ferry Road
Westmere WM3 8QT
(VAT 220 4418 07)
Tel 01632 960114
Ticket no. T-5521 of 17/09/21 15:42
Twine | 2 | 3.20 | 6.40
Trowel | 1 | 11.25 | 11.25
Subtotal | 17.65
Discount | 1.00
TOTAL | 16.65
CASH | 20.00
CHANGE | 3.35"""
_QUESTION = """Fields:
- shop
- location: where the shop is
- ticket: the ticket's number
- day
- amount: what the purchase cost
- loyalty_card: the customer's card number"""
_ANSWER = {
    "shop": "HOLLOWAY GARDEN SUPPLIES LTD",
    "location": "Unit 4, Ferry Road, Westmere WM3 8QT",
    "ticket": "T-5521",
    "day": "17/09/21",
    "amount": "16.65",
    "loyalty_card": None,
}

_TABLE_DOCUMENT = """HOLLOWAY GARDEN SUPPLIES LTD (Reg 448120)
Unit 4, Ferry Road
Westmere WM3 8QT
Ticket no. T-5521 of 17/09/21 15:42
Item | Qty | Price | Amount
JUTE TWINE 40M
R12 - 6/24
5012345678900 | 2 X 3.20 | 6.40 A
40771 | 1 | 11.25 | 11.25 A
HAND TROWEL, STEEL
3 | B-118 | Seed tray 24 cells | 4 pcs | 1.50 | 20% | 6.00
Items: 3
Subtotal | 23.65
Discount | 1.00
TOTAL | 22.65
CASH | 30.00
CHANGE | 7.35"""
_TABLE_QUESTION = """Fields:
- shop
- day
- goods (a list)
  - product: what was bought
  - amount: the row's total
- total
- loyalty_card: the customer's card number"""
_TABLE_ANSWER = {
    "shop": "HOLLOWAY GARDEN SUPPLIES LTD",
    "day": "17/09/21",
    "goods": [
        {"product": "JUTE TWINE 40M", "amount": "6.40"},
        {"product": "HAND TROWEL, STEEL", "amount": "11.25"},
        {"product": "Seed tray 24 cells", "amount": "6.00"},
    ],
    "total": "22.65",
    "loyalty_card": None,
}


def worked_example(root: Field | None) -> tuple[str, str, Any]:
    """A document, its question and the answer. It has a table's rows where the schema has a list of objects."""
    if _has_rows(root):
        return _TABLE_DOCUMENT, _TABLE_QUESTION, _TABLE_ANSWER
    return _DOCUMENT, _QUESTION, _ANSWER


def _has_rows(field: Field | None) -> bool:
    match field:
        case ListField():
            return isinstance(field.item, ObjectField | UnionField)
        case ObjectField():
            return any(map(_has_rows, field.properties.values()))
        case UnionField():
            return any(map(_has_rows, field.options))
    return False
