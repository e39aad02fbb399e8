"""A VAT number, an order's number and a customer's number are checked by their printed labels."""

import pytest

from tests.sdk.extraction.checks.test_purposes import Labelling
from tests.sdk.extraction.scripts import record_of
from treadle import LLM
from treadle.extraction.schema.roles import purpose_of

CODE = {"type": ["string", "null"]}
MEANINGS = {
    r"vat|\bust|mwst": "vat",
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
        ("Buyer\nNumber: | K2020", "customer_number", "K2020"),
        ("VAT DE123456789\nVAT DE234567890", "buyer_vat_id", "DE234567890"),
        ("Invoice 7001\n\nPO-4455", "order_number", "PO-4455"),
        ("CHE-123.456.789 MWST", "vat_number", "CHE-123.456.789"),
        ("Invoice type | Order No\nTax invoice | 5500", "order_number", "5500"),
        ("Ref: ab-4455\nOrder: ab-4455", "order_number", "ab-4455"),
        ("Invoice 7001", "order_number", None),
        ("Order total ¥1,500\nOrder total 150.000", "order_number", None),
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
        "NL 123456789 B01",
        "123456789 RT0001",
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
        ("Invoice 7001 | Order PO-445 of 25/04/2024", "purchase_order", "7001", "PO-445", "it may be"),
        ("Invoice 7001 Order ord_5500 25/04/2024", "order_number", "7001", "ord_5500", "it may be"),
        ("Order 5500\nInvoice 7001", "order_number", "7001", "5500", "it may be"),
        ("注文番号：5500", "order_number", None, None, 'gave nothing, but it may be "注文番号：5500"'),
        (
            "GLN 4000\nVAT 201/113/409\nUSt DE222333",
            "vat_id",
            "4000",
            "DE222333",
            '"USt DE222333" or "VAT 201/113/409"',
        ),
        ("GLN 4000\nVAT DE111222\nVAT DE222333", "buyer_vat_id", "4000", "DE222333", "it may be"),
        ("Invoice 7001", "order_number", "7001", None, '"Invoice 7001", which seems to be something else'),
        ("Customer: Acme Ltd", "customer_id", "Acme Ltd", "Acme Ltd", "seems to be something else"),
        ("Customer: Acme Ltd\nCustomer no. 5500", "customer_id", "Acme Ltd", "5500", "it may be"),
        ("Tel: 0113 496000", "customer_id", "0113 496000", None, "seems to be something else"),
        ("(5583085-K)", "customer_number", "5583085-K", "5583085-K", "seems to be something else"),
        ("VAT DE123456789", "customer_vat_number", "DE123456789", "DE123456789", "may be the seller's"),
        ("Order 5500", "order_number", "9999", None, "not found in the document"),
    ],
)
def test_what_is_changed_or_in_doubt_is_flagged(document, key, answer, expected, reason):
    value, reasons = extracted(document, key, answer)
    assert value == expected and reason in reasons


def test_a_value_with_no_label_is_dropped_if_the_model_is_unsure_too():
    value, reason = extracted("(5583085-K)", "customer_number", "5583085-K", probability=0.6)
    assert value is None and "seems to be something else" in reason


def test_a_fitting_label_takes_no_flag_away():
    value, reason = extracted("Customer: Acme, 1200 Main St", "customer_id", "1200", probability=0.6)
    assert value == "1200" and "unsure" in reason


def test_an_object_whose_only_value_is_dropped_gets_its_flag():
    schema = record_of(order={"anyOf": [record_of(id={"type": "string"}), {"type": "null"}]})
    record = LLM(Labelling({"order": {"id": "7001"}}, MEANINGS)).extract("Invoice 7001", schema=schema)
    assert record.parsed == {"order": None}
    assert record.review["/order"] == 'the model gave "Invoice 7001", which seems to be something else'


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
