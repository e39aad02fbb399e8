"""The forms of xls that programs other than today's Excel write."""

import struct

import pytest

import treadle
from tests.multimodal.containers import compound_file
from treadle_types.errors import MediaError

END = (0x0A, b"")
NUMBER = (0x203, struct.pack("<3Hd", 0, 1, 0, 12.5))


def records(*items):
    return b"".join(struct.pack("<HH", kind, len(content)) + content for kind, content in items)


def begin(version, contents):
    return 0x809, struct.pack("<HH4x", version, contents)


def excel_97(shared=(), in_sheet=(), version=0x600):
    def head(offset):
        return records(
            begin(version, 5), (0xE0, bytes(20)), *shared, (0x85, struct.pack("<I2xB", offset, 1) + b"\0A"), END
        )

    return compound_file({"Workbook": head(len(head(0))) + records(begin(version, 0x10), NUMBER, *in_sheet, END)})


def read(data):
    return treadle.read(data, reader="none").text


def test_an_export_may_be_records_with_no_container():
    label = 0x204, struct.pack("<4H", 0, 0, 0, 6) + "Müller".encode("latin-1")
    assert read(records(begin(0, 0x10), label, NUMBER, END)) == "Sheet Sheet 1:\nMüller | 12.5"


@pytest.mark.parametrize(
    "record",
    [(0xFC, struct.pack("<II", 0, 1761)), (0x18, struct.pack("<3xBH8x", 1, 9) + b"\0a\x2d" + bytes(8))],
    ids=["a false count of strings", "a name for a relative range"],
)
def test_a_record_that_is_not_shown_cannot_spoil_the_file(record):
    assert read(excel_97(shared=[record])) == "Sheet A:\n12.5"


def test_a_comment_may_be_padded():
    comment = [
        (0x5D, struct.pack("<4H14x4x", 0x15, 18, 25, 7)),
        (0x1B6, struct.pack("<10xHH4x", 4, 0)),
        (0x3C, b"\0Paid"),
        (0x1C, struct.pack("<4H", 0, 1, 0, 7) + bytes(5)),
    ]
    assert read(excel_97(in_sheet=comment)) == "Sheet A:\n12.5\n\nComment: (B1) Paid"


def test_a_superscript_is_a_word_of_its_own():
    fonts = [(0x31, struct.pack("<8xH4x", escapement) + b"\1\0A") for escapement in (0, 1)]
    strings = 0xFC, struct.pack("<IIHBH", 1, 1, 8, 8, 2) + b"4,2501ab" + struct.pack("<4H", 5, 1, 6, 0)
    assert read(excel_97([*fonts, strings], [(0xFD, bytes(10))])) == "Sheet A:\n4,250 1 ab | 12.5"


def test_the_first_pages_header_is_read_and_its_picture_is_a_notice():
    margins = struct.pack("<30x4H", 0, 0, 6, 3) + b"\6\0\1" + "Acme&G".encode("utf-16-le") + b"\3\0\0VAT"
    contents = treadle.read(excel_97(in_sheet=[(0x89C, margins)]), reader="none")
    assert contents.text == "Sheet A:\nAcme\n\n12.5\n\nVAT"
    assert "1 picture in a header or footer" in contents.notices[0]


def test_the_encryption_of_excel_95_is_named():
    with pytest.raises(MediaError, match="encrypted as by Excel 95"):
        read(excel_97(shared=[(0x2F, b"Y\xb3\n\x9a")], version=0x500))
