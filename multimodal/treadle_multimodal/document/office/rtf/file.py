"""Reads an RTF document with striprtf, and lays out its tables."""

import re
from itertools import groupby

from treadle_multimodal.document.office.blocks import GAP, BlockBuilder, plain
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.list_numbers import BULLET
from treadle_multimodal.document.office.rtf.markup import CELL_END, ROW_END, MarkupRewriter, as_text
from treadle_multimodal.document.office.tables import Row, table_blocks

SYMBOL_BULLET = re.compile(r"^ *[·•\uf000-\uf0ff] ")  # symbol fonts use private code points
EDGE_TOLERANCE = 60  # in twentieths of a point; the rows of one table may differ by rounding


def read(data: bytes, context: ReadContext) -> None:
    rewriter, flow = MarkupRewriter(context), BlockBuilder()
    text = as_text(rewriter.rewrite(data))
    for is_table, lines in groupby(text.split("\n"), lambda line: ROW_END in line):
        if is_table:
            flow.add(table_blocks(_rows(list(lines)), context))
        else:
            for line in lines:
                flow.write(SYMBOL_BULLET.sub(f"{BULLET} ", line.replace(CELL_END, GAP)))
                flow.break_line()
    context.add_section(None, [*flow.finish(), *rewriter.pictures])


def _rows(lines: list[str]) -> list[Row]:
    """A merged cell is only wider than others, so each cell's column is found from its left edge."""
    parts = [line.partition(ROW_END) for line in lines]
    row_edges = [[int(edge) for edge in edges.split(",") if edge] for _, _, edges in parts]
    columns: dict[int, int] = {}  # by the edge at which each begins
    column, last_edge = 0, None
    for edge in sorted({edge for edges in row_edges for edge in edges[:-1]}):
        column += last_edge is None or edge - last_edge > EDGE_TOLERANCE
        columns[edge], last_edge = column, edge
    rows: list[Row] = []
    for (cells, _, _), edges in zip(parts, row_edges, strict=True):
        places = [0]
        for index in range(cells.count(CELL_END)):
            places.append(max(places[-1] + 1, columns.get(edges[index], 0) if index < len(edges) else 0))
        rows.append({place: [plain(cell)] for place, cell in zip(places, cells.split(CELL_END), strict=True)})
    return rows
