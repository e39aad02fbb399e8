"""Reads an Excel 2003 or earlier workbook, with a section for each sheet."""

import io
from typing import Any

import xlrd

from treadle_multimodal.document.office.blocks import raised
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.spreadsheet.number_formats import format_code, format_value
from treadle_multimodal.document.office.spreadsheet.sheet import Sheet
from treadle_multimodal.document.office.spreadsheet.xls_records import (
    XlsExtras,
    without_unneeded_records,
    workbook_stream,
)
from treadle_multimodal.document.office.symbol_fonts import in_font

SUPERSCRIPT = 1
EXCEL_5 = 50  # earlier versions have no built-in formats
REGIONAL_CURRENCY_FORMATS = {*range(5, 9), *range(41, 45)}  # built in, but the file stores its own region's


def read(data: bytes, context: ReadContext) -> None:
    extras = XlsExtras(stream := workbook_stream(data), context)
    book = xlrd.open_workbook(
        file_contents=without_unneeded_records(stream),
        formatting_info=True,
        on_demand=True,
        ragged_rows=True,
        logfile=io.StringIO(),
    )
    with book:
        fonts = {font.font_index: font.name for font in book.font_list}
        styles = {xf.xf_index: (_format_code(book, xf.format_key), fonts.get(xf.font_index, "")) for xf in book.xf_list}
        for index in range(book.nsheets):
            source = book.sheet_by_index(index)
            sheet = Sheet(source.name, context)
            if source.visibility:
                sheet.leave_out()
            else:
                _read_cells(source, sheet, styles, bool(book.datemode))
                extras.add_to(sheet, index)
                sheet.finish()
            book.unload_sheet(index)
    if extras.chart_sheets:
        context.notice("sheets that are only a chart were not read")


def _format_code(book: Any, number: int) -> str:
    stored = book.format_map.get(number)
    is_own = number > 58 or book.biff_version < EXCEL_5 or number in REGIONAL_CURRENCY_FORMATS
    return format_code(number, stored.format_str if stored and is_own else None)


def _read_cells(source: Any, sheet: Sheet, styles: dict[int, tuple[str, str]], is_1904: bool) -> None:
    sheet.hidden_rows.update(row + 1 for row, info in source.rowinfo_map.items() if info.hidden)
    sheet.hidden_columns.update(column + 1 for column, info in source.colinfo_map.items() if info.hidden)
    for row in range(source.nrows):
        for column, kind in enumerate(source.row_types(row)):
            if kind in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK):
                continue
            value = source.cell_value(row, column)
            code, font = styles.get(source.cell_xf_index(row, column), ("", ""))
            if kind == xlrd.XL_CELL_TEXT:
                value = in_font(_rich_text(value, source.rich_text_runlist_map.get((row, column)), source.book), font)
            elif kind == xlrd.XL_CELL_ERROR:
                value = xlrd.error_text_from_code.get(value, "#N/A")
            elif kind == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            sheet.set(row + 1, column + 1, format_value(value, code, is_1904), value)
    merged = source.merged_cells
    sheet.merge((range(top + 1, bottom + 1), range(left + 1, right + 1)) for top, bottom, left, right in merged)
    for (row, column), note in sorted(source.cell_note_map.items()):
        sheet.add_comment(row + 1, column + 1, note.text)


def _rich_text(text: str, runs: list[tuple[int, int]] | None, book: Any) -> str:
    """Sets a string's superscripts apart. Each run is the offset at which it starts, and its font."""
    end = len(text)
    for start, font in reversed(runs or []):
        if font < len(book.font_list) and book.font_list[font].escapement == SUPERSCRIPT:
            text = text[:start] + raised(text[start:end]) + text[end:]
        end = start
    return text
