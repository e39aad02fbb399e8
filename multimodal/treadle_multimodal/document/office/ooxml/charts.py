"""Reads the values that a chart stores, as a table."""

import contextlib

from treadle_multimodal.document.office.blocks import Block, TableText, plain
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.package import Element
from treadle_multimodal.document.office.spreadsheet.number_formats import format_value
from treadle_multimodal.document.office.tables import grid_lines


def chart_blocks(chart: Element, context: ReadContext) -> list[Block]:
    """Returns a chart's title, and a table with a row for each category and a column for each series."""
    header: dict[int, str] = {}
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for column, series in enumerate(chart.iterfind(".//{*}ser"), 1):
        header[column] = " ".join(name.text or "" for name in series.iterfind("{*}tx//{*}v"))
        categories = _points(series, "cat") or _points(series, "xVal")
        for index, value in (_points(series, "val") or _points(series, "yVal")).items():
            category = categories.get(index, str(index + 1))
            rows.setdefault((index, category), {0: category})[column] = value
    if not rows:
        context.leave_out("chart{s} with no stored values")
        return []
    title = "".join(text.text or "" for text in chart.iterfind("{*}chart/{*}title//{*}t"))
    lines = grid_lines([header, *(rows[key] for key in sorted(rows))], context)
    return [TableText("\n".join(filter(None, [plain(f"Chart: {title}"), *lines])))]


def _points(series: Element, tag: str) -> dict[int, str]:
    code = series.findtext(f"{{*}}{tag}//{{*}}formatCode")
    points: dict[int, str] = {}
    for point in series.iterfind(f"{{*}}{tag}//{{*}}pt"):
        text = point.findtext("{*}v") or ""
        with contextlib.suppress(ValueError):
            text = format_value(float(text), code) if code else text
        index = int(point.get("idx", "0"))
        points[index] = f"{text} {points.get(index, '')}".strip()  # the outer levels of a category come last
    return points
