"""Finds where a vision model began to repeat itself.

Pages do repeat: a receipt may list one item twenty times. So a repeat is a loop only when it cannot fit on the page.
"""

import re
from collections.abc import Sequence

from treadle.cores.reading.vision.doctags import ROW_END, DocTagsElement
from treadle.cores.reading.vision.marks import Box, InkMarks

MAX_PERIOD = 400  # characters
MAX_RUN_IN_LINE = 300  # characters of one repeated piece; a rule of dashes or a row of dots is shorter
MAX_RUN_OF_WORDS = 100
MAX_FALSE_ELEMENTS = 4  # in a row
NARROWEST_CHARACTER = 0.15  # in heights of the print


def text_loop(text: str, marks: InkMarks, box: Box) -> int | None:
    """If the text, which is said to be printed in `box`, has run into a loop: how much of it to keep."""
    rows = [row.end() for row in re.finditer(rf"{ROW_END}|\n\s*", text)]
    max_lines = int((box[3] - box[1]) / marks.height) + 2
    period, start = _repeated_tail(text)
    piece = text[start : start + period]
    if period and rows and rows[-1] > start + period:
        # One copy stays, to the end of its row. Nothing shows how many more are real.
        if len(rows) > max_lines:
            return next(end for end in rows if end >= start + period)
    elif period:
        has_words = "<" not in piece and any(map(str.isalpha, piece))
        if len(text) - start > (MAX_RUN_OF_WORDS if has_words else MAX_RUN_IN_LINE):
            return start + period
    return rows[max_lines - 1] if len(rows) > 2 * max_lines else None  # rows that count upwards


def real_elements(elements: Sequence[DocTagsElement], marks: InkMarks) -> tuple[list[DocTagsElement], bool]:
    """Those that have print enough under them and repeat no earlier one there, and whether the rest are a loop."""
    real: list[DocTagsElement] = []
    boxes: dict[str, list[Box]] = {}
    false_count = 0
    for element in elements:
        earlier = boxes.setdefault(element.content.text.partition("</")[0].strip(), [])
        ink_width = marks.within(element.box, 3 * marks.height, marks.height / 2).width
        is_printed = ink_width > NARROWEST_CHARACTER * marks.height * element.character_count
        if is_printed and not any(_overlap(element.box, box) for box in earlier):
            real.append(element)
            earlier.append(element.box)
            false_count = 0
        elif (false_count := false_count + 1) >= MAX_FALSE_ELEMENTS:
            return real, True
    return real, False


def _repeated_tail(text: str) -> tuple[int, int]:
    """The length of the shortest piece that the text ends with four times or more, and where its copies start."""
    periods = range(1, min(MAX_PERIOD, len(text) // 4) + 1)
    # At least 40 characters must repeat, so that the zeros of 1.0000 do not hide a repeated row.
    period = next((length for length in periods if text.endswith(text[-length:] * max(4, 40 // length))), 0)
    start = len(text) - period
    while period and start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return period, start


def _overlap(box: Box, other: Box) -> bool:
    """Whether they share more than half of the smaller, both across and down."""
    return all(
        min(box[end], other[end]) - max(box[start], other[start])
        > min(box[end] - box[start], other[end] - other[start]) / 2
        for start, end in ((0, 2), (1, 3))
    )
