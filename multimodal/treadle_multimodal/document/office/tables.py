"""Lays out the tables of documents, slides and web pages, which hold data or only arrange the page."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import TypeAlias

from treadle_multimodal.document.office.blocks import Block, TableText, row_text, text_of
from treadle_multimodal.document.office.context import ReadContext

Row: TypeAlias = Mapping[int, list[Block]]  # a merged cell is in the first of its columns and rows

MAX_UNUSED_COLUMNS = 2  # a longer run of columns that are empty in every row shrinks to one
AMOUNT = re.compile(r"\W{0,3}(?:[A-Z]{3} )?\d[\d.,' ]*(?:[A-Z]{3})?\W{0,3}")


def grid_lines(rows: Sequence[Mapping[int, str]], context: ReadContext) -> list[str]:
    """Returns a line for each row, which is given as the text in each column that has any."""
    places: dict[int, int] = {}
    last_column = place = 0
    for column in sorted({column for row in rows for column in row}):
        if places:
            place += step if (step := column - last_column) <= MAX_UNUSED_COLUMNS + 1 else 2
        places[column], last_column = place, column
    context.count_cells(sum(places[max(row)] + 1 for row in rows if row))
    context.check_characters(sum(len(text) for row in rows for text in row.values()))
    lines = []
    for row in rows:
        cells = [""] * (places[max(row)] + 1 if row else 0)
        for column, text in row.items():
            cells[places[column]] = text
        lines.append(row_text(cells))
    return lines


def table_blocks(rows: Iterable[Row], context: ReadContext) -> list[Block]:
    """Returns a table's text, and then its pictures.

    A table inside a cell comes below that cell's row. The cells of a table with one column, or with one row of
    paragraphs, come one after the other.
    """
    pictures: list[Block] = []
    filled: list[Row] = []
    for row in rows:
        pictures += [block for cell in row.values() for block in cell if isinstance(block, bytes)]
        if cells := {column: cell for column, cell in row.items() if _lines(cell)}:
            filled += _unstacked(cells)
    columns = {column for row in filled for column in row}
    if len(columns) == 1 or (len(filled) == 1 and sum(len(_lines(cell)) > 1 for cell in filled[0].values()) > 1):
        gap = [""] * (len(columns) > 1)
        texts = [block for row in filled for cell in row.values() for block in [*gap, *cell, *gap]]
        return [*(block for block in texts if isinstance(block, str)), *pictures]
    return [*_with_inner_tables(filled, context), *pictures]


def _with_inner_tables(rows: list[Row], context: ReadContext) -> list[Block]:
    grid: list[dict[int, str]] = []
    below: list[list[Block]] = []
    for row in rows:
        grid.append({})
        below.append([])
        for column, cell in row.items():
            lines = _lines(cell)
            cell_lines = list(takewhile(lambda line: not isinstance(line, TableText), lines))
            if len(row) == 1 and (len(cell_lines) < len(lines) or (len(cell_lines) > 1 and not column)):
                cell_lines = []  # a cell that has its row to itself keeps its lines
            if cell_lines:
                grid[-1][column] = text_of(cell_lines)
            below[-1] += lines[len(cell_lines) :]
    marked: list[tuple[bool, Block]] = []
    for line, blocks in zip(grid_lines(grid, context), below, strict=True):
        marked += [(True, line)] * bool(line) + [(False, block) for block in blocks]
    result: list[Block] = []
    for is_row, group in groupby(marked, lambda pair: pair[0] or not isinstance(pair[1], TableText)):
        texts = [block for _, block in group]
        result += [TableText("\n".join(map(str, texts)))] if is_row else texts
    return result


def _unstacked(row: Row) -> list[Row]:
    """Splits a row that has labels stacked in one cell, and their amounts in another, into a row for each amount."""
    stacks = {column: _lines(cell) for column, cell in row.items()}
    heights = {len(lines) for lines in stacks.values()}
    if len(row) > 1 and len(heights) == 1 and any(all(map(AMOUNT.fullmatch, lines)) for lines in stacks.values()):
        return [{column: [lines[index]] for column, lines in stacks.items()} for index in range(heights.pop())]
    return [row]


def _lines(cell: list[Block]) -> list[str]:
    return [block for block in cell if block and isinstance(block, str)]
