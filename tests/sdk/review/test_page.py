"""The review page, in Chromium and Firefox."""

import io
import json
from contextlib import contextmanager

import PIL.Image
import pytest

from tests.multimodal.samples import pdf, recording, saved, tone
from tests.sdk.review.jobs import MARKUP, SCHEMA, line, serving
from treadle.review import documents

BOX = [0.1, 0.7, 0.4, 0.75]
INVOICE = {
    "number": "007",
    "date": "2024-04-03",
    "account": 12345678901234567890123,
    "total": 59.9,
    "paid": False,
    "currency": "EUR",
    "items": [{"name": "Bolts", "price": 9.9}, {"name": "Nuts", "price": 50}],
}


@pytest.fixture(scope="module")
def tab(browser):
    """One for all the tests, since opening one is slow. It must raise no error and break no rule of its policy."""
    with browser.new_context(viewport={"width": 1366, "height": 650}) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Security" in message.text and page.faults.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@pytest.fixture
def review(tab, tmp_path):
    @contextmanager
    def opened(lines, schema=None):
        with serving(tmp_path, lines, schema) as served:
            tab.faults.clear()
            tab.goto(served.url)
            tab.wait_for_selector("#state:not(:empty)")
            yield tab, served
            assert tab.title() == "out.jsonl – Treadle review" and not tab.faults

    (tmp_path / "a.txt").write_text("Invoice 007")
    (tmp_path / "b.pdf").write_bytes(pdf(b"BT/F 12 Tf 20 20 Td(One)Tj ET", b"BT/F 12 Tf 20 20 Td(Two)Tj ET"))
    return opened


def control(label):
    return f".control[aria-label={json.dumps(label)}]"


def wait_for_text(page, selector, text):
    page.wait_for_selector(f"{selector}:text-is({json.dumps(text, ensure_ascii=False)})")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel")


def lit_box(page):
    """The lit box, in fractions of the picture, which must be in sight."""
    page.wait_for_selector(".picture .lit")
    box, sheet, frame = (page.locator(name).bounding_box() for name in (".lit", ".picture img", "#viewer"))
    assert frame["y"] <= box["y"] <= frame["y"] + frame["height"] - box["height"]
    left, top = (box["x"] - sheet["x"]) / sheet["width"], (box["y"] - sheet["y"]) / sheet["height"]
    edges = [left, top, left + box["width"] / sheet["width"], top + box["height"] / sheet["height"]]
    return pytest.approx(edges, abs=0.015)


def two_pages():
    number, total = {"text": "007", "page": 1, "box": [0.1, 0.1, 0.3, 0.2]}, {"text": "59,90", "page": 2, "box": BOX}
    date = {"text": "03/04/24", "page": 2, "box": [0.5, 0.6, 0.8, 0.65]}
    return line("b.pdf", INVOICE, {"/total": "the items add up to 69.9"}, number=number, total=total, date=date)


def test_a_job_is_reviewed_by_mouse(review):
    lines = [line("a.txt", {"number": "1", "total": 1}), {"file": "c.pdf", "error": "c.pdf is damaged"}, two_pages()]
    with review(lines, SCHEMA) as (page, served):
        assert page.locator("[role=option] b").all_text_contents() == ["b.pdf", "c.pdf", "a.txt"]
        assert page.text_content("#counts") == "0 of 3 reviewed · 1 flagged · 1 failed"
        assert page.text_content(".field.flagged .reason") == "the items add up to 69.9"
        assert lit_box(page) == BOX and page.input_value("#pages") == "page 2"
        page.click(".picture mark[title=Date]")
        assert focused(page) == "Date"
        page.click(control("Number"))
        assert lit_box(page) == [0.1, 0.1, 0.3, 0.2] and page.input_value("#pages") == "page 1"
        width = page.locator(".picture").bounding_box()["width"]
        page.click("#zoom-in")
        assert page.locator(".picture").bounding_box()["width"] > 1.3 * width
        assert lit_box(page) == [0.1, 0.1, 0.3, 0.2]

        page.fill(control("Number"), "0070")
        page.click("[aria-label='Set Date to no value']")
        page.select_option(control("Paid"), label="Yes")
        page.select_option(control("Currency"), label="USD")
        page.click("[aria-label='Remove Items, Row 1']")
        page.click("[aria-label='Add a row to Items']")
        page.fill(control("Items, Row 2, Name"), "12")
        page.fill(control("Items, Row 2, Price"), "0.10")
        page.click("#save")
        wait_for_text(page, "#messages .error", "c.pdf is damaged")
        items = [{"name": "Nuts", "price": 50}, {"name": "12", "price": 0.1}]
        right = INVOICE | {"number": "0070", "date": None, "paid": True, "currency": "USD", "items": items}
        assert served.labels == [{"file": "b.pdf", "data": right}] and served.results[2]["data"] == right

        assert page.is_disabled("#save")
        page.click("[role=option]:has-text('a.txt')")
        wait_for_text(page, "pre", "Invoice 007")
        page.click("#save")
        wait_for_text(page, "#status", "Saved. Nothing is left to review.")
        assert served.labels[1] == {"file": "a.txt", "data": {"number": "1", "total": 1}}
        assert page.text_content("#counts") == "2 of 3 reviewed · 1 failed"


def test_a_job_is_reviewed_by_keyboard_alone(review):
    lines = [two_pages(), line("a.txt", {"number": "1", "total": 1}), {"file": "c.pdf", "error": "c.pdf is damaged"}]
    with review(lines, SCHEMA) as (page, served):
        assert lit_box(page) == BOX and focused(page) == "Total"
        page.keyboard.type("69,9")
        press(page, "Enter")
        wait_for_text(page, "#problem", "Not saved. Total: Write a number such as 1234.56, with no other signs")
        page.keyboard.type("69.9")
        press(page, "ArrowUp", "ArrowUp")
        page.keyboard.type("2024-02-30")
        press(page, "ArrowUp", "Enter")
        wait_for_text(page, "#problem", "Not saved. Date: '2024-02-30' is not a valid date")
        assert focused(page) == "Date" and not served.labels
        press(page, "Backspace", "Escape", "+", "p")
        assert (page.text_content("#zoom-fit"), page.input_value("#pages")) == ("140%", "page 1")

        press(page, "PageDown")
        wait_for_text(page, "#name", "c.pdf")
        assert page.text_content("#counts").endswith("1 unsaved")
        page.keyboard.type("C-1")
        press(page, "ArrowDown", "ArrowDown", "ArrowDown", "3", "Tab", "y", "Tab", "Tab", "Enter")
        page.keyboard.type("Pins")
        press(page, "Tab", "3", "Control+s")
        wait_for_text(page, "#state", "Reviewed")
        typed = {"number": "C-1", "total": 3, "paid": True, "items": [{"name": "Pins", "price": 3}]}
        assert served.results[2]["data"] == typed and focused(page) == "Items, Row 1, Price"

        press(page, "PageUp")
        wait_for_text(page, "#state", "Unsaved")
        assert page.input_value(control("Total")) == "69.9"
        press(page, "Enter")
        wait_for_text(page, "#name", "a.txt")
        press(page, "Enter")
        wait_for_text(page, "#counts", "3 of 3 reviewed")
        assert [label["data"] for label in served.labels] == [
            typed,
            INVOICE | {"total": 69.9, "date": None},
            {"number": "1", "total": 1},
        ]


def test_enter_stops_at_each_flag_before_it_accepts(review):
    flags = {"/date": "may be 4 March", "/items/1/price": "not found", "/gone": "has no field"}
    with review([line("a.txt", INVOICE, flags), line("b.pdf", INVOICE, flags)], SCHEMA) as (page, served):
        assert focused(page) == "Date" and page.text_content("#fields > .group > .reason") == "/gone: has no field"
        press(page, "Enter")
        assert focused(page) == "Items, Row 2, Price" and not served.labels
        press(page, "Enter")
        wait_for_text(page, "#name", "b.pdf")
        press(page, "Control+Enter")
        wait_for_text(page, "#counts", "2 of 2 reviewed")
        assert [(record["data"], record["review"]) for record in served.results] == [(INVOICE, {})] * 2


def test_values_keep_their_types_with_no_schema(review):
    odd = {"__proto__": "x", "a/b": "", "lines": "one\r\ntwo", "big": 1e300, "none": None, "tags": [], "code": "007"}
    other = {"none": 5, "tags": ["a"], "code": "1", "unknown": None}
    with review([line("a.txt", odd | {"n": 2**70}), line("b.pdf", other)]) as (page, served):
        press(page, "Enter")
        wait_for_text(page, "#name", "b.pdf")
        assert served.labels[0]["data"] == odd | {"n": 2**70}
        page.fill(control("Code"), "0012")
        page.fill(control("None"), str(2**70 + 1))
        page.fill(control("Unknown"), "7")
        page.select_option("[aria-label='Type of Unknown']", "number")
        page.click("#save")
        wait_for_text(page, "#counts", "2 of 2 reviewed")
        assert served.labels[1]["data"] == {"none": 2**70 + 1, "tags": ["a"], "code": "0012", "unknown": 7}


@pytest.mark.slow
def test_a_map_takes_new_keys_and_edits_can_be_discarded(review):
    with review([line("a.txt", {"a": 1})], {"type": "object", "additionalProperties": {"type": "integer"}}) as (
        page,
        served,
    ):
        press(page, "5")
        page.click("#discard")
        wait_for_text(page, "#state", "To check")
        page.fill("[aria-label='Name of a new field']", "b")
        press(page, "Enter", "2", "Enter")
        wait_for_text(page, "#counts", "1 of 1 reviewed")
        assert served.labels[0]["data"] == {"a": 1, "b": 2}


def test_text_is_shown_as_text_with_its_sources_marked(review, tmp_path):
    text = f"Seller {MARKUP}\nBolts | 2 | 12\nNuts | 2 | 2.50\nNorth |\nWind (Ltd)"
    (tmp_path / "<b>.txt").write_text(text)
    data = {MARKUP: MARKUP, "buyer": "North Wind (Ltd)", "items": [{"name": "Nuts", "count": 2}]}
    record = line("<b>.txt", data, {"": MARKUP}, buyer={"text": "North Wind (Ltd)", "page": 1}) | {"notices": [MARKUP]}
    record["sources"] |= {"/items/0/name": [{"text": "Nuts"}], "/items/0/count": [{"text": "2"}]}
    with review([record]) as (page, _):
        page.click("mark:has-text('North')")
        assert focused(page) == "Buyer" and page.text_content("pre") == text
        assert page.locator("mark").all_text_contents() == ["Nuts", "2", "North |\nWind (Ltd)"]
        page.click(control("Items, Row 1, Count"))
        assert page.locator(".lit").all_text_contents() == ["2"]
        assert page.text_content(".reason") == page.text_content("#messages .notice") == MARKUP
        assert page.locator("main img").count() == 0


@pytest.mark.slow
def test_a_sideways_scan_is_turned_under_its_boxes(review, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "find_quarter_turns", lambda picture: 1)
    (tmp_path / "scan.png").write_bytes(saved(PIL.Image.new("RGB", (400, 200), "white")))
    with review([line("scan.png", {"total": 1}, total={"text": "1", "page": 1, "box": BOX})]) as (page, served):
        page.wait_for_selector("img[src$='turns=1']")
        assert PIL.Image.open(io.BytesIO(served.http.get(page.get_attribute("img", "src")).content)).size == (200, 400)
        assert lit_box(page) == BOX
        page.click("#turn")
        assert lit_box(page) == [0.25, 0.1, 0.3, 0.4]


@pytest.mark.slow
def test_a_recording_plays_from_the_source(review, tmp_path):
    (tmp_path / "call.aiff").write_bytes(recording(tone(30), "aiff", "pcm_s16be"))  # which no browser plays itself
    sources = {"name": {"text": "Ann", "start": 2, "end": 3}, "total": {"text": "ten", "start": 20.5, "end": 21}}
    with review([line("call.aiff", {"name": "Ann", "total": 10}, **sources)]) as (page, _):
        page.wait_for_selector("audio")
        page.evaluate("""() => { const player = document.querySelector("audio");
            window.started = new Promise((done) => (player.onplaying = () => done(player.currentTime))); }""")
        assert page.evaluate("document.querySelector('audio').paused")
        page.click(control("Total"))
        assert 20.5 <= page.evaluate("started") < 30


def test_a_failed_save_is_shown_and_can_be_tried_again(review, tmp_path):
    with review([line("a.txt", {"total": 1}), line("gone.pdf", {"total": 2})]) as (page, served):
        (tmp_path / "labels.jsonl").mkdir()
        press(page, "5", "Enter")
        page.wait_for_selector("#problem:has-text('labels.jsonl: Is a directory')")
        assert (page.text_content("#name"), page.text_content("#state")) == ("a.txt", "Unsaved")
        (tmp_path / "labels.jsonl").rmdir()
        press(page, "Enter")
        page.wait_for_selector("#viewer .error:has-text('gone.pdf')")
        assert served.labels == [{"file": "a.txt", "data": {"total": 5}}]


@pytest.mark.slow
def test_a_long_list_draws_only_what_is_in_sight(review):
    lines = [line(f"in/{number}.txt", {"total": number}) for number in range(10_000)]
    with review(lines) as (page, _):
        assert page.locator("[role=option]").count() < 40
        page.evaluate("document.getElementById('queue').scrollTop = 1e6")
        page.click("[role=option]:has-text('9999.txt')")
        wait_for_text(page, "#name", "in/9999.txt")
        page.fill("#search", "4321")
        press(page, "Enter")
        wait_for_text(page, "#name", "in/4321.txt")
