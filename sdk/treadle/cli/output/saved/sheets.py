"""Changes single cells and rows of a CSV file or a workbook, and leaves the rest as a person saved it."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.cli.output.layouts import TableCell, csv_cell
from treadle.cli.output.views import encode, with_byte_order_mark
from treadle.extraction.labels.text import read_text
from treadle.flags.errors import UsageError
from treadle_types.system.atomic import atomic_write


class CsvSheet:
    """The cells of a CSV file. Rows and columns count from 0."""

    def __init__(self, path: Path) -> None:
        self._path, text = path, read_text(path)
        for self._delimiter in ",;\t|":
            self._cells = list(csv.reader(io.StringIO(text), delimiter=self._delimiter))
            if any(map(is_header, self._cells)):
                break

    def rows(self) -> Iterator[Sequence[Any]]:
        return iter(self._cells)

    def write(self, row: int, column: int, cell: TableCell) -> None:
        text, cells = csv_cell(cell.value), self._cells[row]
        cells += [""] * (column + 1 - len(cells))
        # Spreadsheets put semicolons between cells where the comma is the decimal mark.
        cells[column] = text.replace(".", ",") if isinstance(cell.value, float) and self._delimiter == ";" else text

    def clear_flags(self, row: int) -> None:
        """A CSV file shows flags only in its `review` column."""

    def check_has_no_formulas(self, rows: Iterable[int], columns: Collection[int]) -> None:
        """A CSV file has none."""

    def check_rows_can_move(self) -> None:
        """Nothing in a CSV file refers to a row."""

    def insert(self, row: int) -> None:
        self._cells.insert(row, [])

    def delete(self, row: int) -> None:
        del self._cells[row]

    def save(self) -> None:
        csv.writer(text := io.StringIO(), delimiter=self._delimiter).writerows(self._cells)
        with atomic_write(self._path) as file:
            file.write(with_byte_order_mark(encode(text.getvalue())))


class WorkbookSheet:
    """The first sheet of a workbook. Rows and columns count from 0."""

    def __init__(self, path: Path) -> None:
        from openpyxl import load_workbook

        self._path, self._workbook = path, load_workbook(path, rich_text=True)
        self._sheet: Any = self._workbook.worksheets[0]
        for row in self._sheet.rows:
            for cell in row:
                if cell.data_type == "f" and cell.value in ("=TRUE()", "=FALSE()"):  # how LibreOffice saves a boolean
                    cell.value = cell.value == "=TRUE()"

    def rows(self) -> Iterator[Sequence[Any]]:
        yield from self._sheet.iter_rows(min_row=1, min_col=1, values_only=True)

    def write(self, row: int, column: int, cell: TableCell) -> None:
        from treadle.cli.output.workbook import write_value

        write_value(self._sheet.cell(row + 1, column + 1), cell)

    def clear_flags(self, row: int) -> None:
        from treadle.cli.output.workbook import clear_flag

        for cell in self._sheet[row + 1]:
            clear_flag(cell)

    def check_has_no_formulas(self, rows: Iterable[int], columns: Collection[int]) -> None:
        """Saving drops the results of formulas until a spreadsheet computes them again, so records may have none."""
        for cell in (self._sheet.cell(row + 1, column + 1) for row in rows for column in columns):
            if cell.data_type == "f":
                raise UsageError(
                    f"cell {cell.coordinate} of {self._path} is a formula; replace it with its value first"
                )

    def check_rows_can_move(self) -> None:
        if any(cell.data_type == "f" for sheet in self._workbook.worksheets for row in sheet.rows for cell in row):
            raise UsageError(
                f"{self._path} has formulas, which would then refer to the wrong rows; "
                "add or delete this record's rows in the spreadsheet itself"
            )

    def insert(self, row: int) -> None:
        self._sheet.insert_rows(row + 1)

    def delete(self, row: int) -> None:
        self._sheet.delete_rows(row + 1)

    def save(self) -> None:
        with atomic_write(self._path) as file:
            self._workbook.save(file)


def is_header(cells: Sequence[Any]) -> bool:
    return len(cells) > 1 and any(str(cell).strip().lower() == "file" for cell in cells)
