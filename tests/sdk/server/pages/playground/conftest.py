"""One server, and one tab of each browser, for all the playground's tests."""

import pytest

from tests import conftest
from tests.sdk.server.pages.playground.pages import KEY, Ears, Rescripted, load
from tests.sdk.server.serving import Steered, serving

# For the whole package, as starting a browser takes longer than most of these tests.
browser = pytest.fixture(scope="package", params=["chromium", "firefox"])(conftest.browser.__wrapped__)

# Firefox takes twice as long, so only these run in it by default: they cover what the browsers do differently.
QUICK_IN_FIREFOX = (
    "test_each_value_has_its_source_and_its_box",
    "test_the_line_of_a_mistake_is_marked_and_scrolled_to",
    "test_a_bad_number_is_shown_even_in_a_closed_panel",
    "test_a_tool_loop_by_keyboard",
)


def pytest_itemcollected(item):
    if "firefox" in item.name and item.originalname not in QUICK_IN_FIREFOX:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="package")
def served():
    steered = Steered()
    with serving(Rescripted([]), {"steered": steered, "ears": Ears()}, api_key=KEY) as served:
        served.steered = steered
        yield served


@pytest.fixture
def model(served):
    served.core.answer()
    return served.core


@pytest.fixture(scope="package")
def tab(browser, served):
    """A small laptop's window, and a list of its errors, breaches of the page's policy, and requests to other hosts."""
    faults, credentials = [], {"username": "", "password": KEY}
    with browser.new_context(viewport={"width": 1366, "height": 650}, http_credentials=credentials) as context:
        page, own = context.new_page(), (served.url, f"blob:{served.url}", "data:")
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        yield page, faults


@pytest.fixture
def page(tab, served, model):
    page, faults = tab
    faults.clear()
    load(page, served)
    yield page
    assert page.title() == "Treadle playground" and not faults
