"""A correction of a name, an address or a date holds for the same firm's next document, whatever the model answers."""

import pytest

from tests.sdk.extraction.scripts import Answering, record_of
from treadle import LLM

TEXT = {"type": "string"}
SCHEMA = record_of(seller=TEXT, address=TEXT, day={"type": "string", "format": "date"}, method=TEXT)
ADDRESS = "14 Tannery Lane, Wexford"
LABEL = {"seller": "Marigold Holdings Ltd", "address": ADDRESS, "day": "2024-04-03", "method": "Cash"}


def receipt(day="03/04/2024", owner="Marigold Holdings Ltd", address=ADDRESS):
    body = f"Thank you for your visit, and please keep this receipt\nDate {day}\nPaid by Cash or Card\nTotal 80.90"
    return f"Corner Bakery\n{owner}\n{address}\n{body}"


def extract(document, examples, schema=SCHEMA, **answer):
    answer = {"seller": "Corner Bakery", "address": ADDRESS, "day": "05/06/2024", "method": "Card"} | answer
    options = {"locale": answer.pop("locale", None), "examples": examples}
    return LLM(Answering(lambda document, question: answer)).extract(document, schema=schema, **options)


def test_a_corrected_name_is_taken_with_its_source_and_needs_no_review():
    before = extract(receipt("05/06/2024"), [])
    assert before.data["seller"] == "Corner Bakery" and {"/seller", "/day"} <= before.review.keys()
    after = extract(receipt("05/06/2024"), [(receipt(), LABEL)])
    assert after.data["seller"] == after.sources["/seller"][0].text == "Marigold Holdings Ltd"
    assert after.review == {}
    assert after.data["method"] == "Card"  # both are printed on every receipt, but the choice is each one's own


def test_a_corrected_misreading_is_corrected_again():
    misread = "Marigo1d Holdings Ltd"
    reply = extract(receipt("05/06/2024", misread), [(receipt(owner=misread), LABEL)], seller=misread)
    assert (reply.data["seller"], reply.sources["/seller"][0].text) == ("Marigold Holdings Ltd", misread)


@pytest.mark.parametrize("address", ["15 Tannery Lane, Wexford", ADDRESS + ", Unit 7"])
def test_an_address_that_has_changed_is_not_put_back(address):
    reply = extract(receipt("05/06/2024", address=address), [(receipt(), LABEL)], address=address)
    assert reply.data["address"] == address


def test_a_known_seller_that_is_now_the_buyer_is_not_taken():
    def invoice(seller, buyer):
        return f"{seller}\nInvoice\nBill to:\n{buyer}\nPayment is due within thirty days of the date of this invoice"

    example = (invoice("Kestrel Hardware", "Juniper Books"), {"seller": "Kestrel Hardware"})
    model = Answering(lambda document, question: {"seller": "Juniper Books"})
    document = invoice("Juniper Books", "Kestrel Hardware")
    assert LLM(model).extract(document, schema=record_of(seller=TEXT), examples=[example]).data == {
        "seller": "Juniper Books"
    }


def test_labels_that_disagree_or_break_the_schema_correct_nothing():
    examples = [(receipt(), LABEL), (receipt(), LABEL | {"seller": "Corner Bakery", "day": "2024-03-04"})]
    reply = extract(receipt("05/06/2024"), examples)
    assert reply.data["seller"] == "Corner Bakery" and {"/seller", "/day"} <= reply.review.keys()
    short = record_of(**SCHEMA["properties"] | {"seller": TEXT | {"maxLength": 15}})
    assert extract(receipt("05/06/2024"), examples[:1], short).data["seller"] == "Corner Bakery"


@pytest.mark.parametrize(("labelled", "expected"), [("2024-04-03", "2024-06-05"), ("2024-03-04", "2024-05-06")])
def test_a_firms_labelled_date_settles_its_order_of_day_and_month(labelled, expected):
    examples = [(receipt(), LABEL | {"day": labelled})]
    reply = extract(receipt("05/06/2024"), examples)
    assert reply.data["day"] == expected and "/day" not in reply.review
    assert extract(receipt("05/06/2024"), examples, locale="en-US").data["day"] == "2024-05-06"
    other_firm = receipt("05/06/2024", "Quayside Fish Ltd", "2 Harbour Road, Arklow")
    assert "/day" in extract(other_firm, examples).review


def invoice(parties):
    head = "Kestrel Hardware Limited, importers of tools\nRegistered in Ireland since the year of its founding"
    terms = "Payment is due within thirty days of the date of this invoice. Goods remain our property until then"
    return f"{head}\nTax invoice, to be kept for your records\n{parties}\n{terms}, and may not be returned."


def corrected(example, label, document, answer, **keywords):
    schema = record_of(**{key: {"type": ["string", "null"]} for key in label}) | keywords
    model = Answering(lambda document, question: answer)
    return LLM(model).extract(document, schema=schema, examples=[(example, label)])


@pytest.mark.parametrize(
    ("layout", "keys", "values"),
    [
        ("Sold by: {}\nSold to: {}", ("seller", "buyer"), ("Oak Ltd", "Juniper Books")),
        ("Seller | Buyer\n{} | {}", ("seller", "buyer"), ("Oak Ltd", "Juniper Books")),
        ("Bill to:\n{}\nShip to:\n{}", ("billing_address", "shipping_address"), ("1 Mill Road", "7 Quay Street")),
        ("Billing address: {}\nShipping address: {}", ("billing_address", "shipping_address"), ("1 Quay", "7 Quay")),
    ],
)
def test_values_that_have_changed_places_are_not_swapped_back(layout, keys, values):
    example, label = invoice(layout.format(*values)), dict(zip(keys, values, strict=True))
    swapped = dict(zip(keys, reversed(values), strict=True))
    assert corrected(example, label, invoice(layout.format(*swapped.values())), swapped).data == swapped
    assert corrected(example, label, example, swapped).data == label


def test_a_branch_is_not_taken_from_the_list_of_branches():
    branches = invoice("Visit us at 1 Mill Road, Arklow and at 7 Quay Street, Wexford")
    example, document = (f"Corner Bakery\n{it}\n{branches}" for it in ("1 Mill Road, Arklow", "7 Quay Street, Wexford"))
    answer = {"address": "7 Quay Street, Wexford"}
    assert corrected(example, {"address": "1 Mill Road, Arklow"}, document, answer).data == answer


@pytest.mark.parametrize(
    "parties",
    [
        "Bill to: 1 Mill Road\nShip to: 7 Quay Street",
        "Bill to: 1 Mill Road\nShip to: Unit 7, 1 Mill Road",
        "Bill to: 1 Mill Road\nShip to: 1 Mill Road, Unit 7",
    ],
)
def test_a_missing_address_is_not_filled_in_where_another_is_printed(parties):
    example = invoice("Bill to: 1 Mill Road\nShip to: 1 Mill Road")
    label, answer = {"shipping_address": "1 Mill Road"}, {"shipping_address": None}
    assert corrected(example, label, invoice(parties), answer).data == answer
    assert corrected(example, label, example, answer).data == label


def test_misread_words_beside_a_name_do_not_stop_its_correction():
    document = receipt("05/06/2024", address="14 Tanncry Lane. Wexfrd")
    assert extract(document, [(receipt(), LABEL)]).data["seller"] == LABEL["seller"]


def test_a_label_that_would_break_a_condition_between_fields_is_not_taken():
    label, answer = {"seller": LABEL["seller"], "method": "Cash"}, {"seller": "Corner Bakery", "method": "Card"}
    condition = {
        "if": {"properties": {"method": {"const": "Card"}}},
        "then": {"properties": {"seller": {"maxLength": 15}}},
    }
    assert corrected(receipt(), label, receipt("05/06/2024"), answer, **condition).data == answer


def test_a_date_that_may_begin_with_its_year_settles_no_order():
    examples = [(receipt("24/03/24"), LABEL | {"day": "2024-03-24"})]
    assert "/day" in extract(receipt("05/06/07"), examples, day="05/06/07").review


def test_values_that_differ_between_the_parts_of_a_long_document_stay_flagged():
    first, second = (invoice(f"Sold to: {buyer}") for buyer in ("Juniper Books", "Oak Ltd"))
    rows = "\n".join(f"Hinge, size {size}" for size in range(1500))

    def answer(document, question):
        return {"buyer": next((name for name in ("Juniper Books", "Oak Ltd") if name in document), None)}

    options = {"schema": record_of(buyer=TEXT), "examples": [(first, {"buyer": "Juniper Books"})]}
    reply = LLM(Answering(answer, max_context=4096)).extract(f"{first}\n{rows}\n{second}", **options)
    assert "different values" in reply.review["/buyer"]
