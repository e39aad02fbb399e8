"""Where one document of a file ends and the next begins."""

from itertools import accumulate
from pathlib import Path

import pytest

import treadle
from tests.sdk.extraction.scripts import Answering, record_of
from treadle import LLM, Contents, Document, PageText
from treadle.concurrency.flow import finish
from treadle.cores.reading import MediaText
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import GivenModel
from treadle.testing import Scripted

SCHEMA = record_of(number={"type": ["string", "null"]})


def records(pages, each="document", verdict=None, number=None, probability=None):
    """The records of a file with these pages. `verdict` is the model's answer for a page that does not decide."""
    pages = [page if isinstance(page, PageText) else PageText(n, page) for n, page in enumerate(pages, 1)]

    class Read(GivenModel):
        def read(self, item):
            yield from ()
            return MediaText("pile.pdf", "pages", Contents("pile.pdf", pages))

    def answer(document, question):
        return {"number": number} if document else verdict or AssertionError("the model was asked")

    model = Answering(answer, probability=probability)
    extractor = Extractor(schema=SCHEMA, each=each)
    return finish(extractor.extract_each(Read(model), extractor.request(Document(b"pile")))).records


def is_flagged(pages, number=None):
    return "--each document" in records(pages, "file", number=number)[0].review.get("", "")


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (["Acme Invoice A-1 Total 10.00", "Bolt Invoice B-2 Total 20.00"], ["1", "2"]),
        (["Acme\nInvoice No: 1001", "Acme\nInvoice No: 1001\nTotal 5.00", "Acme\nInvoice No: 1002"], ["1-2", "3"]),
        (["Rechnungsnummer: | 2024/17", "", "Facture n° FA-88", ""], ["1-2", "3-4"]),
        (["請求書番号：2024-001\n1/2", "合計 500\n2/2", "請求書番号：2024-002\n1/1"], ["1-2", "3"]),
        (["Invoice 17\nPage 1 of 1", "Invoice 17\nPage 1 of 2", "Total\nPage 2 of 2"], ["1", "2-3"]),
        (["Lasku 55\nSivu 1 / 3", "Rivit\nSivu 2 / 3", "Ehdot\nSivu 3 / 3"], ["1-3"]),
        (["Invoice 55\nthe goods remain our", "property until they are paid for"], ["1-2"]),
    ],
)
def test_pages_that_decide_for_themselves(pages, expected):
    assert [record.pages for record in records(pages)] == expected
    assert is_flagged(pages) == (len(expected) > 1)


@pytest.mark.parametrize(
    "pages",
    [
        ["Dear Ann,\nYours, Bob", "Dear Cy,\nYours, Di"],
        ["Invoice 55\nPage 1 of 1", "Terms of sale\nPage 1 of 1"],
        ["Invoice 55\nTotal 9.00", "Your deposit was paid with invoice 41."],
        ["Statement\nInvoice 11 | 5.00\nInvoice 12 | 5.00\nInvoice 13 | 5.00", "Invoice 14 | 5.00"],
        ["Invoice 55\nPage 1 of 2", "Invoice 56\nPage 2 of 2"],
        ["Account\n3 May | Invoice 11 | 5.00", "9 May | Invoice 14 | 5.00"],
        ["Abrechnung 2023", "Abrechnung 2024"],
        ["Invoice 01.02.2024\nRows", "Invoice 19.99"],
    ],
)
def test_the_model_decides_the_rest_and_they_raise_no_flag(pages):
    assert [record.pages for record in records(pages, verdict="new")] == ["1", "2"]
    assert [record.pages for record in records(pages, verdict="continuation")] == ["1-2"]
    assert not is_flagged(pages)


@pytest.mark.parametrize(("probability", "expected"), [(0.55, ["1-2"]), (0.65, ["1", "2"])])
def test_a_boundary_that_the_model_is_unsure_of_is_flagged(probability, expected):
    found = records(["Dear Ann", "Dear Cy"], verdict="new", probability=probability)
    assert [record.pages for record in found] == expected
    assert all("unsure whether another document begins at page 2" in record.review[""] for record in found)


def test_the_records_own_number_shows_the_title_in_any_language():
    assert is_flagged(["Ankara Ltd\nİrsaliye no: 5501", "Ankara Ltd\nİrsaliye no: 5502"], number="5501")
    assert not is_flagged(["Ankara Ltd\nİrsaliye no: 5501", "Ankara Ltd\nİrsaliye no: 5501"], number="5501")


def test_each_attachment_is_a_document_and_its_sources_name_it():
    pages = [PageText(1, "See E-500"), PageText(1, "Invoice E-500", attachment="a.xlsx", section="sheet Bill")]
    body, attached = records(pages, number="E-500")
    assert [(it.pages, it.attachment) for it in (body, attached)] == [("1", None), ("1", "a.xlsx")]
    (source,) = attached.sources["/number"]
    assert (source.file, source.page, source.attachment, source.section) == ("pile.pdf", 1, "a.xlsx", "sheet Bill")
    assert not is_flagged(pages)
    other = PageText(1, "Invoice E-501", attachment="b.pdf")
    assert is_flagged([PageText(1, "Invoice E-500\nInvoice E-501"), pages[1], other])


def test_two_invoices_in_one_pdf():
    file = Document(Path(__file__).parents[3] / "multimodal/awkward/two-invoices.pdf")
    model = Answering(lambda document, _: {"number": document.split()[2]})
    assert [it.data for it in LLM(model).extract_each(file, schema=SCHEMA)] == [{"number": "A-1"}, {"number": "B-2"}]
    assert "another begins at page 2" in LLM(Scripted([{"number": "A-1"}])).extract(file, schema=SCHEMA).review[""]


@pytest.mark.slow
def test_real_invoices_raise_no_flag_alone_and_are_told_apart_in_a_pile(shared):
    files = sorted((shared / "documents" / "invoices").iterdir())
    invoices = [[page.text for page in treadle.read(file, reader="none").pages] for file in files]
    assert not any(map(is_flagged, invoices))
    counted = [pages for pages in invoices if "Seite 1 |" in pages[0]]
    found = records([page for pages in counted for page in pages])
    assert [int(record.pages.rpartition("-")[2]) for record in found] == list(accumulate(map(len, counted)))
