"""Lays out CSV and TSV as a table, and tells them from other text."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from treadle_multimodal.document.office.blocks import row_text

DELIMITERS = "\t;,"
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 15
MIN_FITTING_SHARE = 0.75  # of the rows below the header; the others may be totals or remarks
DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?(?:\r\n?|\n)', re.IGNORECASE)  # Excel's first line
COMMENT_MARKS = ("#", "//", "/*")  # of code and settings, whose columns are often aligned with tabs
LABEL = re.compile(r"[%_$€£]? ?[^\W\d_].{0,79}|[#%]", re.DOTALL)
CODE_OR_LOG = re.compile(r'[{}=;"]|\d:\d\d|^[^(]*\)|\([^)]*$|^[^\[]*\]|\[[^\]]*$|,$')
VALUE = re.compile(r"\W{0,3}\d[\d\W]*")


def read_delimited(text: str) -> str | None:
    """Returns a CSV or TSV file laid out as a table, or None unless the text is clearly one, with a header."""
    text = text.removeprefix("\ufeff")
    if declared := DECLARED_DELIMITER.match(text):
        text = text[declared.end() :]
    for delimiter in declared[1] if declared else DELIMITERS:
        try:
            header = 0 if declared else _find_header(list(islice(_rows(text, delimiter), SAMPLE_ROWS)), delimiter)
            if header is not None:
                return _laid_out(text, delimiter, header)
        except (csv.Error, ValueError):
            continue
    return None


def _rows(text: str, delimiter: str, skip_spaces: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)


def _laid_out(text: str, delimiter: str, header: int) -> str:
    names = next(islice(_rows(text, delimiter), header, None), [])
    lines = []
    for row, spaced in zip(_rows(text, delimiter, skip_spaces=True), _rows(text, delimiter), strict=True):
        is_remark = len(row) != len(names) and _is_prose(spaced) and not _is_prose(names)  # it keeps its commas
        lines.append(delimiter.join(spaced) if is_remark else row_text(row))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def _find_header(rows: list[list[str]], delimiter: str) -> int | None:
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if delimiter == "\t" and row and row[0].startswith(COMMENT_MARKS) and row[0] != "#":
            break
        body = [below for below in rows[index + 1 :] if _width(below)]
        if body and _is_header(row) and _fits(row, body, delimiter):
            return index
    return None


def _is_header(row: list[str]) -> bool:
    names = [name for cell in row if (name := cell.strip().strip('"'))]
    if len(names) < 2 or any(CODE_OR_LOG.search(name) for name in names):
        return False
    # Later columns may be named by years. Otherwise a digit on each side of the delimiter is a number with a comma.
    is_number = names[0][-1].isdigit() and names[1][0].isdigit()
    return bool(LABEL.fullmatch(names[0])) and not is_number and all(len(name) <= 80 for name in names)


def _fits(header: list[str], body: list[list[str]], delimiter: str) -> bool:
    fitting = [row for row in body if len(row) > 1 and _width(row) <= len(header)]
    if len(fitting) < min(MIN_FITTING_SHARE * len(body), len(body) - 1):
        return False
    full = [row for row in fitting if len(row) >= _width(header)]
    has_values = any(map(_is_of_values, zip(*full, strict=False)))
    if delimiter == "\t" and not all(header[1 : _width(header)]):  # several tabs in a row align text
        return False
    if _is_prose(header):
        return has_values and _width(header) > 2 and len(full) == len(body) and not any(map(_has_digit, header))
    if 2 * sum(_is_prose(row) or sum(map(bool, row)) < 2 for row in fitting) > len(fitting):
        return False
    return bool(full) and (has_values or _width(header) > 2 or len(full) > 2)


def _is_of_values(column: tuple[str, ...]) -> bool:
    """Whether a column is mostly numbers or dates."""
    cells = [cell.strip() for cell in column if cell.strip()]
    return 2 * sum(bool(VALUE.fullmatch(cell)) for cell in cells) > len(cells)


def _is_prose(row: list[str]) -> bool:
    """Whether a space follows each delimiter, as it does a comma in a sentence."""
    return _width(row) > 1 and all(cell.startswith(" ") for cell in row[1 : _width(row)])


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _width(row: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)
