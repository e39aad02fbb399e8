"""A mistake or an error is in view, names its place, and gives advice that can be followed on the page."""

import io
import json
import re

import PIL.Image
import pytest

from tests.sdk.server.pages.playground.pages import (
    BILL,
    HOSTILE,
    TICKET,
    ask_for_a_record,
    attach,
    has_focus,
    is_in_view,
    run,
    texts,
    type_over,
)
from treadle.cli import main
from treadle_types.errors import MediaError

MISTAKES = {
    '{\n"a": 1\n"b": 2\n}': "Schema, line 2: a comma is missing",
    '{\n"a": [1,\n2,\n]}': "Schema, line 3: this comma has nothing after it",
    '{\n"a" 1}': "Schema, line 2: a colon is missing",
    "{\n\n'a': 1}": "Schema, line 3: expected a name in double quotes",
    '{\n"a": True}': "Schema, line 2: expected a value",
    '{\n"a": 01}': "Schema, line 2: expected a value",
    '{\n"a": "b\n}': "Schema, line 2: this string is not closed, or has a stray backslash or tab",
    '{\n"a": [1}\n': "Schema, line 2: a ] is missing",
    '{\n"a": {}\n\n': "Schema, line 2: a } is missing",
    "{}\n}": "Schema, line 2: there is text after the end",
    "7": "Schema: it must be an object",
    '{"a": [[], {}, -1.5e+3, null, "\\u00e9\\"\\\\"]}\n': "",
}
ADVICE = {
    "a.docx is locked; give its password with password= or --password": "Password under the file's Options$",
    "a.txt is not text in a known encoding; give its encoding": "Encoding under the file's Options$",
    "this model always thinks; in place of thinking=False use a low reasoning_effort": "set Thinking to auto",
    "this model does not think, so thinking cannot be honoured": "set Thinking to auto",
    "max_tokens.pdf has more than the limit of 9 pages; ask for some of them": "^max_tokens.pdf .* with Pages",
    "m takes only text; load it with fallback=True for pictures": "restart the server with --fallback for",
    "m has no chat template; use generate(), an instruct model, or chat_template=": "with --chat-template$",
    "the KV cache holds 9, answer included; raise kv_cache_size": "raise treadle serve's --kv-cache-size$",
    "the model's logits are not numbers; try dtype='float32'": "try treadle serve's --dtype float32$",
    "m cannot hear; give it a transcriber, such as openai/whisper-base": "with a --transcriber, such",
}


def test_a_broken_schema_is_in_view_and_leaves_no_result(page, model):
    model.answer(TICKET)
    run(page, "Valid")
    attach(page, *[("bill.pdf", BILL)] * 8)  # so that the form must scroll
    page.fill("#schema", "{")
    assert is_in_view(page, "#problem") and is_in_view(page, "#outdated")
    page.click("role=tab[name='Raw']")
    run(page, "Failed")
    assert all(is_in_view(page, selector) for selector in ("#problem", ".error", "#schema"))
    assert texts(page, ".field, #raw, #speed") == ["", ""] and len(model.requests) == 1


def test_the_line_of_a_mistake_is_named(page):
    for text, problem in MISTAKES.items():
        page.fill("#schema", text)
        assert page.text_content("#problem") == problem


def test_the_line_of_a_mistake_is_marked_and_scrolled_to(page, tab):
    lines = json.dumps({f"field{number}": 0 for number in range(60)}, indent=0).splitlines()
    lines[40] = lines[40].removesuffix(",")
    page.fill("#schema", "\n".join(lines))
    page.click("role=tab[name='Tools']")
    run(page, "Failed")
    editor = page.locator("#schema")
    assert has_focus(editor) and page.text_content("#problem") == "Schema, line 41: a comma is missing"
    shot = PIL.Image.open(io.BytesIO(page.screenshot(clip=editor.bounding_box(), caret="initial"))).convert("RGB")
    tab[1].clear()  # in Firefox, a screenshot adds a style sheet, which the page's policy refuses
    red = [y for y in range(shot.height) if shot.getpixel((300, y))[0] > shot.getpixel((300, y))[1] + 20]
    assert (red[0] + editor.evaluate("(node) => node.scrollTop") - 10) / 19 == pytest.approx(40, abs=0.1)
    page.keyboard.type(",")
    assert page.is_hidden("#problem")


def test_a_bad_number_is_shown_even_in_a_closed_panel(page, model):
    attach(page, ("bill.pdf", BILL))
    pages = page.get_by_label("Pages of bill.pdf")
    page.click("summary:text('Options')")
    pages.fill("0")
    page.click("summary:text('Options')")
    run(page, "Failed")
    assert has_focus(pages) and is_in_view(page, "[name=pages]") and "Pages of bill.pdf" in page.text_content(".error")
    pages.fill("1-2, 5-")
    for field, typed in (("#max_tokens", "1.5"), ("#temperature", "1e")):
        type_over(page, field, typed)
        run(page, "Failed")
        assert has_focus(page.locator(field)) and "give a" in page.text_content("#problem")
    page.select_option("#model", "ears")  # which has no use for those fields, and hides them
    page.click("#run")
    assert page.is_hidden("#problem") and "bill.pdf" in page.text_content(".error") and not model.requests


def test_a_bad_file_is_named(page, model, monkeypatch):
    for name, data in (("torn.png", b"\x89PNG\r\n\x1a\n torn"), ("nothing.jpg", b"")):
        ask_for_a_record(page, (name, data))
        run(page, "Failed")
        assert name in page.text_content(".error")
        page.get_by_label(f"Remove {name}").click()

    def refuse_the_last_file(request):
        raise MediaError(f"{request.media[-1].source.name} is damaged")

    monkeypatch.setattr(model, "submit", refuse_the_last_file)
    page.fill("#schema", "")
    attach(page, ("bill.pdf", BILL), ("torn.png", b"\x89PNG"))
    run(page, "Failed")
    assert page.text_content(".error") == "torn.png is damaged"


def test_errors_of_the_model_are_shown(page, model):
    model.answer(MediaError(HOSTILE), {"customer": 1}, TICKET, TICKET)
    run(page, "Failed")
    assert page.text_content(".error") == HOSTILE
    run(page, "Failed")
    assert "invalid" in page.text_content(".error")
    type_over(page, "#max_tokens", "3")
    run(page, "Cut off at the token limit")
    attach(page, ("note.txt", b"Order 7"))
    run(page, "Failed")
    assert "raise Max tokens" in page.text_content(".error")


def test_advice_names_a_control_or_a_flag_of_the_server(page, model, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = capsys.readouterr().out
    model.answer(*map(MediaError, ADVICE))
    for wanted in ADVICE.values():
        page.keyboard.press("Control+Enter")
        advice = page.text_content(".error")
        assert re.search(wanted, advice) and all(flag in flags for flag in re.findall("--[a-z-]+", advice))
