"""`POST /v1/extract`, and `extract` through `base_url`."""

import base64
from pathlib import Path

import pytest

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import prompt_of, record_of
from tests.sdk.server.serving import serving
from treadle import LLM

SCHEMA, ANSWER = record_of(total={"type": "number"}), {"total": "12.50"}


def file_part(data, name):
    url = "data:application/pdf;base64," + base64.b64encode(data).decode()
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def post(server, **fields):
    return server.http.post("/v1/extract", json={"model": "m", "input": "Total 12.50", "schema": SCHEMA, **fields})


@pytest.fixture(scope="module")
def server():
    with serving([ANSWER] * 30) as served:
        yield served


def test_a_record_has_the_keys_of_a_line(server):
    line = post(server, confidence=True).json()
    assert list(line) == ["file", "data", "sources", "review", "notices", "model", "confidence"]
    assert (line["file"], line["data"], line["review"]) == (None, {"total": 12.5}, {})


def test_sources_have_the_filename(server):
    bill = pdf("Acme", "Total 12.50")
    examples = [
        [[file_part(bill, "same.pdf")], {"total": 12.5}],
        [[file_part(pdf("Sum 77"), "old.pdf")], {"total": 77}],
    ]
    line = post(server, input=[file_part(bill, "bill.pdf")], examples=examples).json()
    (source,) = line["sources"]["/total"]
    assert (line["file"], source["file"], source["page"], len(source["box"])) == ("bill.pdf", "bill.pdf", 2, 4)
    assert "Sum 77" in prompt_of(server.core.requests[-1])


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"input": input}
            for input in (None, "", [], 7, {}, [{}], [7], [{"type": "file", "file": {"filename": "a"}}])
        ),
        {"input": [file_part(b"%PDF-1.4 torn", "torn.pdf")]},
        *({"schema": schema} for schema in (None, "module:Class", {"type": "thing"}, {"$ref": "#/missing"})),
        *({"examples": examples} for examples in ([[]], [[None, None]], [[{}, 1]], [[[], 1]], ["ab"])),
        *({"locale": locale} for locale in ("nowhere", "", 7, "\x00", "../x")),
        {"max_tokens": 0},
        {"prompt": 7},
        {"each": "sheet"},
        {"temperature": "hot"},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_refusals(server, fields):
    response = post(server, **fields)
    assert response.status_code == 400 and response.json()["error"]["message"]


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"properties": {"total": True}}])
def test_a_schema_that_says_little(server, schema):
    assert post(server, schema=schema).json()["data"] == ANSWER


def test_no_field_names_a_file_on_the_server(server, tmp_path):
    path = tmp_path / "private.txt"
    path.write_text("Private 12.50")
    assert post(server, examples=str(path)).status_code == 400
    for url in (str(path), path.as_uri()):
        for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "file", "file": {"file_data": url}}):
            assert post(server, input=[part]).status_code in (400, 403)
            assert post(server, examples=[[[part], {}]]).status_code in (400, 403)
    assert post(server, input=str(path)).json()["sources"] == {}
    assert not any("Private" in prompt_of(request) for request in server.core.requests)


def test_a_record_for_each_page_of_each_file(server):
    files = [file_part(pdf("Total 12.50", "Sum 12.50"), "a.pdf"), file_part(pdf("Due 12.50"), "b.pdf")]
    records = post(server, input=files, each="page").json()["records"]
    assert [(it["file"], it["pages"]) for it in records] == [("a.pdf", "1"), ("a.pdf", "2"), ("b.pdf", "1")]
    assert [it["sources"]["/total"][0]["page"] for it in records] == [1, 2, 1]


def test_the_route_is_described(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/extract"]["post"]
    assert operation["description"] and "<code>/v1/extract</code>" in server.http.get("/docs").text


def test_through_base_url(server, tmp_path):
    path = tmp_path / "bill.pdf"
    path.write_bytes(pdf("Acme", "Total 12.50"))
    with LLM("m", base_url=f"{server.url}/v1") as llm:
        for reply in [llm.extract(path, schema=SCHEMA), *llm.extract_many([path], schema=SCHEMA)]:
            (source,) = reply.sources["/total"]
            assert (reply.parsed, reply.review, source.file, source.page) == ({"total": 12.5}, {}, str(path), 2)
        assert [it.pages for it in llm.extract_each(path, schema=SCHEMA, each="page")] == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("invoice.docx", "D-100"),
        ("invoice.xlsx", "X-200"),
        ("invoice.html", "H-300"),
        ("windows.csv", "Müller GmbH"),
        ("mail.eml", "E-500"),
        ("two.zip", "Z-999"),
    ],
)
def test_any_file_is_read_by_its_content(name, text):
    data = (Path(__file__).parents[3] / "multimodal/awkward" / name).read_bytes()
    with serving([ANSWER]) as server:
        assert post(server, input=[file_part(data, "upload")]).json()["data"] == {"total": 12.5}
        assert text in prompt_of(server.core.requests[-1])
