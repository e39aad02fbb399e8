"""A list of line items that does not add up is corrected by the rows that the bill prints."""

import re

import pytest

from tests.sdk.extraction.scripts import Answering, Measured, prompt_of, record_of
from treadle import LLM

RIGHT = [("Twine", 6.4), ("Trowel", 11.25), ("Seeds", 4.5)]
SUMS = "\nSubtotal | 22.15\nPostage | 3.00\nTotal | 25.15\nCash | 30.00"
ONE_LINE = "Item | Qty | Price | Amount\nTwine | 2 | 3.20 | 6.40\nTrowel | 1 | 11.25 | 11.25\nSeeds | 3 | 1.50 | 4.50"
NAMES_BELOW = "4011 | 2 | 3.20 | 6.40\nTwine\n4012 | 1 | 11.25 | 11.25\nTrowel\n4013 | 3 | 1.50 | 4.50\nSeeds"
NAMES_ABOVE = "Twine\n2 x 3.20 | 6.40\nTrowel\n1 x 11.25 | 11.25\nSeeds\n3 x 1.50 | 4.50"
NO_PRICES = "Twine 6.40\nTrowel 11.25\nSeeds 4.50"


class Clerk(Answering):
    """Gives a fixed list for the whole document, and the name that it is shown for a row."""

    def __init__(self, items, sums="total|cash|postage|payment", name="Twine|Trowel|Seeds"):
        def answer(document, question):
            if "Mill Shop" in document:
                return {"items": [{"name": name, "amount": amount and f"{amount:.2f}"} for name, amount in items]}
            self.rows.append(document)
            if "(a list)" not in question:
                return {"items.name": re.search("Twine|Trowel|Seeds", document)[0]}
            found = re.search(name, document)
            return {"items": [{"name": found[0], "amount": None}] if found else []}

        super().__init__(answer, probability=0.99)
        self.rows, self._sums = [], sums

    def submit(self, request):
        if label := re.search('The label: "(.*)"', prompt_of(request)):
            meaning = "payment" if re.match("Cash|Payment", label[1]) else "total"
            return Measured([meaning if re.search(self._sums, label[1].lower()) else "other"]).submit(request)
        return super().submit(request)


def extracted(document, model, items_keywords=None, **options):
    row = record_of(name={"type": "string"}, amount={"type": "number"})
    schema = record_of(items={"type": "array", "items": row, **(items_keywords or {})})
    reply = LLM(model).extract(f"Mill Shop\n{document}", schema=schema, **options)
    return [(item["name"], item["amount"]) for item in reply.data["items"]], reply


@pytest.mark.parametrize("table", [ONE_LINE, NAMES_BELOW, NAMES_ABOVE])
@pytest.mark.parametrize(
    "given",
    [
        RIGHT[:2],
        [RIGHT[0], ("Trowel", 4.5)],
        [("Twine", 11.25), ("Trowel", 4.5), ("Seeds", 4.5)],
        [*RIGHT, ("Postage", 3), ("Cash", 30)],
        [*RIGHT, *RIGHT, *RIGHT],
        [("Twine", None), ("Trowel", None), RIGHT[2]],
    ],
)
def test_the_printed_rows_replace_a_list_that_does_not_add_up(table, given):
    items, reply = extracted(table + SUMS, Clerk(given))
    assert (items, reply.review) == (RIGHT, {})
    assert [reply.sources[f"/items/{index}/amount"][0].text for index in range(3)] == ["6.40", "11.25", "4.50"]


def test_only_wrong_rows_are_read_again_and_each_under_the_heading():
    extracted(ONE_LINE + SUMS, model := Clerk([RIGHT[0], RIGHT[2]]))
    assert model.rows == ["Item | Qty | Price | Amount\nTrowel | 1 | 11.25 | 11.25"]


@pytest.mark.parametrize("row", ["Twine | 2 | 3.20", "Trowel | 1 | 11.25", "Seeds | 3 | 1.50"])
def test_a_row_whose_price_is_misread_still_counts(row):
    assert extracted(ONE_LINE.replace(row, row[:-2] + "77") + SUMS, Clerk(RIGHT[:2]))[0] == RIGHT


def test_a_list_that_adds_up_with_other_charges_stays():
    items, reply = extracted(ONE_LINE + SUMS, Clerk(given := [*RIGHT, ("Postage", 3)]))
    assert (items, reply.review) == (given, {})


@pytest.mark.parametrize(
    ("keywords", "options"),
    [({"description": "Only the tools"}, {}), ({}, {"prompt": "Nur Werkzeug."}), ({"maxItems": 2}, {})],
)
def test_no_row_is_added_to_a_list_that_may_be_meant_to_have_some(keywords, options):
    items, reply = extracted(ONE_LINE + SUMS, Clerk(RIGHT[:2]), keywords, **options)
    assert items == RIGHT[:2] and "add up to" in reply.review["/items"]


def test_rows_that_do_not_add_up_themselves_replace_nothing():
    items, reply = extracted(ONE_LINE + "\nTotal | 20.00", Clerk(RIGHT[:2]))
    assert items == RIGHT[:2] and "add up to" in reply.review["/items"]


def test_the_sum_of_one_tax_rate_replaces_nothing():
    document = "Twine 2 x 3.20 6.40 A\nTrowel 11.25 B\nSeeds 4.50 B\nRake 9.10 B\nTotal 31.25\nA 20% 6.40"
    items, reply = extracted(document, Clerk(RIGHT))
    assert items == RIGHT and "/items" in reply.review


@pytest.mark.parametrize("document", ["Labour 80.00\n" + ONE_LINE + SUMS, ONE_LINE + SUMS + "\nLabour 80.00"])
def test_an_item_from_outside_the_table_stays_with_a_flag(document):
    items, reply = extracted(document, Clerk([*RIGHT[:2], ("Labour", 80)]))
    assert sorted(items) == sorted([*RIGHT, ("Labour", 80)])
    assert "'Labour' is no row of the printed sum" in reply.review["/items"]


def test_a_list_of_something_else_is_not_made_the_table():
    document, taxes = (
        ONE_LINE + SUMS + "\nGST | 0.88\nPST | 1.24\nQST | 0.31",
        [("GST", 0.88), ("PST", 1.24), ("QST", 0.31)],
    )
    assert extracted(document, Clerk(taxes), {"description": "The taxes"})[0] == taxes


def test_amounts_from_a_later_column_stay():
    document = "Twine | 2 | 3.20 | 6.40 | 7.68\nTrowel | 1 | 11.25 | 11.25 | 13.50\nNet | 17.65"
    assert extracted(document, Clerk(gross := [("Twine", 7.68), ("Trowel", 13.5)]))[0] == gross


@pytest.mark.parametrize("name", ["WD-40", "RTX 4090", "1664"])
def test_a_name_like_a_code_is_not_replaced_by_its_own_line(name):
    assert extracted(f"{name} | 2 | pcs | 3.20 | 6.40\nTotal | 6.40", Clerk([(name, 6.4)]))[0] == [(name, 6.4)]


def test_a_value_from_above_the_table_stays_and_its_lack_is_flagged():
    def answer(document, _):
        rows = (
            [("Twine", "6.40", "PO-77"), ("Trowel", "11.25", "PO-77")]
            if "PO" in document
            else [("Seeds", "4.50", None)]
        )
        return {"items": [dict(zip(["name", "amount", "order"], row, strict=True)) for row in rows]}

    row = record_of(name={"type": "string"}, amount={"type": "number"}, order={"type": ["string", "null"]})
    schema = record_of(items={"type": "array", "items": row})
    reply = LLM(Answering(answer, probability=0.99)).extract(f"Order PO-77\n{ONE_LINE}{SUMS}", schema=schema)
    assert [item["order"] for item in reply.data["items"]] == ["PO-77", "PO-77", None]
    assert list(reply.review) == ["/items/2/order"]


def test_a_statement_keeps_a_payment_that_equals_its_charges():
    given = [("Hosting", 20), ("Payment received", 20)]
    assert extracted("Hosting 20.00\nPayment received 20.00\nBalance 100.00", Clerk(given))[0] == given


def test_the_list_stays_if_the_model_gives_nothing_for_a_row():
    items, reply = extracted(ONE_LINE + SUMS, Clerk(RIGHT[:2], name="Rake"))
    assert items == RIGHT[:2] and "add up to" in reply.review["/items"]


def test_a_code_gives_way_to_the_words_of_its_row():
    items, reply = extracted(NAMES_BELOW + SUMS, Clerk([("4011", 6.4), *RIGHT[1:]]))
    assert (items, reply.review, reply.sources["/items/0/name"][0].text) == (RIGHT, {}, "Twine")


def test_a_code_for_a_name_is_flagged_where_no_rows_are_found():
    _, reply = extracted("4011 6.40\nTwine\nTotal 6.40", Clerk([("4011", 6.4)]))
    assert "looks like a code" in reply.review["/items/0/name"]


def test_sums_and_payments_at_the_end_are_removed_if_the_rest_adds_up():
    given = [*RIGHT, ("Subtotal", 22.15), ("Total", 25.15), ("Cash", 30)]
    items, reply = extracted(NO_PRICES + SUMS, Clerk(given))
    assert (items, reply.review) == (RIGHT, {})
    assert extracted(NO_PRICES + SUMS, Clerk(given, sums="."))[0] == given  # a model that calls anything a sum


def test_they_stay_with_a_flag_if_it_does_not():
    items, reply = extracted(NO_PRICES + SUMS, Clerk(given := [*RIGHT[:2], ("Cash", 30)]))
    assert items == given and "from 'Cash' on seem to be sums or payments" in reply.review["/items"]


def test_no_repeated_row_is_added_to_a_list_of_unique_items():
    document = ONE_LINE + "\nSeeds | 3 | 1.50 | 4.50\nTotal | 26.65"
    assert extracted(document, Clerk(RIGHT))[0] == [*RIGHT, RIGHT[2]]
    items, reply = extracted(document, Clerk(RIGHT), {"uniqueItems": True})
    assert items == RIGHT and "/items" in reply.review
