"""A record for each page or document of a file."""

import asyncio
import re
from dataclasses import replace
from pathlib import Path

import pytest

import treadle
from tests.multimodal.containers import with_attachments, zipped
from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import Answering, prompt_of, record_of
from treadle import LLM, AsyncLLM, Document, ModelError, OutputError, RequestError
from treadle.bulk.mapping import Mapper
from treadle.concurrency.flow import Stream
from treadle.extraction.bulk import ExtractionWork
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import GivenModel
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy

AWKWARD = Path(__file__).parents[3] / "multimodal/awkward"
SCHEMA = record_of(total={"type": "number"})
PAGES = ("Total 10.00", "Total 20.00", "Total 30.00")


def totals(fails_at=None):
    def answer(document, question):
        return ModelError("broken") if fails_at and fails_at in document else {"total": document.split()[-1]}

    return Answering(answer)


def test_each_page_has_its_own_record_and_sources():
    model = totals()
    records = LLM(model).extract_each(["From Acme", Document(pdf(*PAGES), pages="2-3")], schema=SCHEMA, each="page")
    assert [(it.pages, it.attachment, it.parsed) for it in records] == [
        ("2", None, {"total": 20}),
        ("3", None, {"total": 30}),
    ]
    assert [it.sources["/total"][0].page for it in records] == [2, 3]
    assert all("From Acme" in prompt_of(request) for request in model.requests)
    assert list(records[0].to_dict())[:3] == ["pages", "attachment", "data"]


def test_a_whole_input_has_no_pages():
    for input, each in (("Total 10.00", "page"), (Document(pdf("Total 10.00")), "file")):
        (record,) = asyncio.run(AsyncLLM(totals()).extract_each(input, schema=SCHEMA, each=each))
        assert record.pages is None and list(record.to_dict()) == ["data", "sources", "review", "notices", "model"]


def test_a_page_that_fails_loses_no_other():
    first, failed, last = LLM(totals("20.00")).extract_each(Document(pdf(*PAGES)), schema=SCHEMA, each="page")
    assert (first.data, failed.data, last.data) == ({"total": 10}, None, {"total": 30})
    assert (failed.pages, failed.review, failed.to_dict()["error"]) == ("2", {"": "broken"}, "broken")
    with pytest.raises(OutputError, match="broken"):
        _ = failed.parsed
    with pytest.raises(ModelError, match="broken"):
        LLM(totals("Total")).extract_each(Document(pdf(*PAGES)), schema=SCHEMA, each="page")


def test_refusals():
    with pytest.raises(RequestError, match="each must be"):
        LLM(totals()).extract_each("x", schema=SCHEMA, each="sheet")
    with pytest.raises(TypeError, match="extract_each"):
        LLM(totals()).extract("x", schema=SCHEMA, each="page")


def test_a_checkpoint_keeps_the_records_once_all_are_there(tmp_path):
    inputs = [Document(pdf(*PAGES))]

    def run(model, each="page"):
        mapper = Mapper(inputs, concurrency=1, checkpoint=tmp_path / "done", progress=False, asynchronous=False)
        work = ExtractionWork(Extractor(schema=SCHEMA, each=each), GivenModel(model))
        return next(Stream(mapper.results(work, MediaPolicy())))

    assert run(totals("20.00")).records[1].error
    whole, again = run(totals()).records, run(Scripted([])).records
    assert [it.data["total"] for it in again] == [10, 20, 30]
    assert [it.to_dict() for it in again] == [it.to_dict() for it in whole]
    assert isinstance(run(Scripted([]), each="file"), ModelError)


@pytest.mark.parametrize("sees", [False, True])
def test_the_files_of_a_mail_and_an_archive(sees):
    model = Answering(lambda document, _: {"total": None})
    model.info = replace(model.info, sees=sees)
    body, attached = LLM(model).extract_each(AWKWARD / "mail.eml", schema=SCHEMA)
    assert [(it.pages, it.attachment) for it in (body, attached)] == [("1", None), ("1", "invoice.pdf")]
    (of_body,) = [request for request in model.requests if "Subject" in prompt_of(request)]
    assert "E-500" not in prompt_of(of_body) and not of_body.media
    shown = [item for request in model.requests for item in request.media]
    assert [[page.attachment for page in treadle.read(item).pages] for item in shown] == [["invoice.pdf"]] * sees
    assert len(LLM(model).extract_each(AWKWARD / "two.zip", schema=SCHEMA)) == 2
    assert "--each document" in LLM(model).extract(AWKWARD / "two.zip", schema=SCHEMA).review[""]


@pytest.mark.parametrize("each", ["document", "page"])
def test_an_e_invoice_is_one_record_and_its_xml_alone_is_one_too(each):
    xml = b"<Invoice><Total>10.00</Total></Invoice>"
    hybrid = with_attachments(pdf("Total 10.00"), [("ZUGFeRD-invoice.xml", xml)])
    llm = LLM(Answering(lambda document, _: {"total": "10.00"}))
    (record,) = llm.extract_each(Document(hybrid), schema=SCHEMA, each=each)
    assert record.attachment is None and "ZUGFeRD-invoice.xml repeats the pages of its PDF" in record.notices[0]
    records = llm.extract_each(Document(zipped({"a.pdf": hybrid, "xrechnung.xml": xml})), schema=SCHEMA, each=each)
    assert [(it.attachment, len(it.notices)) for it in records] == [("a.pdf", 1), ("xrechnung.xml", 0)]


def test_the_xml_of_an_e_invoice_is_read_with_its_pdf():
    hybrid = with_attachments(pdf("See the XML"), [("xrechnung.xml", b"<Invoice><Total>10.00</Total></Invoice>")])
    llm = LLM(Answering(lambda document, _: {"total": re.search(r"\d+\.00", document)[0]}))
    records = llm.extract_each(Document(zipped({"a.pdf": hybrid, "b.pdf": pdf("Total 20.00")})), schema=SCHEMA)
    assert [(it.attachment, it.pages, it.parsed["total"]) for it in records] == [("a.pdf", "1", 10), ("b.pdf", "1", 20)]
