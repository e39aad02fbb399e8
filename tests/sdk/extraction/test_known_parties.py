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
