"""Reads an OpenDocument text, spreadsheet, presentation or drawing. Its cells store their text as it is shown."""

import re

from odfdo import Element, Row

from treadle_multimodal.document.office.blocks import Block, labelled, text_of
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.opendocument.elements import (
    attribute,
    check_cell_count,
    local_name,
    numbered,
    odf_root,
)
from treadle_multimodal.document.office.opendocument.styles import OpenDocumentStyles
from treadle_multimodal.document.office.opendocument.text import TextReader, is_shape
from treadle_multimodal.document.office.package import parse, parse_file, unpack
from treadle_multimodal.document.office.shape_order import PlacedShape, in_reading_order
from treadle_multimodal.document.office.spreadsheet.sheet import MAX_COLUMNS, Sheet, margin_line
from treadle_types.errors import MediaError

POINTS = {"cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72.0, "pt": 1.0, "pc": 12.0, "px": 0.75}
PRINT_FIELDS = "sheet-name", "page-number", "page-count", "date", "time", "title", "file-name"
COLLAPSED = "collapse", "filter"  # the visibility of a row or column that is hidden


def read(source: bytes | str, context: ReadContext) -> None:
    if isinstance(source, str):  # a flat file, whose one root holds the content, the styles and the pictures
        check_cell_count(source.encode(), context)
        root = odf_root(parse_file(source, context))
        _FileReader(root, root, {}, context).read()
        return
    parts = unpack(source, context)
    if b"encryption-data" in parts.get("META-INF/manifest.xml", b""):
        raise MediaError(
            f"{context.name} is an OpenDocument file with a password, which is not supported; save it without one"
        )
    check_cell_count(parts["content.xml"], context)
    content, shared = parse(parts["content.xml"]), parse(parts.get("styles.xml") or b"<styles/>")
    _FileReader(odf_root(content), odf_root(shared), parts, context).read()


class _FileReader:
    def __init__(self, content: Element, shared: Element, parts: dict[str, bytes], context: ReadContext) -> None:
        self._context = context
        self._content = content
        masters = shared.get_elements("office:master-styles/style:master-page")
        self._masters = {attribute(page, "style:name"): page for page in masters}
        self._text = TextReader(parts, content, OpenDocumentStyles(shared, content), context)
        # The two parts number their automatic styles separately.
        self._master_text = TextReader(parts, shared, OpenDocumentStyles(shared), context)

    def read(self) -> None:
        for body in self._content.get_elements("office:body/*"):
            if (kind := local_name(body)) == "text":
                self._read_text(body)
            elif kind == "spreadsheet":
                for table in body.get_elements("table:table"):
                    self._read_sheet(table)
            else:
                for number, page in enumerate(body.get_elements("draw:page"), 1):
                    self._read_page(page, f"{'slide' if kind == 'presentation' else 'page'} {number}")

    def _read_text(self, body: Element) -> None:
        blocks = self._text.blocks(body.children)
        styled = body.get_elements("descendant::*[self::text:p or self::text:h or self::table:table]")
        names = [self._text.styles.setting(found, "style:master-page-name") for found in styled]
        names[:1] = [names[0] if names and names[0] else next(iter(self._masters), "")]
        names += [attribute(self._masters.get(name), "style:next-style-name") for name in dict.fromkeys(names)]
        masters = [self._masters[name] for name in dict.fromkeys(names) if name in self._masters]
        headers, footers = (
            [block for blocks in self._margins(masters, kind) for block in (*blocks, "")]
            for kind in ("header", "footer")
        )
        self._context.add_section(None, [*headers, *blocks, "", *self._text.notes, "", *footers, *self._text.comments])

    def _margins(self, masters: list[Element], kind: str) -> list[tuple[Block, ...]]:
        """The blocks of each header or footer that is in use, once."""
        found = [margin for master in masters for margin in master.children if local_name(margin).startswith(kind)]
        shown = (tuple(self._master_text.blocks(margin.children)) for margin in filter(_is_shown, found))
        return list(dict.fromkeys(shown))

    def _read_sheet(self, table: Element) -> None:
        sheet = Sheet(attribute(table, "table:name"), self._context)
        if self._text.styles.setting(table, "table:display") == "false":
            sheet.leave_out()
            return
        for numbers, column in numbered(table, "column"):
            if attribute(column, "table:visibility") in COLLAPSED:
                sheet.hidden_columns.update(range(numbers.start, min(numbers.stop, MAX_COLUMNS + 1)))
        sheet.drawings += [(0, self._text.shape_blocks(shape)) for shape in table.get_elements("table:shapes/*")]
        for numbers, row in numbered(table, "row"):
            self._read_row(row, numbers, sheet)
        if master := self._masters.get(self._text.styles.setting(table, "style:master-page-name")):
            for field in master.get_elements("descendant::text:*"):
                if local_name(field) in PRINT_FIELDS:
                    field.text = ""
            sheet.headers, sheet.footers = (self._sheet_margins(master, kind) for kind in ("header", "footer"))
        sheet.finish()

    def _sheet_margins(self, master: Element, kind: str) -> list[Block]:
        margins = self._margins([master], kind)
        lines = [margin_line(block for block in blocks if isinstance(block, str)) for blocks in margins]
        return [*lines, *(block for blocks in margins for block in blocks if isinstance(block, bytes))]

    def _read_row(self, row: Row, numbers: range, sheet: Sheet) -> None:
        filled: list[tuple[range, str]] = []
        for columns, cell in numbered(row, "cell"):
            content = []
            for child in cell.children:
                if local_name(child) == "annotation":
                    sheet.add_comment(numbers[0], columns[0], text_of(self._text.blocks(child.children)))
                elif is_shape(child):
                    sheet.drawings.append((numbers[0], self._text.shape_blocks(child)))
                else:
                    content.append(child)
            if text := text_of(self._text.cell_blocks(cell, content)):
                filled.append((columns, text))
            elif not content and cell.formula and cell.type != "string":
                sheet.add_uncalculated(numbers[0], columns[0])
        if not filled:
            return
        self._context.check_cells(len(numbers) * sum(len(columns) for columns, _ in filled))
        if attribute(row, "table:visibility") in COLLAPSED:
            sheet.hidden_rows.update(numbers)
        for number in numbers:
            for columns, text in filled:
                for column in columns:
                    sheet.set(number, column, text)

    def _read_page(self, page: Element, name: str) -> None:
        if self._text.styles.setting(page, "presentation:visibility") == "hidden":
            self._context.notice(f"{name} is hidden, and was not read")
            self._context.add_section(name, [])
            return
        blocks = _shape_blocks(page.get_elements("draw:*"), self._text)
        # A logo or an address that is on every slide is read once.
        if master := self._masters.pop(attribute(page, "draw:master-page-name"), None):
            blocks += _shape_blocks(master.get_elements("draw:*[not(@presentation:class)]"), self._master_text)
        shapes = page.get_elements("presentation:notes/*[not(@presentation:class != 'notes')]")
        notes = labelled("Notes:", [block for shape in shapes for block in self._text.shape_blocks(shape)])
        annotations = [found for found in page.children if local_name(found) == "annotation"]
        comments = [labelled("Comment:", self._text.blocks(found.children)) for found in annotations]
        self._context.add_section(name, [*blocks, "", *notes, *(block for found in comments for block in found)])


def _shape_blocks(shapes: list[Element], text: TextReader) -> list[Block]:
    placed = []
    for shape in shapes:
        is_group = shape.tag == "draw:g"
        blocks = _shape_blocks(shape.get_elements("draw:*"), text) if is_group else text.shape_blocks(shape)
        first = shape.get_element("descendant-or-self::*[@svg:y]") or shape  # a group has no place
        left, top, height = (_points(attribute(first, f"svg:{name}")) for name in ("x", "y", "height"))
        placed.append(PlacedShape(blocks, left, top, height, attribute(shape, "presentation:class") == "title"))
    return in_reading_order(placed)


def _is_shown(margin: Element) -> bool:
    return attribute(margin, "style:display") != "false"


def _points(length: str) -> float:
    found = re.fullmatch(r"(-?\d*\.?\d+)([a-z]+)", length)
    return float(found[1]) * POINTS.get(found[2], 1) if found else 0
