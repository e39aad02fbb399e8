"""An OCR model that writes Markdown as the reader."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests.multimodal.document.ppocr.test_ppocr import LINES
from tests.sdk.cores.reading.test_readers_vision import LOOP, PAGE, Slow
from tests.tiny_media import built
from treadle.cores.reading.vision import reader as vision_reader
from treadle.cores.reading.vision.markdown import place_markdown, with_printed_rows
from treadle.cores.reading.vision.marks import find_marks
from treadle.cores.reading.vision.reader import VisionReader
from treadle.cores.reading.vision.text import ScoredText
from treadle_multimodal.document.layout.page import lay_out

MARKS = find_marks(PAGE)


def placed(text):
    return place_markdown(ScoredText(text, [1.0] * len(text)), MARKS)


def read(script):
    with closing(Slow([script, ""])) as model:
        recognition = VisionReader(model, "markdown").recognize(PAGE)
    rows = lay_out(recognition.words, *PAGE.size, recognition.skew)[0].splitlines()
    return recognition, [row for row in rows if row]


def html_table(*rows):
    cells = ("".join(f"    <td>{cell}</td>\n" for cell in row) for row in rows)
    return "<table>\n" + "".join(f"  <tr>\n{row}  </tr>\n" for row in cells) + "</table>"


def test_lines_keep_their_order_and_scores():
    recognition, rows = read(f"# {LINES[0]}\n\n**{LINES[1]}**\n\n---\n\n" + "  \n".join(LINES[2:]))
    assert rows == LINES
    assert {word.text: word.score for word in recognition.words if word.score < 1} == {"4471": pytest.approx(0.4)}


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("## Total: **\\$5.00**, *net*", "Total: $5.00, net"),
        ("Smith &amp; Sons&nbsp;Ltd<br>12<sup>th</sup> floor", "Smith & Sons Ltd 12th floor"),
        ("![image](image_1.png)10,20,300,400\n```\nPaid\n```", "Paid"),
        *[(text, text) for text in ("<a@example.com> <NOTE>", "**** **** 1234", "****1234", "2*3*4 or 2 * 3 * 4")],
        *[(text, text) for text in ("7. Item #4", "#12", "- 5.00", "a | b", "$5 and $6", "x.com?a=1&copy=2", "a_b_c")],
    ],
)
def test_markup_goes_and_print_stays(written, printed):
    assert [word.text for word in placed(written)] == printed.split()


@pytest.mark.parametrize(
    "table",
    [
        html_table(("Item", "Debit", "Credit"), ("Bolts M8", "20.00", ""), ("Delivery", "", "5.00")),
        "| Item | Debit | Credit |\n|:--|--:|---|\n| Bolts M8 | 20.00 | |\n| Delivery || 5.00",
        '<table><thead><tr><th>Item<th>Debit<th>Credit</thead><tr><td>Bolts M8<td colspan="2">20.00'
        '<tr><td colspan="2">Delivery</td><td>5.00</td',
        '<table><tr><td>Item<td>Debit<td>Credit<tr><td>Bolts M8<td rowspan="2">20.00<td><tr><td>Delivery<td>5.00',
    ],
)
def test_a_table_keeps_its_rows_and_columns(table):
    recognition, rows = read(f"Statement of account\n\n{table}")
    lefts = {word.text: word.box[0] for word in recognition.words}
    cells = [[cell.strip() for cell in row.split("|") if cell.strip()] for row in rows]
    assert cells == [["Statement of account"], ["Item", "Debit", "Credit"], ["Bolts M8", "20.00"], ["Delivery", "5.00"]]
    assert lefts["20.00"] == lefts["Debit"] < lefts["5.00"] == lefts["Credit"]


def test_a_line_for_each_cell_is_no_loop_but_endless_rows_are():
    rows = [(number, number + 10, number + 20) for number in range(8)]
    recognition, _ = read(html_table(*rows))
    assert LOOP not in recognition.notices and len(recognition.words) == 24
    recognition, rows = read("Northwind Paper Limited\n" + html_table(*[("Bolts", "20.00")] * 60))
    assert LOOP in recognition.notices and len(rows) == 2


PIECES = ["<table>", "</table>", "<tr>", "<td", ">", "<td rowspan=9999 colspan=9999>", "|", "\n", "**", "a", " ", "\\"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_markup_gives_boxes_inside_the_print(text):
    left, top, right, bottom = MARKS.bounds
    assert len(with_printed_rows(text)) == len(text)
    for word in placed(text):
        assert left <= word.box[0] < word.box[2] <= right + 1 and top <= word.box[1] < word.box[3] <= bottom + 1


def test_lighton_ocr_is_shown_the_page_with_no_words(tmp_path, tmp_path_factory, monkeypatch):
    asked, chat_request = [], vision_reader.chat_request

    def short_request(parts, **options):
        asked.append(parts)
        return chat_request(parts, **options | {"max_tokens": 8})

    monkeypatch.setattr(vision_reader, "chat_request", short_request)
    PAGE.save(tmp_path / "page.png")
    document = treadle.read(tmp_path / "page.png", reader=built("lighton_ocr", tmp_path_factory.getbasetemp())[0])
    assert {tuple(map(type, parts)) for parts in asked} == {(treadle.Image,)}
    assert any("stopped after 8 tokens" in notice for notice in document.notices)
