"""Records from office files, tables and mail, with sources that name where each value stands."""

import pytest

from tests.multimodal.containers import message
from tests.multimodal.document.office.samples import deck, ledger
from tests.sdk.extraction.scripts import record_of
from tests.sdk.reading.test_any_file import AWKWARD
from treadle import LLM, Document
from treadle.testing import Scripted


def extract(source, answer, kind):
    with LLM(Scripted([{"value": answer}] * 2), reader="none") as llm:
        return llm.extract(Document(source), schema=record_of(value={"type": kind}))


@pytest.mark.parametrize(
    ("make", "value", "section"), [(ledger, "Müller", "sheet Totals"), (deck, "A-17", "slide 1")], ids=["xlsx", "pptx"]
)
@pytest.mark.parametrize("attachment", [None, "offer"])
def test_a_source_names_the_sheet_the_slide_and_the_attachment(make, value, section, attachment):
    data = message(files=[(attachment, make())]).as_bytes() if attachment else make()
    (source,) = extract(data, value, "string").sources["/value"]
    assert (source.attachment, source.section) == (attachment, section)


def test_an_amount_in_a_csv_from_windows_becomes_a_number():
    assert extract(AWKWARD / "windows.csv", "1.234,56 €", "number").data == {"value": 1234.56}
