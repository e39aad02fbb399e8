"""RTF documents."""

import io

import PIL.Image
import pytest

from treadle_multimodal.document.office import read_office
from treadle_multimodal.document.office.rtf import markup
from treadle_types.errors import MediaError


def read(body):
    document = read_office(rb"{\rtf1\ansi\ansicpg1252 " + body + b"}", "a.rtf")
    return document.sections[0].blocks, document.notices


def row(edges, *cells):
    widths = "".join(rf"\cellx{edge}" for edge in edges)
    return (rf"\trowd{widths}\pard\intbl " + "".join(rf"{cell}\cell " for cell in cells) + r"\row ").encode()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (rb"M\'fcller \u8364? \u-10179?\u-8704? " + b"\x80 \\{a\\}", "Müller € 😀 € {a}"),
        (rb"Total {\deleted 1\u8364?}{\revised 20}\deleted 9\plain .00", "Total 20.00"),
        (rb"{\listtext 1.\tab}Pay\par{\listtext\u-3913?\tab}Now\tab 5", "1. Pay\n- Now | 5"),
        (rb"{\header Northwind\par}Total", "Northwind\n\nTotal"),
        (rb"4,250{\super 1}{\*\footnote net\par price}each", "4,250 1 [net price] each"),
        (rb"4,250{\up6 1} and 10\up 6\up0 5 or 7\up8 2\plain 3", "4,250 1 and 10 6 5 or 7 2 3"),
        (rb"1{\super st} 2{\up6 n}{\up6 d} {\super 1}a{\super 2}", "1st 2nd 1 a 2"),
        (rb"4,{\up2 25}0 {\up6 1,}{\up6 000{\super 2}}", "4,250 1,000 2"),
        (rb"{\shp{\*\shpinst{\sp{\sn a}{\sv 1}}{\shptxt Due}}{\shprslt Due}}now", "Due\nnow"),
        (rb'{\field{\*\fldinst{HYPERLINK "http://a.example"}}{\fldrslt{\ul Pay}}}{\*\unknown x}', "Pay"),
    ],
)
def test_the_text_is_what_a_word_processor_shows(body, text):
    assert read(body) == ([text], [])


def test_a_table_keeps_its_empty_cells_and_the_columns_after_a_merged_one():
    edges = 2000, 4000, 6000
    rows = row(edges, "Item", "Debit", "Credit") + row(edges, r"Nuts\par M6", "", "5") + row((4001, 6000), "Sum", "5")
    assert read(rows + rb"\pard Thanks")[0] == ["Item | Debit | Credit\nNuts M6 | | 5\nSum | | 5\n\nThanks"]


def test_pictures_are_kept_and_what_is_left_out_is_named():
    PIL.Image.new("L", (60, 60)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    pictures = rb"{\*\shppict{\pict{\*\blipuid 0a}\pngblip %s}}{\nonshppict{\pict 01}}" % png.hex("\n", 39).encode()
    blocks, notices = read(rb"A{\v secret}%s{\pict\bin%d %s}{\pict\emfblip 01}" % (pictures, len(png), png))
    assert blocks == ["A", png, png]
    assert "hidden text" in notices[0] and "1 picture in a format such as EMF" in notices[1]


def test_a_file_that_is_truncated_or_past_a_limit_is_refused(monkeypatch):
    with pytest.raises(MediaError, match="is damaged"):
        read(b"{Total 1")
    with pytest.raises(MediaError, match="3,000,000 control words"):
        read(b"{}" * 3_000_000)
    with pytest.raises(MediaError, match="1,000 groups inside"):
        read(b"{" * 1000 + b"}" * 1000)
    monkeypatch.setattr(markup, "MAX_MARKUP", 100)
    with pytest.raises(MediaError, match="100 characters"):
        read(b"a" * 100)
