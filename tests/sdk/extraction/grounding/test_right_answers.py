"""A model's right answer stays whole and needs no person, however the document is written."""

import pytest

from tests.sdk.extraction.scripts import Measured, extracted, record_of
from treadle import LLM
from treadle.extraction.grounding import grounder as grounding
from treadle.extraction.grounding.text_search import TextSearch

TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}


def texts(document, **answer):
    return extracted(document, record_of(**dict.fromkeys(answer, TEXT)), answer)


def measured(document, key, answer, kind=NUMBER):
    with LLM(Measured([{key: answer}, "payment"])) as llm:
        return llm.extract(document, schema=record_of(**{key: kind}))


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("Studio 12345 Ltd", "Studio 12345 Ltd"),
        ("The 1234567 Harbour Company", "The 1234567 Harbour Company"),
        ("Mill Ltd (Co. No. 448120-K)", "Mill Ltd"),
        ("Mill Ltd 448120 K", "Mill Ltd"),
        ("Mill Ltd\nBranch: Westmere", "Mill Ltd"),
    ],
)
def test_a_name_keeps_a_number_inside_it_and_loses_one_after_it(printed, name):
    reply = texts(printed, company=printed)
    assert (reply.data, reply.review) == ({"company": name}, {})


@pytest.mark.parametrize(
    ("document", "answer", "value"),
    [
        ("ใบเสร็จร้านกาแฟดีสาขาสยาม", "ร้านกาแฟดี", "ร้านกาแฟดี"),
        ("ﾔﾏﾀﾞｼｮｳﾃﾝ ｶﾌﾞ", "ﾔﾏﾀﾞｼｮｳﾃﾝ ｶﾌﾞ", "ﾔﾏﾀﾞｼｮｳﾃﾝ ｶﾌﾞ"),
        ("Grand Cafe\u0301", "Grand Caf\xe9", "Grand Cafe\u0301"),
        ("رقم الفاتورة ١٢٣٤٥", "12345", "١٢٣٤٥"),
    ],
)
def test_a_text_in_another_script_is_copied_exactly(document, answer, value):
    reply = texts(document, value=answer)
    assert (reply.data, reply.review) == ({"value": value}, {})


@pytest.mark.parametrize(
    "address",
    [
        "12 Mill Road\nCity: Pune\nState: Maharashtra\nPIN: 411001",
        "Al Quoz 3\nP.O. Box: 12345, Dubai",
        "Rua Alta 12\nCEP: 01310-100 São Paulo",
        "Rua Alta 12\nCEP: 01310-100\nSão Paulo",
    ],
)
@pytest.mark.parametrize("contact", ["", "\nTel: 020 7946 0000\nEmail: a@mill.example"])
def test_an_address_keeps_its_labelled_parts_and_loses_contact_details(address, contact):
    reply = texts(address + contact, address=address + contact)
    assert (reply.data, reply.review) == ({"address": address.replace("\n", " ")}, {})


@pytest.mark.parametrize("line", ["TAX INVOICE", "Save more. Eat better.", "Registered office", "Sold By | Ship To"])
@pytest.mark.parametrize("layout", ["Mill Ltd\n{}\n4 Ferry Road", "{}\n4 Ferry Road\nMill Ltd"])
def test_a_title_or_a_slogan_over_the_address_is_no_rival_name(line, layout):
    reply = texts(layout.format(line), company="Mill Ltd", address="4 Ferry Road")
    assert (reply.data["company"], reply.review) == ("Mill Ltd", {})


@pytest.mark.parametrize("key", ["customer_address", "shipping_address"])
def test_the_buyers_address_says_nothing_about_the_seller(key):
    reply = texts("Dana Jones\n9 Oak Street\nMill Ltd", vendor="Mill Ltd", **{key: "9 Oak Street"})
    assert (reply.data["vendor"], reply.review) == ("Mill Ltd", {})


@pytest.mark.parametrize(
    "document",
    ["20441/27.11.2024", "20441-27/11/2024", "27/11/2024-20441", "27.11.2024/20441"],
)
def test_a_code_is_not_joined_to_a_date(document):
    reply = texts(document, number="20441")
    assert (reply.data, reply.review) == ({"number": "20441"}, {})


@pytest.mark.parametrize(
    ("printed", "answer"), [("INV-2024-001", "INV-2024"), ("2024/00123", "00123"), ("INV-20441", "20441")]
)
def test_a_code_that_lacks_a_part_is_completed_and_flagged(printed, answer):
    reply = texts(f"Invoice {printed}", number=answer)
    assert reply.data == {"number": printed} and "part of" in reply.review["/number"]


@pytest.mark.parametrize(
    ("document", "key", "answer"),
    [
        ("Tea 40.00\nCake 60.00\nTotal 100.00\nCard 60.00\nCash 50.00\nChange 10.00", "total", "100.00"),
        ("Total 100.00\nGift card 50.00\nCash 50.00\nChange 0.00", "total", "100.00"),
        ("Tea 5.00\nRefund -5.00\nCash -5.00\nChange 0.00", "total", "-5.00"),
        ("Total 7.30\nCash 7.30\nChange 0.00\nAmount due 0.00", "amount_due", "0.00"),
    ],
)
def test_a_split_payment_a_refund_and_a_balance_do_not_contradict_the_total(document, key, answer):
    reply = measured(document, key, answer)
    assert (reply.data, reply.review) == ({key: float(answer)}, {})


def test_a_total_that_equals_the_payment_is_not_replaced_silently():
    reply = measured("Total 100.00\nVoucher 30.00\nBalance 70.00\nCash 100.00\nChange 30.00", "total", "100.00")
    assert (reply.data, reply.review) == ({"total": 100}, {"/total": 'it may be "Total 100.00" or "Balance 70.00"'})


@pytest.mark.parametrize("key", ["amount", "payable"])
def test_a_date_is_not_checked_against_the_payment(key):
    reply = measured("By 27/11/2024\nTotal 7.30\nCash 20.00\nChange 12.70", key, "27/11/2024", DATE)
    assert (reply.data, reply.review) == ({key: "2024-11-27"}, {})


@pytest.mark.parametrize(("kind", "answer"), [(NUMBER, "(with 20% tax) 120.00"), (DATE, "27/11/2024 to 27/12/2024")])
def test_an_answer_with_two_values_is_flagged(kind, answer):
    assert "more than one" in extracted(answer, record_of(value=kind), {"value": answer}).review["/value"]


def test_the_work_on_a_list_grows_with_its_rows(monkeypatch):
    spans = []
    monkeypatch.setattr(grounding, "Span", lambda *edges, span=grounding.Span: spans.append(edges) or span(*edges))
    with_punctuation = TextSearch._with_punctuation
    monkeypatch.setattr(TextSearch, "_with_punctuation", lambda *given: spans.append(0) or with_punctuation(*given))

    def work(rows):
        spans.clear()
        schema = {"type": "array", "items": record_of(name=TEXT, price=NUMBER)}
        assert not extracted("Tea 5.00\n" * rows, schema, [{"name": "Tea", "price": "5.00"}] * rows).review
        return len(spans)

    assert work(80) < 5 * work(20)


def test_a_number_with_spaces_is_one_value():
    reply = extracted("Total 1 234,56 €", record_of(total=NUMBER), {"total": "1 234,56"})
    assert (reply.data, reply.review) == ({"total": 1234.56}, {})


@pytest.mark.parametrize("printed", ["$1.2 million", "1.5 lakh", "1.5万円", "45K", "2,5 Mio. €"])
def test_an_amount_with_a_multiplier_is_flagged(printed):
    reply = extracted(f"Total {printed}", record_of(total=NUMBER), {"total": printed})
    assert "not multiplied" in reply.review["/total"]


@pytest.mark.parametrize("printed", ["5.00 €", "£ 5.00", "20 %"])
def test_a_text_keeps_the_symbol_beside_its_number(printed):
    assert texts(f"Price {printed} each", value=printed).data == {"value": printed}


@pytest.mark.parametrize("printed", ["Invoice No: A-20441", "发票号码：A-20441"])
def test_a_code_loses_its_label(printed):
    reply = texts(printed, invoice_number=printed, heading=printed)
    assert (reply.data, reply.review) == ({"invoice_number": "A-20441", "heading": printed}, {})


@pytest.mark.parametrize(
    ("format", "answer", "value"),
    [("date-time", "27/11/24 15:42", "2024-11-27T15:42:00Z"), ("time", "15:42", "15:42:00Z")],
)
def test_a_local_time_is_kept_and_flagged_where_the_schema_demands_a_zone(format, answer, value):
    reply = extracted("Sold 27/11/24 15:42", record_of(when=TEXT | {"format": format}), {"when": answer})
    assert reply.data == {"when": value} and "UTC stands in" in reply.review["/when"]


@pytest.mark.parametrize(
    ("printed", "answer"),
    [
        ("1.23", "123"),
        ("1.23", "23"),
        ("123", "1.23"),
        ("1 23", "123"),
        ("27/11/24", "271124"),
        ("123,456.78", "12345678"),
        ("1234 | 5678", "12345678"),
        ("A\n12", "A12"),
    ],
)
def test_a_code_whose_characters_are_printed_only_by_chance_is_flagged(printed, answer):
    assert "the model read" in texts(f"Tea {printed}", number=answer).review["/number"]


@pytest.mark.parametrize("printed", ["INV-2024-001", "123 45", "12.345.678/0001-95", "A-12"])
def test_a_code_may_be_copied_without_its_punctuation(printed):
    reply = texts(f"Invoice {printed}", number="".join(filter(str.isalnum, printed)))
    assert (reply.data, reply.review) == ({"number": printed}, {})


@pytest.mark.parametrize(
    ("key", "description", "value"),
    [
        ("amount", "cash handed over", 20),
        ("amount", "The amount that the customer tendered", 20),
        ("amount", "Gegebenes Bargeld", 20),
        ("total", "The total, before tax", 20),
        ("amount", "Amount", 7.3),
        ("amount", "The total that was paid", 7.3),
        ("total", "Final amount including tax, not the cash handed over", 7.3),
        ("total", "The tax-inclusive total of the cash receipt", 7.3),
    ],
)
def test_a_description_can_say_that_a_field_is_not_the_total(key, description, value):
    reply = measured("Total 7.30\nCash 20.00\nChange 12.70", key, "20.00", NUMBER | {"description": description})
    assert (reply.data, reply.review) == ({key: value}, {})


@pytest.mark.parametrize(
    ("description", "value"),
    [("The name, with its registration number", "Mill Ltd 448120 K"), ("Name without registration number", "Mill Ltd")],
)
def test_a_description_can_ask_for_what_a_name_would_lose(description, value):
    schema = record_of(company=TEXT | {"description": description})
    assert extracted("Mill Ltd 448120 K", schema, {"company": "Mill Ltd 448120 K"}).data == {"company": value}


def test_a_description_can_say_that_a_company_is_the_buyer():
    schema = record_of(company=TEXT | {"description": "The customer's company"}, address=TEXT)
    answer = {"company": "Oak Ltd", "address": "4 Ferry Road"}
    reply = extracted("Mill Ltd\n4 Ferry Road\nOak Ltd", schema, answer)
    assert (reply.data, reply.review) == (answer, {})


@pytest.mark.parametrize(
    ("printed", "answer", "code", "is_flagged"),
    [("Fr. 5.00", "CHF", "CHF", False), ("Fr. 5.00", "Fr.", "CHF", False), ("¥5.00", "RMB", "CNY", True)],
)
def test_a_currency_is_matched_to_its_abbreviation(printed, answer, code, is_flagged):
    reply = texts(f"Total {printed}", currency=answer)
    assert (reply.data, bool(reply.review), list(reply.sources)) == ({"currency": code}, is_flagged, ["/currency"])


@pytest.mark.parametrize("printed", ["令和6年11月27日", "R6.11.27", "27/11/2567", "民國113年11月27日"])
@pytest.mark.parametrize("answer", ["{}", "2024-11-27"])
def test_a_year_of_an_era_is_converted(printed, answer):
    reply = extracted(printed, record_of(date=DATE), {"date": answer.format(printed)})
    assert (reply.data, reply.review) == ({"date": "2024-11-27"}, {})


@pytest.mark.parametrize(("answer", "is_flagged"), [("01.03.2018", True), ("A-01.03.2018", False), ("2018-17", False)])
def test_a_date_is_flagged_as_a_code(answer, is_flagged):
    schema = record_of(order_number={"type": "string"})
    review = extracted(f"Bestellung {answer}", schema, {"order_number": answer}).review
    assert ("looks like a date" in review.get("/order_number", "")) == is_flagged
