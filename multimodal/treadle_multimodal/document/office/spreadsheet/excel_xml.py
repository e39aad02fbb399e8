"""Reads the XML Spreadsheet 2003 format, which business programs often export under the name .xls."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime

from openpyxl.utils.datetime import to_excel

from treadle_multimodal.document.office.blocks import raised
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.package import Element, attribute, local_name, parse_file
from treadle_multimodal.document.office.spreadsheet.number_formats import format_code, format_value
from treadle_multimodal.document.office.spreadsheet.sheet import MAX_COLUMNS, Sheet, margin_text

NAMED_FORMATS = {
    "General Number": "General",
    "General Date": format_code(22, None),
    "Long Date": "dddd, mmmm d, yyyy",
    "Medium Date": "d-mmm-yy",
    "Short Date": format_code(14, None),
    "Long Time": "h:mm:ss AM/PM",
    "Medium Time": "h:mm AM/PM",
    "Short Time": "h:mm",
    "Currency": "#,##0.00",  # its sign is that of the computer's region
    "Euro Currency": "[$€]#,##0.00",
    "Fixed": "0.00",
    "Standard": "#,##0.00",
    "Percent": "0.00%",
    "Scientific": "0.00E+00",
    "Yes/No": '"Yes";"Yes";"No"',
    "True/False": '"True";"True";"False"',
    "On/Off": '"On";"On";"Off"',
}
SHEET_START = re.compile(r"<(?:ss:)?Worksheet\s")
FILLED_CELL = re.compile(r'Type="\w+">-?\w')


def read(text: str, context: ReadContext) -> None:
    for xml in SHEET_START.split(text):  # before the parser takes many times the memory
        if "Hidden</" not in xml:
            context.check_cells(sum(1 for _ in FILLED_CELL.finditer(xml)))
    workbook = parse_file(text, context)
    codes: dict[str, str] = {}
    for style in workbook.iterfind("{*}Styles/{*}Style"):  # a parent comes before the styles that are based on it
        inherited = codes.get(attribute(style, "Parent", "Default"), "General")
        number_format = style.find("{*}NumberFormat")
        code = inherited if number_format is None else attribute(number_format, "Format", "General")
        codes[attribute(style, "ID")] = NAMED_FORMATS.get(code, code)
    for source in workbook.iterfind("{*}Worksheet"):
        sheet = Sheet(attribute(source, "Name"), context)
        if "Hidden" in source.findtext("{*}WorksheetOptions/{*}Visible", ""):
            sheet.leave_out()
            continue
        for table in source.iterfind("{*}Table"):
            _read_table(table, sheet, codes)
        sheet.headers = [margin_text(attribute(found, "Data")) for found in source.iterfind("*/*/{*}Header")]
        sheet.footers = [margin_text(attribute(found, "Data")) for found in source.iterfind("*/*/{*}Footer")]
        sheet.finish()


def _read_table(table: Element, sheet: Sheet, codes: dict[str, str]) -> None:
    column_styles: dict[int, str] = {}
    for columns, column in _numbered(table.iterfind("{*}Column"), "Span"):
        columns = columns[: max(MAX_COLUMNS + 1 - columns.start, 0)]
        column_styles |= dict.fromkeys(columns, attribute(column, "StyleID"))
        sheet.hidden_columns.update(columns if attribute(column, "Hidden") == "1" else ())
    for rows, row in _numbered(table.iterfind("{*}Row"), "Span"):
        sheet.hidden_rows.update(rows[:1] if attribute(row, "Hidden") == "1" else ())
        for columns, cell in _numbered(row.iterfind("{*}Cell"), "MergeAcross"):
            place = rows.start, columns.start
            if (data := cell.find("{*}Data")) is not None:
                style = attribute(cell, "StyleID") or attribute(row, "StyleID") or column_styles.get(columns.start)
                code = codes.get(style or attribute(table, "StyleID", "Default"), "General")
                sheet.set(*place, _shown(data, code), data.text)
            elif attribute(cell, "Formula"):
                sheet.add_uncalculated(*place)
            for comment in cell.iterfind("{*}Comment"):
                sheet.add_comment(*place, _text(comment))


def _numbered(elements: Iterable[Element], further: str) -> Iterator[tuple[range, Element]]:
    """Yields each row, column or cell with the numbers that it takes. Its attribute `further` counts all but one."""
    numbers = range(1)
    for element in elements:
        start = max(int(attribute(element, "Index", "0")), numbers.stop)
        numbers = range(start, start + max(int(attribute(element, further, "0")), 0) + 1)
        yield numbers, element


def _shown(data: Element, code: str) -> str:
    kind, text = attribute(data, "Type"), _text(data)
    try:
        if kind == "DateTime":
            moment = datetime.fromisoformat(text.strip()).replace(tzinfo=None)
            serial = to_excel(moment.time() if moment.year < 1900 else moment)  # type: ignore[no-untyped-call]
            return format_value(serial, format_code(22 if serial % 1 else 14, None) if code == "General" else code)
        if kind in ("Number", "Boolean"):
            return format_value(float(text) if kind == "Number" else bool(int(text)), code)
    except ValueError:  # exports give a column one type, also where a cell is empty or has words
        pass
    return format_value(text, code)


def _text(element: Element) -> str:
    """The text of a value or a comment, in which HTML's tags may mark parts."""
    text = (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)
    return raised(text) if local_name(element) == "Sup" else text
