"""A tax, a discount, a due date and the like are chosen by their printed labels, and are absent where none fits."""

import re
from dataclasses import replace

import pytest

from tests.sdk.extraction.scripts import Answering, Measured, prompt_of, record_of
from treadle import LLM
from treadle.extraction.schema.roles import purpose_of

AMOUNT, DATE = {"type": ["number", "null"]}, {"type": ["string", "null"], "format": "date"}
MEANINGS = {
    "total with": "total",
    "sales tax|vat|mwst|^tax$|消費税": "tax",
    "cash": "payment",
    "tip": "tip",
    "rebate": "discount",
    "postage": "shipping",
    "net": "subtotal",
    "total": "total",
    "due|pay by|early": "due",
    "issued|^date": "issue",
    "shipped": "delivery",
}


class Labelling(Answering):
    """Fills in the form with a fixed answer, and knows the labels in MEANINGS. It is unsure of those with a "?"."""

    def __init__(self, form, meanings=MEANINGS):
        super().__init__(lambda *_: form, probability=0.99)
        self._meanings, self.labels = meanings, []

    def submit(self, request):
        if not (found := re.search('The label: "(.*)"', prompt_of(request))):
            if "<document>" not in request.turns[-1].parts[-1]:
                return Measured(["copied"]).submit(request)
            return super().submit(request)
        self.labels.append(label := found[1])
        meaning = next((name for words, name in self._meanings.items() if re.search(words, label.lower())), "other")
        return Measured([meaning], 0.5 if "?" in label else 0.99).submit(request)


def extracted(document, key, answer, schema=None):
    schema = schema or (DATE if "date" in key else AMOUNT)
    record = LLM(Labelling({key: answer})).extract(f"Mill Shop\n{document}", schema=record_of(**{key: schema}))
    return record.parsed[key], record.review.get(f"/{key}", "")


@pytest.mark.parametrize(
    ("document", "key", "answer", "expected"),
    [
        ("Net | 10.00\nVAT 20% | 2.00", "tax", "2.00", 2.0),
        ("Net | 10.00\nVAT 20% | 2.00", "tax", "20%", 2.0),
        ("Net | 10.00\nVAT 20% | 2.00", "tax", "10.00", 2.0),
        ("Net | 10.00\nVAT 20% | 2.00", "tax", None, 2.0),
        ("Total with VAT 20% | 12.00\nVAT 20% | 10.00 | 2.00", "vat_amount", "12.00", 2.0),
        ("MwSt 19% | 1,90 | 10,00 | 11,90", "tax", "1,90", 1.9),
        ("VAT 20.00 (20% of 100.00)", "tax", "20.00", 20.0),
        ("Total 120.00 (20.00 VAT)", "tax", "20.00", 20.0),
        ("The total includes 20.00 VAT", "tax", "20.00", 20.0),
        ("Net | 10.00\nPostage 5\nTotal | 15.00", "shipping", "5", 5),
        ("VAT No. 123456789\nTotal 500", "tax", None, None),
        ("25/04/2024 is when it is due.", "due_date", "25/04/2024", "2024-04-25"),
        ("Due date\n\n25/04/2024", "due_date", "25/04/2024", "2024-04-25"),
        ("Net | Tax\n10.00 | 2.00", "tax", "2.00", 2.0),
        ("Net 10.00 VAT 2.00 Postage 3.00", "tax", "10.00", 2.0),
        ("MwSt 7% | 0,70\nMwSt 19% | 1,90\nSumme MwSt | 2,60", "tax", "0,70", 2.6),
        ("VAT | 1.50\nSales tax | 0.00", "tax", None, 1.5),
        ("小計 1000\n消費税 10% 100", "tax", "10%", 100),
        ("Rebate | -3.00\nPaid 9.00 after a rebate of 3.00", "discount", "3.00", 3.0),
        ("Total | 12.00\nCash | 20.00", "shipping", "12.00", None),
        ("Total | 12.00\nCash | 20.00", "tip", None, None),
        ("Date: 25/04/2024", "due_date", "25/04/2024", None),
        ("25/04/2024 12:01", "delivery_date", "25/04/2024", None),
        ("08:25PM | TL04 | 25/04/2024", "due_date", "25/04/2024", None),
        ("Date: 25/04/2024 | Pay by: 25/05/2024", "due_date", "25/04/2024", "2024-05-25"),
        ("Issued | Due\n25/04/2024 | 25/05/2024", "due_date", "25/05/2024", "2024-05-25"),
        ("Due 25/05/2024, or early by 30/04/2024", "due_date", "25/05/2024", "2024-05-25"),
    ],
)
def test_the_label_decides(document, key, answer, expected):
    assert extracted(document, key, answer) == (expected, "")


@pytest.mark.parametrize(
    ("document", "key", "answer", "expected", "reason"),
    [
        ("Tip: | 3.78\nTotal | 29.01", "tax", "3.78", None, '"Tip: 3.78", which seems to be something else'),
        ("Rebate 10%\nTotal | 9.00\nCash | 9.00", "discount", "10%", None, "seems to be something else"),
        ("Total? | 2.00\nCash | 20.00", "tax", "2.00", None, "seems to be something else"),
        ("Shipped 25/04/2024\nDate 26/04/2024", "due_date", "25/04/2024", None, "seems to be something else"),
        ("Do send it before 25/04/2024", "due_date", "25/04/2024", "2024-04-25", "seems to be something else"),
        ("VAT 7% | 0.70\nVAT 19% | 1.90", "tax", "0.70", 0.7, 'it may be "VAT 7% 0.70" or "VAT 19% 1.90"'),
        ("Net | 10.00\nVAT? | 2.00", "tax", None, 2.0, 'unsure whether "VAT? 2.00" gives this'),
        ("VAT | 2.00\nRebate | 2.00", "discount", None, 2.0, "unsure whether"),
        ("Net? | 10.00\nVAT | 2.00", "tax", "10.00", 2.0, 'it may be "VAT 2.00" or "Net? 10.00"'),
        ("VAT 20% | 10.00 | 2.00", "tax", "10.00", 2.0, "it may be"),
        ("Total | 150.00 | 30.00", "tax", "30.00", None, "seems to be something else"),
        ("Net | 24.00\nVAT | 1 20\nTotal | 25.20", "tax", "20", None, "seems to be something else"),
        ("Tip 0.00\nSuggested tip 18.00", "tip", "0.00", 0.0, "it may be"),
        ("Rebate 1.00\nRebate 2.00\nRebate 3.00", "discount", "1.00", 1.0, "it may be"),
        ("Net 100.00\nState VAT 9.00\nCentral VAT 9.00\nTotal 118.00", "tax", "9.00", 9.0, "one of two equal parts"),
        ("Date 03/04/2024\nDue 05/06/2024", "due_date", None, "2024-06-05", "may be 5 June or 6 May"),
    ],
)
def test_what_the_labels_leave_open_is_flagged(document, key, answer, expected, reason):
    value, reasons = extracted(document, key, answer)
    assert value == expected and reason in reasons


def test_a_required_value_that_is_absent_is_a_flagged_placeholder():
    value, reasons = extracted("Total | 12.00\nCash | 20.00", "tax", "12.00", {"type": "number"})
    assert value == 0 and "only a placeholder" in reasons


def test_a_word_that_the_schema_allows_stays():
    schema = {"anyOf": [{"type": "number"}, {"enum": ["free"]}]}
    assert extracted("Postage free\nTotal | 12.00", "shipping", "free", schema) == ("free", "")


def test_a_value_that_is_not_printed_is_flagged_and_not_replaced():
    value, reasons = extracted("VAT | 12.50\nCash | 20.00", "tax", "19.00")
    assert value is None and "was not found in the document" in reasons


@pytest.mark.parametrize(("line", "expected", "is_flagged"), [("VAT | 7.00", 7.0, False), ("Levy | 7.00", None, True)])
def test_the_labels_of_the_whole_decide_in_a_long_document(line, expected, is_flagged):
    prose = "The parties agree to all of this.\n" * 400
    model = Labelling(None)
    model._answer = lambda document, _: {"tax": "7.00" if line in document else None}
    model.info = replace(model.info, max_context=2048)
    record = LLM(model).extract(f"Total | 100.00\n{prose}{line}\n{prose}", schema=record_of(tax=AMOUNT))
    assert len(model.requests) > 3 and (record.parsed["tax"], "/tax" in record.review) == (expected, is_flagged)


def test_a_model_that_misreads_plain_labels_does_not_decide_by_them():
    model = Labelling({"tax": "2.00"}, {"": "tax"})
    record = LLM(model).extract("Shop\nVAT | 2.00\nCash | 20.00", schema=record_of(tax=AMOUNT))
    assert (record.parsed, record.review, model.labels) == ({"tax": 2.0}, {}, ["Sales tax", "Cash"])


def test_each_label_is_asked_about_once_and_only_so_many():
    rows = "".join(f"Part {number} | {number}.50\n" for number in range(100))
    model = Labelling({"tax": None, "tip": None})
    record = LLM(model).extract(f"{rows}VAT | 2.00", schema=record_of(tax=AMOUNT, tip=AMOUNT))
    assert record.parsed == {"tax": 2.0, "tip": None} and record.sources["/tax"][0].text == "2.00"
    assert len(model.labels) == len(set(model.labels)) == 2 + 48


@pytest.mark.parametrize(
    ("name", "description", "kind", "purpose"),
    [
        ("totalTax", "", "number", "tax"),
        ("sales_tax", "The amount, not the rate", "number", "tax"),
        ("delivery_fee", "", "number", "shipping"),
        ("delivery_date", "", "date", "delivery"),
        ("payment.due_date", "", "date", "due"),
        ("tax_rate", "", "number", None),
        ("tax", "In percent", "number", None),
        ("tax", "VAT at 7%", "number", None),
        ("tax_2", "", "number", None),
        ("vat%", "", "number", None),
        ("shipping.total", "", "number", None),
        ("tax", "The tax withheld at source", "number", None),
        ("state_tax", "", "number", None),
        ("total_with_tax", "", "number", None),
        ("total", "", "number", None),
        ("amount_due", "", "number", None),
        ("tax", "", "text", None),
    ],
)
def test_which_fields_have_a_purpose(name, description, kind, purpose):
    assert purpose_of(name, description, kind) == purpose
