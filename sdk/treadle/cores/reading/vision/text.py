"""What a vision model wrote, and how its words are given boxes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from treadle.cores.reading.vision.marks import Box, InkMarks
from treadle_multimodal.document.contents import PageWord

CHARACTER_WIDTH = 0.9  # at most, in heights of its line, so that a wide box does not pull words apart

ScoredWord = tuple[str, float]


@dataclass(frozen=True, slots=True)
class ScoredText:
    """Text, with the probability of the token that each character came in."""

    text: str
    probabilities: Sequence[float]

    def __getitem__(self, part: slice) -> "ScoredText":
        return ScoredText(self.text[part], self.probabilities[part])

    def words(self, start: int = 0, end: int | None = None) -> list[ScoredWord]:
        found = re.compile(r"\S+").finditer(self.text, start, len(self.text) if end is None else end)
        return [(word[0], min(self.probabilities[word.start() : word.end()])) for word in found]


def character_count(words: Sequence[ScoredWord]) -> int:
    """The number of characters in the words, with the spaces between them."""
    return len(" ".join(text for text, _ in words))


def place_in_line(words: Sequence[ScoredWord], box: Box) -> list[PageWord]:
    """Spreads the words across a box by their lengths. Here, boxes are in pixels."""
    left, top, right, bottom = box
    step = min((right - left) / max(character_count(words), 1), CHARACTER_WIDTH * (bottom - top))
    starts = accumulate((len(text) + 1 for text, _ in words), initial=0)
    return [
        PageWord(text, (left + start * step, top, left + (start + len(text)) * step, bottom), score)
        for (text, score), start in zip(words, starts, strict=False)
    ]


def place_in_paragraph(words: Sequence[ScoredWord], box: Box, marks: InkMarks) -> list[PageWord]:
    """Shares the words among the lines that are printed in a box, by how much print each has."""
    rows = marks.within(box).rows()
    longest = max(map(len, rows), default=0)
    rows = [row for row in rows if len(row) > max(longest / 8, 1)]  # not specks, or the edge of the next line
    if len(rows) < 2:
        return place_in_line(words, box)
    marks_per_character = sum(map(len, rows)) / max(sum(len(text) for text, _ in words), 1)
    ends = list(accumulate(map(len, rows)))
    lines: list[list[ScoredWord]] = [[] for _ in rows]
    done = 0
    for word in words:
        middle = (done + len(word[0]) / 2) * marks_per_character
        lines[sum(end < middle for end in ends[:-1])].append(word)
        done += len(word[0])
    return [word for line, row in zip(lines, rows, strict=True) for word in place_in_line(line, row.bounds)]


def place_in_table(rows: Sequence[Sequence[Sequence[ScoredWord]]], box: Box, line_height: float) -> list[PageWord]:
    """Gives rows of cells an even grid in a box, with gaps that keep the columns apart."""
    left, top, right, bottom = box
    columns = range(max(map(len, rows), default=0))
    widths = [max(character_count(row[column]) for row in rows if column < len(row)) for column in columns]
    if not any(widths):
        return []
    row_height = (bottom - top) / len(rows)
    # Where the text is cramped, the print is made smaller, so that the gaps stay wide beside it.
    gap = 6  # characters
    step = (right - left) / (sum(widths) + gap * (len(widths) - 1))
    height = min(0.8 * row_height, line_height or row_height, 2.5 * step)
    starts = list(accumulate((width + gap for width in widths), initial=0))
    words = []
    for index, row in enumerate(rows):
        y = top + (index + 0.5) * row_height - height / 2
        for cell, start in zip(row, starts, strict=False):
            x = left + start * step
            words += place_in_line(cell, (x, y, x + character_count(cell) * step, y + height))
    return words


def place_transcript(written: ScoredText, marks: InkMarks) -> list[PageWord]:
    """Boxes for plain text, which has no places: its lines go evenly down the printed part of the page."""
    lines = [written.words(*line.span()) for line in re.finditer(r"(?m)^(?!```).*\S.*", written.text)]
    if not lines:
        return []
    left, top, right, bottom = marks.bounds
    step, row_height = (right - left) / max(map(character_count, lines)), (bottom - top) / len(lines)
    height = min(0.8 * row_height, 2.5 * step)
    words = []
    for index, line in enumerate(lines):
        y = top + (index + 0.5) * row_height - height / 2
        words += place_in_line(line, (left, y, left + character_count(line) * min(step, height / 2), y + height))
    return words
