"""Reads the pictures, text boxes, comments, headers and footers of an xls file ([MS-XLS] and [MS-ODRAW])."""

import io
import re
import struct
from collections.abc import Iterator
from itertools import compress

import olefile

from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.spreadsheet.sheet import Sheet, margin_text
from treadle_types.errors import MediaError

# The types of a workbook's records.
BEGIN, END, CONTINUE, HEADER, FOOTER, OBJECT, TEXT = 0x809, 0x0A, 0x3C, 0x14, 0x15, 0x5D, 0x1B6
DRAWING_GROUP, DRAWING, NAME, NOTE, PASSWORD, STRINGS = 0xEB, 0xEC, 0x18, 0x1C, 0x2F, 0xFC
OTHER_MARGINS = 0x89C  # the header and footer of even pages, and of the first page
EXCEL_97, WORKSHEET, CHART_SHEET = 0x600, 0x10, 0x20
CHART_OBJECT, COMMENT_OBJECT = 5, 25
# The types of the records inside a drawing.
PICTURE_ENTRY, PROPERTIES, ANCHOR = 0xF007, 0xF00B, 0xF010
PICTURE_PROPERTY = 0x4104
PICTURE_START = re.compile(rb"\x89PNG|\xff\xd8\xff")

Record = tuple[int, list[bytes]]  # its type, and its content with each continuation


def workbook_stream(data: bytes) -> bytes:
    """A workbook's records. Early versions of Excel, and many exports, save them with no container."""
    if not data.startswith(olefile.MAGIC):
        return data
    with olefile.OleFileIO(io.BytesIO(data)) as container:
        return bytes(container.openstream("Workbook" if container.exists("Workbook") else "Book").read())


def without_unneeded_records(stream: bytes) -> bytes:
    """Gives an unknown type to records that are not needed from xlrd, which refuses some that Excel accepts.

    They stay in place, since the workbook finds its sheets by their offsets.
    """
    unneeded = (NAME, NOTE) if int.from_bytes(stream[4:6], "little") == EXCEL_97 else (NAME,)
    changed, position = bytearray(stream), 0
    while position + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, position)
        if kind in unneeded or (kind == STRINGS and size <= 8):  # a table with no strings may have a false count
            changed[position : position + 2] = b"\xff\xff"
        position += 4 + size
    return bytes(changed)


class XlsExtras:
    """A workbook's records, sorted by sheet."""

    def __init__(self, stream: bytes, context: ReadContext) -> None:
        self._context = context
        self._sheets: list[list[Record]] = []
        self.chart_sheets = 0
        group: list[bytes] = []
        kept: list[Record] = []
        depth = 0
        for kind, pieces in _records(stream):
            if kind == BEGIN and not depth:
                version, contents = struct.unpack_from("<HH", pieces[0])
                kept = []
                self._sheets += [kept] * (contents == WORKSHEET and version == EXCEL_97)
                self.chart_sheets += contents == CHART_SHEET
            elif kind == PASSWORD:
                raise MediaError(f"{context.name} is encrypted as by Excel 95, which is not supported; save it as xlsx")
            elif kind == DRAWING_GROUP:
                group += pieces
            elif depth == 1 and kind in (HEADER, FOOTER, OTHER_MARGINS, OBJECT, TEXT, NOTE, DRAWING):
                kept.append((kind, pieces))
            depth += (kind == BEGIN) - (kind == END)
        entries = [entry for kind, _, entry in _drawing_records(b"".join(group)) if kind == PICTURE_ENTRY]
        self._pictures = {number: _picture_file(entry) for number, entry in enumerate(entries, 1)}

    def add_to(self, sheet: Sheet, index: int) -> None:
        drawing: list[bytes] = []
        comments: dict[bytes, str] = {}  # by the id of their object
        last_object, last_id = 0, b""
        for kind, pieces in self._sheets[index] if index < len(self._sheets) else ():
            if kind == DRAWING:
                drawing += pieces
            elif kind == OBJECT:
                last_object, last_id = int.from_bytes(pieces[0][4:6], "little"), pieces[0][6:8]
                self._context.leave_out("chart{s}", last_object == CHART_OBJECT)
            elif kind == TEXT:
                text = _text(pieces[1:], int.from_bytes(pieces[0][10:12], "little"))
                if last_object == COMMENT_OBJECT:
                    comments[last_id] = text
                else:
                    sheet.drawings.append((1 << 16, list(text.splitlines())))
            elif kind == NOTE:
                row, column = struct.unpack_from("<HH", pieces[0])
                sheet.add_comment(row + 1, column + 1, comments.pop(pieces[0][6:8], ""))
            elif kind in (HEADER, FOOTER, OTHER_MARGINS):
                for margin, text in _margins(kind, pieces[0]):
                    (sheet.headers if margin == HEADER else sheet.footers).append(margin_text(text))
                    self._context.leave_out("picture{s} in a header or footer", text.replace("&&", "").count("&G"))
        for kind, count, content in _drawing_records(b"".join(drawing)):
            if kind == PROPERTIES:
                properties = dict(struct.iter_unpack("<HI", content[: 6 * min(count, len(content) // 6)]))
                number = properties.get(PICTURE_PROPERTY)
                sheet.drawings.append((0, self._context.picture(self._pictures.get(number)) if number else []))
            elif kind == ANCHOR and sheet.drawings:
                sheet.drawings[-1] = (int.from_bytes(content[6:8], "little") + 1, sheet.drawings[-1][1])


def _records(stream: bytes) -> Iterator[Record]:
    record: Record = (0, [])
    position = 0
    while position + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, position)
        if kind != CONTINUE:
            yield record
            record = (kind, [])
        record[1].append(stream[position + 4 : position + 4 + size])
        position += 4 + size
    yield record


def _margins(kind: int, record: bytes) -> Iterator[tuple[int, str]]:
    """Yields `HEADER` or `FOOTER`, and its text, for each that a record holds."""
    kinds = [kind]
    if kind == OTHER_MARGINS:  # four lengths, and then the strings that are not empty
        lengths = record[30:32], record[32:34], record[34:36], record[36:38]
        kinds, record = list(compress([HEADER, FOOTER] * 2, map(any, lengths))), record[38:]
    for margin in kinds:
        length = int.from_bytes(record[:2], "little")
        yield margin, _text([record[2:]], length)
        record = record[3 + length * (2 if record[2:3] == b"\1" else 1) :]


def _drawing_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields the type, the count of properties and the content of each record that does not hold others."""
    position = 0
    while position + 8 <= len(data):
        options, kind, size = struct.unpack_from("<HHI", data, position)
        position += 8
        if options & 0xF != 0xF:
            yield kind, options >> 4, data[position : position + size]
            position += size


def _picture_file(entry: bytes) -> bytes:
    """The PNG or JPEG file that follows an entry's headers, or nothing for another format."""
    found = PICTURE_START.search(entry, 61, 400)
    return entry[found.start() :] if found else b""


def _text(pieces: list[bytes], length: int) -> str:
    """Each piece starts with a byte that says whether its characters take one byte or two."""
    texts = (piece[1:].decode("utf-16-le" if piece[0] & 1 else "latin-1", "replace") for piece in pieces if piece)
    return "".join(texts)[:length]
