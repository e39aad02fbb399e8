import pytest

from treadle.extraction.conversion.locales import eras


@pytest.fixture(autouse=True)
def fixed_year(monkeypatch):
    """What a short year may mean changes with the calendar, and the expected readings must not."""
    monkeypatch.setattr(eras, "this_year", lambda: 2026)
