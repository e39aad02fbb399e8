"""Reads an OpenDocument text, spreadsheet, presentation or drawing. Its cells store their text as it is shown."""

import re

from lxml import etree

from treadle_multimodal.document.office.blocks import Block, labelled, text_of
from treadle_multimodal.document.office.context import Context
from treadle_multimodal.document.office.opendocument import grid
from treadle_multimodal.document.office.opendocument.changes import accept_deletions
from treadle_multimodal.document.office.opendocument.styles import Styles
from treadle_multimodal.document.office.opendocument.text import DRAWING, TextReader, is_shape
from treadle_multimodal.document.office.package import Element, attribute, local_name, parse, parse_file, unpack
from treadle_multimodal.document.office.shape_order import PlacedShape, in_reading_order
from treadle_multimodal.document.office.spreadsheet.sheet import MAX_COLUMNS, Sheet, margin_line
from treadle_types.errors import MediaError

POINTS = {"cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72.0, "pt": 1.0, "pc": 12.0, "px": 0.75}
VALUE_ATTRIBUTES = ("string-value", "date-value", "time-value", "boolean-value", "value")
PRINT_FIELDS = [
    f"{{*}}{tag}" for tag in ("sheet-name", "page-number", "page-count", "date", "time", "title", "file-name")
]


def read(source: bytes | str, context: Context) -> None:
    if isinstance(source, str):  # a flat file, whose one root holds the content, the styles and the pictures
        root = parse_file(source, context)
        _FileReader(root, root, {}, context).read()
        return
    parts = unpack(source, context)
    if b"encryption-data" in parts.get("META-INF/manifest.xml", b""):
        raise MediaError(
            f"{context.name} is an OpenDocument file with a password, which is not supported; save it without one"
        )
    _FileReader(parse(parts["content.xml"]), parse(parts.get("styles.xml") or b"<styles/>"), parts, context).read()


class _FileReader:
    def __init__(self, content: Element, shared: Element, parts: dict[str, bytes], context: Context) -> None:
        self._context = context
        accept_deletions(content)
        self._content = content
        self._masters = {attribute(page, "name"): page for page in shared.iterfind("{*}master-styles/{*}master-page")}
        self._text = TextReader(parts, self._content, Styles([shared, self._content]), context)
        # The two parts number their automatic styles separately.
        self._master_text = TextReader(parts, shared, Styles([shared]), context)

    def read(self) -> None:
        for body in self._content.iterfind("{*}body/*"):
            if (kind := local_name(body)) == "text":
                self._read_text(body)
            elif kind == "spreadsheet":
                for table in body.iterfind("{*}table"):
                    self._read_sheet(table)
            else:
                for number, page in enumerate(body.iterfind("{*}page"), 1):
                    self._read_page(page, f"{'slide' if kind == 'presentation' else 'page'} {number}")

    def _read_text(self, body: Element) -> None:
        blocks = self._text.blocks(body)
        names = [
            self._text.styles.setting(found, "master-page-name") for found in body.iter("{*}p", "{*}h", "{*}table")
        ]
        names[:1] = [names[0] if names and names[0] else next(iter(self._masters), "")]
        names += [attribute(self._masters.get(name), "next-style-name") for name in dict.fromkeys(names)]
        masters = [self._masters[name] for name in dict.fromkeys(names) if name in self._masters]
        headers, footers = self._margins(masters, "header"), self._margins(masters, "footer")
        self._context.add_section(None, [*headers, *blocks, "", *self._text.notes, "", *footers, *self._text.comments])

    def _margins(self, masters: list[Element], kind: str) -> list[Block]:
        """The headers or the footers that are in use, each once."""
        found = [margin for master in masters for margin in master if local_name(margin).startswith(kind)]
        shown = [tuple(self._master_text.blocks(margin)) for margin in found if attribute(margin, "display") != "false"]
        return [block for blocks in dict.fromkeys(shown) for block in (*blocks, "")]

    def _read_sheet(self, table: Element) -> None:
        sheet = Sheet(attribute(table, "name"), self._context)
        if self._text.styles.is_hidden(table):
            sheet.leave_out()
            return
        for numbers, column in grid.columns(table):
            if grid.is_collapsed(column):
                sheet.hidden_columns.update(range(numbers.start, min(numbers.stop, MAX_COLUMNS + 1)))
        sheet.drawings += [(0, self._text.shape_blocks(shape)) for shape in table.iterfind("{*}shapes/*")]
        for numbers, row in grid.rows(table):
            self._read_row(row, numbers, sheet)
        if (master := self._masters.get(self._text.styles.setting(table, "master-page-name"))) is not None:
            etree.strip_elements(master, *PRINT_FIELDS, with_tail=False)
            sheet.headers, sheet.footers = (self._sheet_margins(master, kind) for kind in ("header", "footer"))
        sheet.finish()

    def _sheet_margins(self, master: Element, kind: str) -> list[str]:
        shown = [margin for margin in master.iterfind(f"{{*}}{kind}") if attribute(margin, "display") != "false"]
        return [margin_line(map(str, self._master_text.blocks(margin))) for margin in shown]

    def _read_row(self, row: Element, numbers: range, sheet: Sheet) -> None:
        filled: list[tuple[range, str]] = []
        for columns, cell in grid.cells(row):
            for child in list(cell):
                if local_name(child) == "annotation":
                    sheet.add_comment(numbers[0], columns[0], text_of(self._text.blocks(child)))
                    cell.remove(child)
                elif is_shape(child):
                    sheet.drawings.append((numbers[0], self._text.shape_blocks(child)))
                    cell.remove(child)
            if text := text_of(self._text.blocks(cell)) if len(cell) else _stored_value(cell):
                filled.append((columns, text))
            elif not len(cell) and attribute(cell, "formula") and attribute(cell, "value-type") != "string":
                sheet.add_uncalculated(numbers[0], columns[0])
        if not filled:
            return
        self._context.check_cells(len(numbers) * sum(len(columns) for columns, _ in filled))
        if grid.is_collapsed(row):
            sheet.hidden_rows.update(numbers)
        for number in numbers:
            for columns, text in filled:
                for column in columns:
                    sheet.set(number, column, text)

    def _read_page(self, page: Element, name: str) -> None:
        if self._text.styles.setting(page, "visibility") == "hidden":
            self._context.notice(f"{name} is hidden, and was not read")
            self._context.add_section(name, [])
            return
        blocks = _shape_blocks(page, self._text)
        # A logo or an address that is on every slide is read once.
        if (master := self._masters.pop(attribute(page, "master-page-name"), None)) is not None:
            master[:] = [shape for shape in master if not attribute(shape, "class")]  # without its placeholders
            blocks += _shape_blocks(master, self._master_text)
        shapes = [shape for shape in page.iterfind("{*}notes/*") if attribute(shape, "class") in ("", "notes")]
        notes = labelled("Notes:", [block for shape in shapes for block in self._text.shape_blocks(shape)])
        comments = [labelled("Comment:", self._text.blocks(found)) for found in page.iterfind("{*}annotation")]
        self._context.add_section(name, [*blocks, "", *notes, *(block for found in comments for block in found)])


def _shape_blocks(parent: Element, text: TextReader) -> list[Block]:
    shapes = []
    for shape in parent.iterfind(f"{DRAWING}*"):
        blocks = _shape_blocks(shape, text) if local_name(shape) == "g" else text.shape_blocks(shape)
        placed = next((member for member in shape.iter() if attribute(member, "y")), shape)  # a group has no place
        left, top, height = (_points(attribute(placed, name)) for name in ("x", "y", "height"))
        shapes.append(PlacedShape(blocks, left, top, height, attribute(shape, "class") == "title"))
    return in_reading_order(shapes)


def _points(length: str) -> float:
    found = re.fullmatch(r"(-?\d*\.?\d+)([a-z]+)", length)
    return float(found[1]) * POINTS.get(found[2], 1) if found else 0


def _stored_value(cell: Element) -> str:
    """Some programs write a cell's value and not its text."""
    return next(filter(None, (attribute(cell, name) for name in VALUE_ATTRIBUTES)), "")
