"""Reads an Excel workbook in the xlsx format, with a section for each sheet.

openpyxl's parser of worksheets reads the rows, cells and values. Its `load_workbook` is not used, as that refuses files
whose styles it finds invalid, and in read-only mode does not say what is hidden or merged.
"""

import io
from collections.abc import Callable
from datetime import date, time, timedelta
from typing import Any, cast

from lxml import etree
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601, to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import CELL_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser  # private, so a test pins them
from openpyxl.xml.constants import SHEET_MAIN_NS

from treadle_multimodal.document.office.blocks import raised
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.ooxml.drawings import drawing_blocks
from treadle_multimodal.document.office.ooxml.parts import (
    Part,
    main_part,
    related,
    related_elements,
    related_parts,
    without_alternatives,
)
from treadle_multimodal.document.office.ooxml.sheet_pictures import cell_pictures, margin_pictures
from treadle_multimodal.document.office.package import Element, attribute, local_name, parse
from treadle_multimodal.document.office.spreadsheet.number_formats import format_code, format_value
from treadle_multimodal.document.office.spreadsheet.sheet import MAX_COLUMNS, Sheet, margin_text
from treadle_multimodal.document.office.symbol_fonts import in_font

TRUE = ("1", "true")
# openpyxl reads these values only as digits. A number that is not finite, with either sign, is shown as an error.
IN_DIGITS = {"true": "1", "false": "0", "nan": "1e999", "inf": "1e999", "infinity": "1e999"}
READ_TAGS = ["row", "col", "mergeCell", "headerFooter", "legacyDrawingHF", "oleObject", "control"]
VALUE_PARSERS: dict[str, Callable[[str], object]] = {"n": float, "b": int, "d": from_ISO8601}
FILLED_CELLS = etree.XPath("*[*]")
HAS_UNNUMBERED_VALUE = etree.XPath("boolean(*[*][not(string(@r))])")


def read(data: bytes, context: ReadContext) -> None:
    workbook = main_part(data, context)
    root = parse(workbook.blob)
    reader = _WorkbookReader(workbook, root, context)
    for entry in root.iterfind("{*}sheets/{*}sheet"):
        sheet = Sheet(entry.get("name", ""), context)
        if entry.get("state", "visible") != "visible":
            sheet.leave_out()
        elif not attribute(entry, "id"):  # a module of macros, which Excel 5 listed as a sheet
            continue
        elif (part := related(workbook, entry)) is None:
            raise ValueError(f"sheet {sheet.name} is missing")
        else:
            reader.read_sheet(part, sheet)
            sheet.finish()


class _WorkbookReader:
    def __init__(self, workbook: Part, root: Element, context: ReadContext) -> None:
        self._is_1904 = attribute(root.find("{*}workbookPr"), "date1904") in TRUE
        # Programs that cannot calculate store 0 or nothing for each formula, and ask for a calculation on opening.
        is_uncalculated = attribute(root.find("{*}calcPr"), "fullCalcOnLoad") in TRUE
        self._missing_values = (None, 0) if is_uncalculated else (None,)
        self._context = context
        self._strings = [_rich_text(string) for string in related_elements(workbook, "sharedStrings", "si")]
        self._pictures = cell_pictures(workbook)
        custom = {
            int(found.get("numFmtId", "0")): found.get("formatCode", "")
            for formats in related_elements(workbook, "styles", "numFmts")
            for found in formats
        }
        fonts = [font for found in related_elements(workbook, "styles", "fonts") for font in found]
        names = {str(index): attribute(font.find("{*}name"), "val") for index, font in enumerate(fonts)}
        self._styles: dict[int, tuple[str, str]] = {}  # a number format and a font
        for index, style in enumerate(xf for found in related_elements(workbook, "styles", "cellXfs") for xf in found):
            number = int(style.get("numFmtId", "0"))
            self._styles[index] = format_code(number, custom.get(number)), names.get(style.get("fontId", "0"), "")

    def read_sheet(self, part: Part, sheet: Sheet) -> None:
        self._context.check_cells(part.blob.count(b"</v>") + part.blob.count(b"</is>"))
        tags = [f"{{*}}{tag}" for tag in READ_TAGS]
        merged: list[Any] = []
        parser = WorkSheetParser(source := io.BytesIO(part.blob), self._strings, data_only=True)
        for _, element in etree.iterparse(source, tag=tags, resolve_entities=False):
            if (tag := local_name(element)) == "row":
                self._read_row(element, parser, sheet)
            elif tag == "col" and element.get("hidden") in TRUE:
                first, last = max(int(element.get("min", "1")), 1), min(int(element.get("max", "0")), MAX_COLUMNS)
                sheet.hidden_columns.update(range(first, last + 1))
            elif tag == "mergeCell":
                merged.append(range_boundaries(element.get("ref", "A1")))
            elif tag == "headerFooter":
                sheet.headers = [margin_text(text.text or "") for text in element if "Header" in local_name(text)]
                sheet.footers = [margin_text(text.text or "") for text in element if "Footer" in local_name(text)]
            elif tag == "legacyDrawingHF" and (drawing := related(part, element)):
                for is_footer, picture in margin_pictures(drawing):
                    (sheet.footers if is_footer else sheet.headers).extend(self._context.picture(picture))
            elif tag in ("oleObject", "control") and next(element.iterancestors("{*}Fallback"), None) is None:
                self._context.leave_out("embedded object{s}")
            element.clear()
        spans = filter(all, merged)  # a range of whole rows or columns has no bounds one way
        sheet.merge((range(top, bottom + 1), range(left, right + 1)) for left, top, right, bottom in spans)
        self._read_drawings(part, sheet)
        _read_comments(part, sheet)

    def _read_row(self, row: Element, parser: Any, sheet: Sheet) -> None:
        number, cells = parser.parse_row(_normalized(row))
        if parser.row_dimensions.pop(str(number), {}).get("hidden") in TRUE:
            sheet.hidden_rows.add(number)
        for element, cell in zip(row, cells, strict=True):
            value = "".join(map(_rich_text, element.iterchildren("{*}is"))) or cell["value"]
            is_hidden = number in sheet.hidden_rows or cell["column"] in sheet.hidden_columns
            if (metadata := element.get("vm", "")) in self._pictures and not is_hidden:
                sheet.drawings.append((number, self._context.picture(self._pictures[metadata])))
            elif value in self._missing_values and _lacks_result(element):
                sheet.add_uncalculated(number, cell["column"])
            elif value is not None:
                sheet.set(number, cell["column"], self._shown(value, cell["style_id"] or 0), value)

    def _shown(self, value: Any, style: int) -> str:
        code, font = self._styles.get(style, ("General", ""))
        if isinstance(value, str):
            value = in_font(unescape(value), font)
        elif isinstance(value, date | time | timedelta):
            value = to_excel(value, MAC_EPOCH if self._is_1904 else WINDOWS_EPOCH)  # type: ignore[no-untyped-call]
            code = format_code(22 if value % 1 else 14, None) if code == "General" else code
        return format_value(value, code, self._is_1904)

    def _read_drawings(self, part: Part, sheet: Sheet) -> None:
        for drawing in related_parts(part, "drawing"):
            for anchor in without_alternatives(parse(drawing.blob)):
                blocks = drawing_blocks(anchor, drawing, self._context)
                sheet.drawings.append((int(anchor.findtext("{*}from/{*}row") or 0) + 1, blocks))


def _normalized(row: Element) -> Element:
    """Rewrites what openpyxl would refuse or misread in a row."""
    if not HAS_UNNUMBERED_VALUE(row):  # no value needs the empty cells for its place, and they can be most of a sheet
        row[:] = cast(list[Element], FILLED_CELLS(row))
    if row.tag != ROW_TAG:  # its cells would seem to be empty
        for element in row.iter("*"):
            element.tag = f"{{{SHEET_MAIN_NS}}}{local_name(element)}"
    if row.get("r") == "":
        del row.attrib["r"]
    for cell in list(row):
        if cell.tag != CELL_TAG:
            row.remove(cell)
        elif (kind := cell.get("t", "n")) == "inlineStr":  # read by `_rich_text`, which sets a superscript apart
            cell.set("t", "str" if cell.findtext(VALUE_TAG) else "n")
        elif kind in VALUE_PARSERS and (value := cell.find(VALUE_TAG)) is not None and value.text:
            text = IN_DIGITS.get(value.text.strip().lstrip("+-").lower(), value.text)
            try:
                VALUE_PARSERS[kind](text)
                value.text = text
            except ValueError:  # exports give a column one type, also where a cell has words
                cell.set("t", "str")
    return row


def _lacks_result(cell: Element) -> bool:
    """Whether a cell with no value has a formula, and one whose result is not just an empty string."""
    return cell.find("{*}f") is not None and not (cell.get("t") == "str" and cell.find("{*}v") is not None)


def _read_comments(part: Part, sheet: Sheet) -> None:
    threads = related_elements(part, "threadedComment", "threadedComment")
    comments = [(found.get("ref", "A1"), found.findtext("{*}text") or "") for found in threads]
    threaded = {cell for cell, _ in comments}  # these cells also have a copy for older versions
    for comment in related_elements(part, "comments", "comment"):
        if (cell := comment.get("ref", "A1")) not in threaded:
            comments += [(cell, _rich_text(text)) for text in comment.iterfind("{*}text")]
    for cell, text in comments:
        sheet.add_comment(*coordinate_to_tuple(cell.partition(":")[0]), text)


def _rich_text(string: Element) -> str:
    """The text of a string's runs, without the reading aids of Japanese."""
    pieces = []
    for child in string:
        if (tag := local_name(child)) == "t":
            pieces.append(child.text or "")
        elif tag == "r":
            is_raised = attribute(child.find("{*}rPr/{*}vertAlign"), "val") == "superscript"
            text = in_font(child.findtext("{*}t") or "", attribute(child.find("{*}rPr/{*}rFont"), "val"))
            pieces.append(raised(text) if is_raised else text)
    return "".join(pieces)
