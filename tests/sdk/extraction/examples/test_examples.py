"""Which worked examples a document is shown, and how their answers are spelt."""

import json

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import Answering, prompt_of, record_of
from treadle import LLM

SCHEMA = record_of(day={"type": "string", "format": "date"}, total={"type": "number"})
SHOPS = ["Kestrel Hardware", "Marigold Bakery", "Quayside Fish", "Juniper Books", "Wexford Garage", "Ashby Chemist"]


def receipt(shop):
    return f"{shop}\nThank you for your visit\nDate 25/12/2018\nTotal 80.90"


def prompt(document, examples, **options):
    model = Answering(lambda document, question: {"day": "25/12/2018", "total": "80.90"}, **options)
    reply = LLM(model).extract(document, schema=SCHEMA, examples=examples)
    return prompt_of(model.requests[0]), reply


def test_a_label_is_shown_as_it_is_printed_and_in_the_schemas_order():
    text, _ = prompt(receipt("A"), [(receipt("B"), {"total": 80.9, "day": "2018-12-25"})])
    assert '{"day": "25/12/2018", "total": "80.90"}' in text


def test_a_label_with_alternatives_or_from_a_table_is_shown_as_one_typed_value():
    schema = record_of(shop={"type": "string"}, paid={"type": "boolean"}, rate={"enum": [7, 19]})
    model = Answering(lambda document, question: {"shop": "A", "paid": True, "rate": 7})
    label = {"shop": {"any_of": ["B", "C"]}, "paid": "TRUE", "rate": "19"}
    LLM(model).extract(receipt("A"), schema=schema, examples=[(receipt("B"), label)])
    assert '{"shop": "B", "paid": true, "rate": 19}' in prompt_of(model.requests[0])


def test_of_many_examples_the_nearest_come_before_each_document():
    examples = [(receipt(shop), {"total": 80.9}) for shop in SHOPS]
    for shop in SHOPS:
        text, _ = prompt(receipt(shop.upper().replace("E", "3", 1)), examples)
        shown = sorted((name for name in SHOPS if name in text), key=text.index)
        assert len(shown) == 2 and shown[-1] == shop
    text, _ = prompt(receipt("A"), examples[:4])
    assert sorted(SHOPS[:4], key=text.index) == SHOPS[:4]


def test_a_document_that_is_like_none_of_many_examples_is_shown_them_only_if_they_show_judgement():
    unlike = "Harbour Ferries\nBoarding closes ten minutes before departure\n25/12/2018 Fare 80.90"
    text, _ = prompt(unlike, [(receipt(shop), {"total": 80.9}) for shop in SHOPS])
    assert not any(shop in text for shop in SHOPS)
    model = Answering(lambda document, question: {"kind": "travel"})
    examples = [(receipt(shop), {"kind": "goods"}) for shop in SHOPS]
    LLM(model).extract(unlike, schema=record_of(kind={"enum": ["goods", "travel"]}), examples=examples)
    assert sum(shop in prompt_of(model.requests[0]) for shop in SHOPS) == 2


def test_an_example_that_is_too_long_or_damaged_is_left_out_with_a_notice(tmp_path):
    (tmp_path / "bad.pdf").write_bytes(b"%PDF-1.4 torn")
    examples = [(tmp_path / "bad.pdf", {}), (receipt(SHOPS[0]) * 200, {}), (receipt(SHOPS[1]), {})]
    text, reply = prompt(receipt("A"), examples, max_context=4096)
    assert SHOPS[0] not in text and SHOPS[1] in text
    assert "bad.pdf" in reply.notices[0] and "too long" in reply.notices[1]


def test_labels_may_name_pages_or_be_a_table(tmp_path):
    (tmp_path / "two.pdf").write_bytes(pdf(SHOPS[0], SHOPS[1] + " 80.90"))
    (tmp_path / "l.jsonl").write_text(json.dumps({"file": "two.pdf", "pages": "2", "data": {"total": 80.9}}))
    (tmp_path / "l.csv").write_text("file,attachment,pages,total,error\ntwo.pdf,,2,80.9,\n")
    for name in ("l.jsonl", "l.csv"):
        text, _ = prompt(receipt("A"), tmp_path / name)
        assert SHOPS[0] not in text and SHOPS[1] in text and '{"total": "80.90"}' in text
