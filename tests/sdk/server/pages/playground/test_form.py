"""Attaching files, and undoing what replaces the user's work."""

from tests.sdk.server.pages.playground.pages import BILL, attach, load, run, texts
from tests.sdk.server.serving import serving


def draft(page):
    return [page.input_value(f"#{name}") for name in ("message", "schema", "tools", "system")], texts(page, "#files a")


def test_any_file_can_be_dropped_and_removed(page):
    dragged = page.evaluate_handle("new DataTransfer()")
    dragged.evaluate("(data) => ['<b>.eml', 'two.zip', 'TWO.zip'].map((name) => data.items.add(new File(['x'], name)))")
    page.dispatch_event("#message", "drop", {"dataTransfer": dragged})
    assert texts(page, "#files a") == ["<b>.eml", "two.zip", "TWO (2).zip"]
    page.get_by_label("Remove two.zip").click()
    assert "<b>.eml" in page.text_content("#python") and "two.zip" not in page.text_content("#python")
    page.click("#undo")
    assert "two.zip" in page.text_content("#python")


def test_examples_can_be_undone_and_redone(page):
    page.fill("#message", "My own words")
    page.click("text=System prompt")
    page.fill("#system", "Be brief.")
    attach(page, ("bill.pdf", BILL))
    mine = draft(page)
    page.click("text=Receipt")
    page.wait_for_selector("#files img")
    page.click("text=Blank")
    page.fill("#message", "Later words")
    page.click("#undo")
    page.click("#undo")
    assert draft(page) == mine and page.is_visible("#system") and "bill.pdf" in page.text_content("#curl")
    page.click("#redo")
    page.click("#redo")
    assert draft(page) == (["Later words", "", "", ""], [])


def test_a_file_over_the_limit_is_refused_by_name(browser):
    with serving([], max_body=4000) as served, browser.new_page() as page:
        load(page, served)
        attach(page, ("big.txt", b"x" * 3001))
        run(page, "Failed")
        assert page.text_content(".error") == "big.txt is larger than the server's limit of 3 kB"
        assert "TREADLE_API_KEY" not in "".join(texts(page, "#python, #curl"))
