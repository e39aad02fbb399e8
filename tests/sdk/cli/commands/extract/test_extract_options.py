"""`extract`'s options for reading and checking: a Python type, a locale, a password, an encoding and examples."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.multimodal.samples import pdf
from treadle import read
from treadle.cli.commands.extract import records
from treadle.testing import Scripted

EXTRACT = "extract --schema s.json -m any"
BILLS = """
from pydantic import BaseModel, field_validator

class Bill(BaseModel):
    total: float

    @field_validator("total")
    @classmethod
    def within_the_limit(cls, total):
        if total > 100:
            raise ValueError("over the limit of 100")
        return total
"""


@pytest.fixture
def bills(treadle, monkeypatch):
    Path("bills.py").write_text(BILLS)
    monkeypatch.setattr(sys, "path", [*sys.path])  # the command adds the working folder
    yield
    sys.modules.pop("bills", None)


def test_a_record_that_breaks_a_validator_is_flagged_and_kept(treadle, bills):
    Path("a.txt").write_text("Total 12.50")
    Path("b.txt").write_text("Total 250.00")
    ran = treadle("extract --schema bills:Bill -m any a.txt b.txt", {"total": "12.50"}, {"total": "250.00"})
    assert (ran.status, ran.data) == (0, [{"total": 12.5}, {"total": 250}])
    assert [row["review"] for row in ran.rows] == [{}, {"/total": "over the limit of 100"}]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--schema bills:Absent", "bills:Absent"),
        ("--schema absent_module:Bill", "absent_module"),
        ("--locale nowhere", "nowhere"),
        ("--encoding nothing", "nothing"),
        ("--examples absent.jsonl", "absent.jsonl"),
        ("--examples b.txt", "line 1 of b.txt"),
    ],
)
def test_a_bad_option_stops_the_command(treadle, bills, flag, cause):
    assert treadle(f"{EXTRACT} a.txt {flag}").refused(cause)


def test_a_locale_settles_a_date_that_could_be_two_days(treadle):
    Path("s.json").write_text(
        json.dumps({"type": "object", "properties": {"day": {"type": "string", "format": "date"}}})
    )
    Path("a.txt").write_text("03/04/2024")
    answer = {"day": "03/04/2024"}
    assert list(treadle(f"{EXTRACT} a.txt", answer).rows[0]["review"]) == ["/day"]
    for locale, day in (("en-GB", "2024-04-03"), ("en-US", "2024-03-04")):
        (row,) = treadle(f"{EXTRACT} a.txt --locale {locale}", answer).rows
        assert (row["data"], row["review"]) == ({"day": day}, {})


def test_a_password_opens_a_locked_pdf_and_is_not_stored(treadle):
    shutil.copyfile(Path(__file__).parents[4] / "multimodal/awkward/locked.pdf", "locked.pdf")
    for flag in ("", "--password wrong"):
        assert "password" in treadle(f"{EXTRACT} locked.pdf {flag}").rows[0]["error"]
    word = read("locked.pdf", password="paper").pages[0].words[0].text
    ran = treadle(
        f"{EXTRACT} locked.pdf a.txt --password paper -o out.jsonl", {"shop": word}, {"shop": "A"}, sees=False
    )
    assert ran.status == 0
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["sources"]["/shop"][0]["text"] == word
    assert "paper" not in Path("out.jsonl.resume").read_text()


def test_an_encoding_applies_to_text_files_alone(treadle):
    Path("a.txt").write_bytes("Café Müller".encode("cp1252"))
    ran = treadle(f"{EXTRACT} a.txt p.png --encoding cp1252", {"shop": "Café Müller"}, {"shop": "P"})
    (source,) = ran.rows[0]["sources"]["/shop"]
    assert (ran.status, source["text"], source["file"]) == (0, "Café Müller", "a.txt")


def test_examples_come_before_the_document_and_are_no_source(treadle):
    Path("labelled").mkdir()
    Path("labelled/one.txt").write_text("Sold by Mill Bakery")
    Path("labelled/labels.jsonl").write_text(json.dumps({"file": "one.txt", "data": {"shop": "Mill Bakery"}}))
    ran = treadle(f"{EXTRACT} a.txt --examples labelled/labels.jsonl", {"shop": "Mill Bakery"})
    _, example, answer, document = ("".join(turn.parts) for turn in ran.model.requests[0].turns)
    assert "Sold by Mill Bakery" in example and json.loads(answer) == {"shop": "Mill Bakery"}
    assert "Receipt A" in document
    assert ran.rows[0]["sources"] == {} and "not found" in ran.rows[0]["review"]["/shop"]


def test_a_password_and_an_encoding_apply_to_examples(treadle):
    shutil.copyfile(Path(__file__).parents[4] / "multimodal/awkward/locked.pdf", "locked.pdf")
    Path("one.txt").write_bytes("Магазин".encode("koi8-r"))
    labels = [json.dumps({"file": name, "data": {"shop": "B"}}) for name in ("one.txt", "locked.pdf")]
    Path("labels.jsonl").write_text("\n".join(labels))
    flags = "--examples labels.jsonl --encoding koi8-r --password paper"
    ran = treadle(f"{EXTRACT} a.txt {flags}", {"shop": "A"}, sees=False)
    *_, text, _, locked, _, _ = ("".join(turn.parts) for turn in ran.model.requests[0].turns)
    assert "Магазин" in text and read("locked.pdf", password="paper").pages[0].words[0].text in locked


def test_an_empty_page_and_a_damaged_file_fail_alone(treadle):
    Path("blank.pdf").write_bytes(pdf(""))
    Path("cut.pdf").write_bytes(pdf("Total 5")[:40])
    ran = treadle(f"{EXTRACT} blank.pdf cut.pdf a.txt", {"shop": "A"}, sees=False)
    assert (ran.status, ran.data) == (1, [None, None, {"shop": "A"}])
    assert "no text was found in blank.pdf" in ran.rows[0]["error"] and "cut.pdf" in ran.rows[1]["error"]


def test_an_empty_page_that_a_model_looks_at_is_flagged(treadle):
    Path("blank.pdf").write_bytes(pdf(""))
    ran = treadle("extract --schema s.json blank.pdf", {"shop": "Invented"})
    assert ran.status == 0 and "could not be checked" in ran.rows[0]["review"][""]


def test_files_that_are_read_side_by_side_keep_their_order(treadle, monkeypatch):
    submit = Scripted.submit

    def copy_the_shop(model, request):
        return submit(Scripted([{"shop": re.search(r"Shop \d+", request.turns[-1].parts[-1])[0]}]), request)

    monkeypatch.setattr(Scripted, "submit", copy_the_shop)
    monkeypatch.setattr(records, "FILES_AT_ONCE", 8)
    for number in range(10, 30):
        Path(f"{number}.txt").write_text(f"Shop {number}")
    assert treadle(f"{EXTRACT} ??.txt").data == [{"shop": f"Shop {number}"} for number in range(10, 30)]
