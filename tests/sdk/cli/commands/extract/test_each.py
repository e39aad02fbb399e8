"""`extract --each`, and a folder of mixed files."""

import shutil
from pathlib import Path

import openpyxl
import pytest
import pyzipper

from tests.multimodal.samples import pdf
from treadle import ServerError
from treadle.cli.output.results import ExtractOutput
from treadle.extraction import extractor

AWKWARD = Path(__file__).parents[4] / "multimodal/awkward"
JOB = "extract --schema s.json -m any --each page scan.pdf a.txt"
A, B, C = ({"shop": name} for name in "ABC")


@pytest.fixture(autouse=True)
def scan(treadle, monkeypatch):
    monkeypatch.setattr(extractor, "RECORDS_AT_ONCE", 1)  # a script answers in turn
    Path("scan.pdf").write_bytes(pdf("Shop B", "Shop C"))


def test_a_line_for_each_page_and_one_that_fails_fails_alone(treadle):
    ran = treadle(JOB, B, ServerError("a step failed"), A, sees=False)
    assert [(row["file"], row["pages"], row["attachment"]) for row in ran.rows] == [
        ("scan.pdf", "1", None),
        ("scan.pdf", "2", None),
        ("a.txt", "1", None),
    ]
    assert ran.data == [B, None, A] and "data" not in ran.rows[1]
    assert ran.status == 1 and "scan.pdf, page 2: a step failed" in ran.err and "1 done, 1 failed; 2 records" in ran.err


def test_a_table_says_which_pages_a_row_is_for(treadle):
    Path("s.json").write_text('{"properties": {"shop": {"type": "string"}, "pages": {"type": "integer"}}}')
    treadle(f"{JOB} -o out.csv", B, C, A, sees=False)
    assert Path("out.csv").read_text().splitlines()[:3] == [
        "file,attachment,pages,shop,data.pages,error,review,notices",
        "scan.pdf,,1,B,,,,",
        "scan.pdf,,2,C,,,,",
    ]
    assert treadle(f"{JOB} -o out.csv --each file").refused("different --each")
    assert treadle("extract scan.pdf --schema s.json --each page -o out.json").refused("end its name in .jsonl")
    Path("out.csv").write_text(Path("out.csv").read_text().replace("scan.pdf,,1,B,,,,\n", ""))
    assert [(it["pages"], it["data"]) for it in ExtractOutput(Path("out.csv")).records] == [("2", C), ("1", A)]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.xlsx"])
def test_a_retry_replaces_only_the_pages_that_failed(treadle, output):
    job, failure = f"{JOB} -o {output}", ServerError("a step failed")
    treadle(job, B, failure, A, sees=False)
    ExtractOutput(Path(output)).correct(0, {"shop": "Corrected"})
    assert treadle(job, failure, failure, sees=False).status == 1
    ran = treadle(job, failure, C, sees=False)
    assert ran.status == 0 and "1 done, 0 failed, 1 already" in ran.err
    assert [record["data"]["shop"] for record in ExtractOutput(Path(output)).records] == ["Corrected", "C", "A"]
    assert treadle(job).loads == []


def test_a_crash_between_a_files_rows_loses_none(treadle):
    job, out = "extract --schema s.json -m any --each page scan.pdf -o out.jsonl", Path("out.jsonl")
    treadle(job, B, C, sees=False)
    whole = out.read_bytes()
    out.write_bytes(whole.splitlines(keepends=True)[0])
    Path(".out.jsonl.pending").touch()
    assert (treadle(job).status, out.read_bytes()) == (0, whole)


def test_an_archive_that_failed_whole_gives_way_to_its_files(treadle):
    with pyzipper.AESZipFile("in.zip", "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(b"paper")
        archive.writestr("b.txt", "Shop B")
    whole, job = Path("in.zip").read_bytes(), "extract --schema s.json -m any in.zip -o out.jsonl --password paper"
    Path("in.zip").write_bytes(whole[:-9])
    assert treadle(job).status == 1
    Path("in.zip").write_bytes(whole)
    assert (treadle(job, B).status, treadle(job).status) == (0, 0)
    assert [record["file"] for record in ExtractOutput(Path("out.jsonl")).records] == ["in.zip/b.txt"]


def test_a_folder_of_mixed_files_becomes_a_workbook(treadle, tmp_path):
    Path("in").mkdir()
    for name in ("invoice.docx", "invoice.xlsx", "locked.pdf", "mail.eml", "two.zip"):
        shutil.copy(AWKWARD / name, "in")
    Path("in/bad.docx").write_bytes((AWKWARD / "invoice.docx").read_bytes()[:2000])
    Path("in/out.labels.jsonl").write_text("{}")
    word = treadle("read in/locked.pdf --password paper").out.split()[0]
    shops = {"invoice.docx": "D-100", "invoice.xlsx": "X-200", "locked.pdf": word, "mail.eml": "E-500"}
    shops |= {"two.zip/one.pdf": "E-500", "two.zip/two.pdf": "Z-999"}
    job = "extract in --schema s.json -m any --password paper -o in/out.xlsx"
    ran = treadle(job, *({"shop": shop} for shop in shops.values()), sees=False)
    assert ran.status == 1 and "6 done, 1 failed" in ran.err
    _, bad, *rows = openpyxl.load_workbook("in/out.xlsx").active.values
    assert bad[:2] == ("in/bad.docx", None) and "bad.docx" in bad[3]
    assert [row[:2] for row in rows] == [(f"in/{name}", shop) for name, shop in shops.items()]
    assert "0 done, 1 failed, 6 already" in treadle(job).err
    results = ExtractOutput(Path("in/out.xlsx"))
    assert all(record["sources"]["/shop"] for record in results.records[1:])
    assert results.locate(results.records[-1]) == tmp_path / "in/two.zip/two.pdf"


@pytest.mark.parametrize("earlier", ["first.xlsx", "first.csv", "first.jsonl"])
def test_an_earlier_jobs_files_in_the_folder_are_no_documents(treadle, earlier):
    Path("inbox").mkdir()
    Path("inbox/cv.resume").write_text("Shop A")
    treadle(f"extract inbox --schema s.json -m any -o inbox/{earlier}", A)
    Path("inbox/first.labels.jsonl").write_text('{"file": "cv.resume", "data": {"shop": "A"}}')
    assert [row["file"] for row in treadle("extract inbox --schema s.json -m any", A).rows] == ["inbox/cv.resume"]
    assert treadle(f"extract inbox/{earlier} --schema s.json -m any", B).data == [B]
