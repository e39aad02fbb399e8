"""Whole tasks with no mouse. Each control is reached with the Tab key."""

import json

from tests.sdk.server.pages.playground.pages import (
    BILL,
    BILL_ANSWER,
    BILL_SCHEMA,
    WEATHER,
    has_focus,
    texts,
    uploads,
    wait_for_status,
)
from treadle_types.errors import ServerError


def tab_to(page, selector, *keys):
    target = page.locator(selector)
    is_ahead = target.evaluate("(node) => !(document.activeElement.compareDocumentPosition(node) & 2)")
    for _ in range(30):
        if has_focus(target):
            break
        page.keyboard.press("Tab" if is_ahead else "Shift+Tab")
    assert has_focus(target)
    for key in keys:
        page.keyboard.press(key)


def test_extracting_by_keyboard(page, model):
    model.answer(BILL_ANSWER)
    tab_to(page, "text=Blank", "Enter")
    with page.expect_file_chooser() as chooser:
        tab_to(page, "#picker", "Space")
    chooser.value.set_files(uploads(("bill.pdf", BILL)))
    tab_to(page, "#schema")
    page.keyboard.insert_text(json.dumps(BILL_SCHEMA).replace(",", "", 1))
    tab_to(page, "#run", "Enter", ",", "Control+Enter")  # the cursor goes to where the comma is missing
    wait_for_status(page, "Valid")
    tab_to(page, ".source:has-text('12.50')")
    page.wait_for_selector("figcaption:text-is('bill.pdf, page 2')")
    tab_to(page, "[aria-controls=result]", "ArrowRight", "ArrowRight")
    assert page.is_visible("#python:has-text('llm.extract(')")
    tab_to(page, "[aria-label='Remove bill.pdf']", "Space")
    assert texts(page, "#files a") == []
    page.keyboard.press("Control+z")
    assert texts(page, "#files a") == ["bill.pdf"]


def test_a_tool_loop_by_keyboard(page, model):
    model.answer(WEATHER, ServerError("the model fell over"), "Warm")
    first = page.input_value("#message")
    tab_to(page, "text=Tool call", "Enter", "Control+Enter")
    wait_for_status(page, "Waiting for tool results")
    page.keyboard.type("18")
    for key, status in (("Control+Enter", "Failed"), ("Enter", "Done")):
        page.keyboard.press(key)
        wait_for_status(page, status)
    assert model.requests[-1].turns[-1].parts == ("18",)
    tab_to(page, "#undo", "Enter")
    assert page.input_value("#message") == first and has_focus(page.locator("#redo"))
