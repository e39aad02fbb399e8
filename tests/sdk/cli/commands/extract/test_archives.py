"""Archives and mail as the commands' inputs."""

import json
import shutil
from pathlib import Path

import pyzipper

from tests.multimodal.containers import zipped
from tests.multimodal.samples import pdf

AWKWARD = Path(__file__).parents[4] / "multimodal/awkward"


def test_an_archive_is_a_folder_and_gives_a_record_for_each_file(treadle):
    shutil.copy(AWKWARD / "two.zip", ".")
    ran = treadle("extract two.zip --schema s.json", {"shop": "E-500"}, {"shop": "Z-999"}, sees=False)
    assert [(row["file"], row["data"]["shop"]) for row in ran.rows] == [
        ("two.zip/one.pdf", "E-500"),
        ("two.zip/two.pdf", "Z-999"),
    ]
    assert [row["sources"]["/shop"][0]["file"] for row in ran.rows] == ["two.zip/one.pdf", "two.zip/two.pdf"]


def test_a_bad_archive_or_member_fails_alone_and_an_office_file_is_one_file(treadle):
    Path("in").mkdir()
    Path("in/a.zip").write_bytes(zipped({"a.txt": "A"})[:-9])
    Path("in/b.zip").write_bytes(zipped(dict.fromkeys(map(str, range(2049)), "B")))
    Path("in/c").write_bytes(zipped({"__MACOSX/._a": "x", "bad": bytes(9), "d.zip": zipped({"e?.txt": "Shop E"})}))
    shutil.copy(AWKWARD / "invoice.docx", "in/f.zip")
    shutil.copy(AWKWARD / "mail.eml", "in")
    answers = [{"shop": shop} for shop in ("Shop E", "D-100", "E-500")]
    ran = treadle("extract in --schema s.json", *answers, sees=False)
    assert [row["file"] for row in ran.rows] == [
        f"in/{name}" for name in ("a.zip", "b.zip", "c/bad", "c/d.zip/e?.txt", "f.zip", "mail.eml")
    ]
    assert all(
        cause in row["error"] for cause, row in zip(("damaged", "2,048 files", "neither"), ran.rows, strict=False)
    )
    assert ran.status == 1 and all(row["sources"]["/shop"] for row in ran.rows[3:])


def test_the_password_opens_the_files_of_an_encrypted_archive(treadle):
    with pyzipper.AESZipFile("a.zip", "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(b"paper")
        archive.writestr("a.pdf", pdf("Shop A"))
    assert treadle("read a.zip/a.pdf --password paper").out == "Shop A\n"
    (row,) = treadle("extract a.zip --schema s.json --password paper", {"shop": "Shop A"}, sees=False).rows
    assert (row["file"], row["data"]["shop"]) == ("a.zip/a.pdf", "Shop A")


def test_read_names_each_pages_attachment_and_section(treadle):
    Path("a.zip").write_bytes(zipped({"b.xlsx": (AWKWARD / "invoice.xlsx").read_bytes()}))
    (page,) = json.loads(treadle("read a.zip --json").out)["pages"]
    assert page["attachment"] == "b.xlsx" and page["section"].startswith("sheet ")
