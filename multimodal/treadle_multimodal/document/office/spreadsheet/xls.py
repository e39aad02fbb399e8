"""Reads an Excel 95-2003 workbook, with a section for each sheet."""

import io
from typing import Any

import xlrd

from treadle_multimodal.document.office.context import Context
from treadle_multimodal.document.office.spreadsheet.number_formats import format_code, format_value
from treadle_multimodal.document.office.spreadsheet.sheet import Sheet
from treadle_multimodal.document.office.spreadsheet.xls_records import Extras

REGIONAL_CURRENCY_FORMATS = {*range(5, 9), *range(41, 45)}  # built in, but the file stores its own region's


def read(data: bytes, context: Context) -> None:
    book = xlrd.open_workbook(
        file_contents=data,
        formatting_info=True,
        on_demand=True,
        ragged_rows=True,
        ignore_workbook_corruption=True,  # a false alarm for the files of some PHP libraries
        logfile=io.StringIO(),
    )
    with book:
        codes = [_format_code(book, style.format_key) for style in book.xf_list]
        extras = Extras(data, context)
        for index in range(book.nsheets):
            source = book.sheet_by_index(index)
            sheet = Sheet(source.name, context)
            if source.visibility:
                sheet.leave_out()
            else:
                _read_cells(source, sheet, codes, bool(book.datemode))
                extras.add_to(sheet, index)
                sheet.finish()
            book.unload_sheet(index)
        extras.give_notice()


def _format_code(book: Any, number: int) -> str:
    stored = book.format_map.get(number)
    is_own = number > 58 or number in REGIONAL_CURRENCY_FORMATS
    return format_code(number, stored.format_str if stored and is_own else None)


def _read_cells(source: Any, sheet: Sheet, codes: list[str], is_1904: bool) -> None:
    sheet.hidden_rows.update(row + 1 for row, info in source.rowinfo_map.items() if info.hidden)
    sheet.hidden_columns.update(column + 1 for column, info in source.colinfo_map.items() if info.hidden)
    for row in range(source.nrows):
        for column, kind in enumerate(source.row_types(row)):
            if kind in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK):
                continue
            value = source.cell_value(row, column)
            if kind == xlrd.XL_CELL_ERROR:
                value = xlrd.error_text_from_code.get(value, "#N/A")
            elif kind == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            style = source.cell_xf_index(row, column)
            sheet.set(row + 1, column + 1, format_value(value, codes[style] if style < len(codes) else "", is_1904))
    merged = source.merged_cells
    sheet.merge((range(top + 1, bottom + 1), range(left + 1, right + 1)) for top, bottom, left, right in merged)
    for (row, column), note in sorted(source.cell_note_map.items()):
        sheet.add_comment(row + 1, column + 1, note.text)
