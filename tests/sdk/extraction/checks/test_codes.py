"""A VAT number, an order's number and a customer's number are checked by their printed labels."""

import pytest

from tests.sdk.extraction.checks.test_purposes import Labelling
from tests.sdk.extraction.scripts import record_of
from treadle import LLM
from treadle.extraction.schema.roles import purpose_of

CODE = {"type": ["string", "null"]}
MEANINGS = {
    "vat|ust|nip": "vat",
    "order|^po|注文": "order",
    "customer": "customer",
    "gln": "company",
    "invoice": "invoice",
    "tel": "phone",
}


def extracted(document, key, answer, schema=CODE, probability=0.99, meanings=MEANINGS):
    model = Labelling({key: answer}, meanings)
    model._probability = probability
    record = LLM(model).extract(f"Mill Shop\n\n{document}", schema=record_of(**{key: schema}))
    return record.parsed[key], record.review.get(f"/{key}", "")


@pytest.mark.parametrize(
    ("document", "key", "answer"),
    [
        ("GLN 4000001123452 VAT No. GB 123 4567 89", "vat_number", "GB 123 4567 89"),
        ("Invoice 7001\nYour order: A-17", "po_number", "A-17"),
        ("Invoice | Order\n7001 | 5500", "order_id", "5500"),
        ("Invoice 7001\nOrder\n5500", "order_number", "5500"),
        ("Ref 5500\nOrder 5500", "order_number", "5500"),
        ("Order: VERBAL", "order_number", "VERBAL"),
        ("Buyer\nNumber: | K2020", "customer_number", "K2020"),
        ("VAT DE123456789\nVAT DE234567890", "buyer_vat_id", "DE234567890"),
        ("Invoice 7001", "order_number", None),
        ("Order date 25/04/2024\nOrder total 125.00\nOrder total 1.250,00", "order_number", None),
        ("VAT 20% | 1,250.00\nVAT 1 250,00\nVAT 125", "vat_number", None),
        ("VAT DE123456789", "buyer_vat_id", None),
    ],
)
def test_an_answer_that_the_labels_allow_stays(document, key, answer):
    assert extracted(document, key, answer) == (answer, "")


@pytest.mark.parametrize(
    "code",
    [
        "DE123456789",
        "DE 123456789",
        "GB 123 4567 89",
        "CHE-123.456.789",
        "NL123456789B01",
        "29ABCDE1234F1Z5",
        "51 824 753 556",
    ],
)
def test_the_code_with_a_fitting_label_replaces_another(code):
    value, reason = extracted(f"GLN 4000001123452\nVAT ID: {code}, Leeds", "vat_number", "4000001123452")
    assert (value, reason) == (code, f'it may be "VAT ID: {code}" or "GLN 4000001123452"')


@pytest.mark.parametrize(
    ("document", "key", "answer", "expected", "reason"),
    [
        ("Invoice 7001 | Order PO-445 of 25/04/2024", "purchase_order", None, "PO-445", "unsure whether"),
        ("Invoice 7001 Order 5500 25/04/2024", "order_number", "7001", "5500", "it may be"),
        ("注文番号：5500", "order_number", None, "5500", "unsure whether"),
        ("Invoice 7001", "order_number", "7001", None, '"Invoice 7001", which seems to be something else'),
        ("Tel: 0113 496000", "customer_id", "0113 496000", None, "seems to be something else"),
        ("(5583085-K)", "customer_number", "5583085-K", None, "seems to be something else"),
        ("VAT DE123456789", "customer_vat_number", "DE123456789", "DE123456789", "may be the seller's"),
        ("Order 5500", "order_number", "9999", None, "not found in the document"),
    ],
)
def test_what_is_changed_or_in_doubt_is_flagged(document, key, answer, expected, reason):
    value, reasons = extracted(document, key, answer)
    assert value == expected and reason in reasons


def test_the_model_chooses_among_several_that_fit():
    model = Labelling(None, MEANINGS)
    model._answer = lambda _, question: {"line": "USt 222333"} if "Quote" in question else {"vat_id": "4000"}
    record = LLM(model).extract("GLN 4000\nVAT 111222\nUSt 222333", schema=record_of(vat_id=CODE))
    assert record.parsed == {"vat_id": "222333"} and record.sources["/vat_id"][0].text == "222333"
    assert record.review == {"/vat_id": 'it may be "VAT 111222" or "USt 222333" or "GLN 4000"'}


@pytest.mark.parametrize(
    ("document", "key", "is_flagged"),
    [("Order 5500", "order_id", False), ("Order 5500\nOrder 6600", "order_id", True), ("VAT 550066", "vat_id", True)],
)
def test_the_only_fitting_label_outweighs_low_confidence(document, key, is_flagged):
    answer = document.split()[1]
    value, reason = extracted(document, key, answer, probability=0.6)
    assert (value, bool(reason)) == (answer, is_flagged)


def test_a_code_that_breaks_the_pattern_replaces_nothing():
    schema = {"type": "string", "pattern": "^[A-Z][0-9]+$"}
    assert extracted("Ref K2020\nCustomer 5500", "customer_id", "K2020", schema) == ("K2020", "")


def test_a_required_code_that_is_absent_is_a_flagged_placeholder():
    value, reasons = extracted("Invoice 7001", "order_number", "7001", {"type": "string"})
    assert value == "" and "only a placeholder" in reasons


def test_a_model_that_misreads_plain_labels_changes_nothing():
    assert extracted("Invoice 7001", "order_number", "7001", meanings={"": "invoice"}) == ("7001", "")


@pytest.mark.parametrize(
    ("name", "description", "purpose"),
    [
        ("seller.vatId", "", "vat"),
        ("customer_tax_id", "", "vat"),
        ("gst_registration_number", "", "vat"),
        ("po_number", "The buyer's purchase order, as the invoice gives it", "order"),
        ("order.id", "", "order"),
        ("customer_no", "", "customer"),
        ("order_number", "The receipt number", None),
        ("customer_number", "Their phone number", None),
        ("tax_invoice_number", "", None),
        ("sales_order_number", "", None),
        ("tax_code", "", None),
        ("customer", "", None),
        ("number", "", None),
    ],
)
def test_which_codes_have_a_purpose(name, description, purpose):
    assert purpose_of(name, description, "text") == purpose
