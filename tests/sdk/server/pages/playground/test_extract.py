"""A file with a schema: its record, sources, flags and notices."""

import json
from pathlib import Path

import pytest

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import prompt_of, record_of
from tests.sdk.server.pages.playground.pages import (
    BILL,
    BILL_ANSWER,
    HOSTILE,
    ask_for_a_record,
    fields,
    output_of,
    run,
    texts,
    wait_for_status,
    zipped,
)
from treadle_types.errors import OutputError

AWKWARD = Path(__file__).parents[4] / "multimodal/awkward"
# The share of dark pixels under the chosen box, and that on the whole page.
INK = """(box) => {
    const image = box.parentElement.querySelector("img"), page = image.getBoundingClientRect();
    const pen = new OffscreenCanvas(page.width, page.height).getContext("2d");
    pen.drawImage(image, 0, 0, page.width, page.height);
    return [box.getBoundingClientRect(), page].map(({ x, y, width, height }) => {
        const { data } = pen.getImageData(x - page.x, y - page.y, width, height);
        return data.filter((level) => level < 200).length / data.length;
    });
}"""


def assert_box_is_on_ink(page, caption):
    page.wait_for_selector(f"figure img[alt={json.dumps(caption)}]").evaluate("(image) => image.decode()")
    in_box, on_page = page.locator(".box.chosen").evaluate(INK)
    assert in_box > max(0.1, 3 * on_page)


def test_each_value_has_its_source_and_its_box(page, model):
    model.answer(BILL_ANSWER)
    ask_for_a_record(page, ("bill.pdf", BILL))
    page.fill("#message", "It is a bill.")
    run(page, "Valid")
    assert fields(page) == [["seller", "Acme Ltd", "100%"], ["total", "12.5", "100%"]]
    assert texts(page, ".source") == ["Acme Ltd page 1", "12.50 page 2"]
    assert "It is a bill." in prompt_of(model.requests[0])
    assert_box_is_on_ink(page, "bill.pdf, page 1")
    page.click(".source:has-text('12.50')")
    assert_box_is_on_ink(page, "bill.pdf, page 2")
    page.click("figure button")
    assert page.locator("figure img").bounding_box()["width"] > 500
    assert_box_is_on_ink(page, "bill.pdf, page 2")


def test_a_box_on_a_picture(page, model, reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    model.answer({"shop": "Harbour Bakery", "date": "2025-03-14", "items": [], "total": "9.70"})
    page.click("text=Receipt")
    page.wait_for_selector("#files img")
    page.click("#run")
    page.click(".source:has-text('9.70')")
    assert_box_is_on_ink(page, "receipt.png, page 1")


def test_sources_name_the_attachment_and_the_sheet(page, model):
    model.answer({"seller": "X-200", "total": "12.50"})
    files = {"bill.pdf": BILL, "invoice.xlsx": (AWKWARD / "invoice.xlsx").read_bytes()}
    ask_for_a_record(page, ("inbox.zip", zipped(files)))
    page.click("#run")
    assert_box_is_on_ink(page, "inbox.zip, bill.pdf, page 2")
    in_sheet, in_pdf = texts(page, ".source")
    assert in_sheet.startswith("X-200 invoice.xlsx, sheet ") and in_pdf == "12.50 bill.pdf, page 2"


def test_a_record_for_each_page(page, model, tmp_path):
    (tmp_path / "two.pdf").write_bytes(data := pdf("Acme Ltd 12.50", "Acme Ltd 12.50"))
    model.answer(BILL_ANSWER, OutputError("no answer"), *[BILL_ANSWER] * 2)
    ask_for_a_record(page, ("two.pdf", data))
    page.select_option("#each", "page")
    run(page, "Done, 1 of 2 failed")
    assert texts(page, ".card h2 span") == ["Record, page 1", "Record, page 2"]
    assert [row[1] for row in fields(page)] == ["Acme Ltd", "12.5"] and texts(page, ".flag") == ["no answer"]
    assert output_of(page, "python", tmp_path).count("'total': 12.5") == 2


def test_flags_and_notices_are_shown(page, model):
    schema = record_of(day={"type": "string", "format": "date"}, seller={"type": "string"}, number={"type": "integer"})
    answer = {"day": "03/04/2024", "seller": HOSTILE, "number": "12345678901234567890"}
    model.answer(answer, answer)
    ask_for_a_record(page, ("note.txt", b"03/04/2024 No. 12345678901234567890"), ("blank.pdf", pdf("")), schema=schema)
    page.click("#run")
    assert "3 April" in page.text_content(".field:has-text('day') .flag")
    assert page.text_content("#status").endswith(" to review") and "blank.pdf" in page.text_content(".notice")
    assert [row[1] for row in fields(page)][1:] == [HOSTILE, answer["number"]]
    assert "03/04/2024 note.txt, page 1" in texts(page, ".source") and page.locator("#result img").count() == 0
    page.fill("#locale", "en-US")
    page.click("#run")
    page.wait_for_selector(".field:has-text('2024-03-04'):not(:has(.flag))")


def test_every_kind_of_place_and_flag_is_named(page):
    places = [{"attachment": "q.xlsx", "section": "sheet Totals", "page": 2}, {"start": 61, "end": 62.5}]
    line = {
        "data": {"a/b": [1]},
        "sources": {"/a~1b/0": [{"text": "1", "file": "f", **place} for place in places]},
        "review": {
            "": "for a record of each, use --each document or extract_each",
            "/a~1b": "a row is missing",
            "/total": "not found",
        },
        "notices": [],
    }
    page.route("**/v1/extract", lambda route: route.fulfill(json=line), times=1)
    ask_for_a_record(page, ("f", b"1"))
    run(page, "Valid, 3 to review")
    assert texts(page, ".source") == ["1 q.xlsx, sheet Totals", "1 1:01.0 – 1:02.5"]
    assert texts(page, ".flag") == [
        'for a record of each, set Records to "per document"',
        "/a~1b: a row is missing",
        "/total: not found",
    ]


def test_advice_to_give_a_password_can_be_followed(page, model):
    model.answer({"word": None})
    ask_for_a_record(
        page, ("locked.pdf", (AWKWARD / "locked.pdf").read_bytes()), schema=record_of(word={"type": ["string", "null"]})
    )
    run(page, "Failed")
    assert "Password under the file's Options" in page.text_content(".error")
    page.click("summary:text('Options')")
    page.get_by_label("Password of locked.pdf").fill("paper")
    run(page, "Valid, 1 to review")


@pytest.mark.parametrize("tools", ["[ ]", '[{"name": "look"}]'])
def test_with_tools_the_page_says_that_it_is_a_chat(page, tools):
    ask_for_a_record(page, ("bill.pdf", BILL))
    page.click("role=tab[name='Tools']")
    page.fill("#tools", tools)
    assert page.is_visible("#no-sources") == ("llm.chat(" in page.text_content("#python")) == ("look" in tools)


def test_stopping_frees_the_work(page, served):
    served.steered.cancelled.clear()
    page.select_option("#model", "steered")
    ask_for_a_record(page, ("note.txt", b"Total 12.50"))
    page.click("#run")
    served.steered.next_job()
    page.keyboard.press("Escape")
    wait_for_status(page, "Stopped")
    assert served.steered.cancelled.wait(20)
