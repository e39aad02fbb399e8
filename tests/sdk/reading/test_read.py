"""`treadle.read` and `treadle read`."""

import json
import subprocess
import sys

import pytest

import treadle
from tests.multimodal.samples import movie, pdf, photo, recording, saved, tone
from tests.sdk.reading.documents import printed, scan
from treadle import Audio, Document, Image, MediaError, RequestError
from treadle.cli import main

WINDOWS = "Müller GmbH;1.234,56 €".encode("cp1252")


def test_a_pdf_gives_its_chosen_pages_with_boxes():
    contents = treadle.read(pdf("One", "Total 5", "Three"), pages="2-", reader="none")
    assert contents.text == "Page 2:\nTotal 5\n\nPage 3:\nThree" and not contents.notices
    total, five = contents.pages[0].words
    assert (total.text, five.text) == ("Total", "5") and 0 < total.box[0] < total.box[2] < five.box[0] < 1
    assert treadle.read(Document(pdf("One", "Two"), pages=2)).text == "Two"


def test_pictures_and_scans_are_read_by_the_reader(reader_folder):
    for source in (printed("Total 42.50"), Image(saved(printed("Total 42.50"))), scan("Total 42.50")):
        (page,) = treadle.read(source, reader=reader_folder).pages
        assert page.text == "Total 42.50" and page.words[0].box[:2] == pytest.approx([30 / 480, 36 / 240], abs=0.05)


def test_the_variable_names_the_reader(monkeypatch):
    monkeypatch.setenv("TREADLE_READER", "none")
    contents = treadle.read(printed("Total"))
    assert contents.text == "" and "without a reader" in contents.notices[0]


def test_an_encoding_is_for_text_alone():
    assert treadle.read(WINDOWS, encoding="cp1252").text == "Müller GmbH;1.234,56 €"
    assert treadle.read("Müller".encode("utf-16-le"), encoding="utf-16-le").text == "Müller"
    assert treadle.read("Ã¼".encode("latin-1"), encoding="latin-1").text == "Ã¼"  # which is UTF-8 too
    assert treadle.read("BMW Köln".encode("latin-1"), encoding="latin-1").text == "BMW Köln"  # as a bitmap begins
    assert treadle.read(pdf("Total"), encoding="cp1252").text == "Total"


@pytest.mark.parametrize(
    ("source", "options", "kind", "cause"),
    [
        (WINDOWS, {"encoding": "ascii"}, MediaError, "not text in ascii: byte 2"),
        (b"a", {"encoding": "klingon"}, RequestError, "encoding must name"),
        (b"a", {"encoding": "hex"}, RequestError, "encoding must name"),
        (b"a", {"encoding": 5}, RequestError, "encoding must name"),
        (b"a", {"pages": 2}, MediaError, "no page 2"),
        (recording(tone()), {}, MediaError, "is audio, not a document"),
        (recording(tone()), {"encoding": "latin-1"}, MediaError, "is audio, not a document"),
        (movie(3), {}, MediaError, "is a recording, not a document"),
        (saved(photo(), "GIF", save_all=True, append_images=[photo(seed=1)]), {}, MediaError, "is a video, not a"),
        (Audio(b"a"), {}, RequestError, "not Audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(source, options, kind, cause):
    with pytest.raises(kind, match=cause):
        treadle.read(source, **options)


def test_reading_a_scan_loads_no_torch(reader_folder, tmp_path):
    (tmp_path / "a.pdf").write_bytes(scan("Total 42.50"))
    program = f"""
import sys, treadle
assert treadle.read("a.pdf", reader={str(reader_folder)!r}).text == "Total 42.50"
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.fixture
def command(tmp_path, capsys):
    def run(data, *flags):
        (tmp_path / "file").write_bytes(data)
        return main(["read", str(tmp_path / "file"), *flags]), *capsys.readouterr()

    return run


def test_the_command_prints_the_text_or_json_and_its_notices(command):
    document = pdf("Total 5", b"0 0 50 50 re f")
    contents = treadle.read(document, reader="none")
    status, out, err = command(document, "--reader", "none")
    assert (status, out) == (0, contents.text + "\n") and "page 2 of" in err
    record = json.loads(command(document, "--reader", "none", "--json")[1])
    assert record["text"] == contents.text and [f"treadle: {notice}\n" for notice in record["notices"]] == [err]
    word = record["pages"][0]["words"][1]
    assert word["text"] == "5" and word["box"] == pytest.approx(contents.pages[0].words[1].box, abs=1e-4)
    assert command(WINDOWS, "--encoding", "cp1252") == (0, "Müller GmbH;1.234,56 €\n", "")


def test_a_file_cannot_steer_the_terminal(command):
    text = "a\x1b[2Jb\x9b2J"
    assert command(text.encode())[1] == "a\ufffd[2Jb\ufffd2J\n"
    out = command(text.encode(), "--json")[1]
    assert out.strip().isprintable() and json.loads(out)["text"] == text


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--pages", "0"], 2, "--pages count from 1"),
        (["--encoding", "klingon"], 2, "--encoding must name"),
        (["--reader", "./absent"], 2, "absent"),
        (["--pages", "3"], 1, "no page 3"),
    ],
)
def test_the_command_fails_in_one_line(command, flags, status, cause):
    ran = command(pdf("One"), *flags)
    assert ran[:2] == (status, "") and ran[2].count("\n") == 1 and cause in ran[2]
