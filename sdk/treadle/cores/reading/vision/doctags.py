"""DocTags, the markup of the Docling models: elements with locations, and tables in OTSL.

<text><loc_21><loc_167><loc_74><loc_177>CASH</text>
<otsl><loc_57><loc_54><loc_453><loc_84><fcel>Currency:<fcel>EUR<nl><ecel><fcel>USD<nl></otsl>
"""

import re
from dataclasses import dataclass

from treadle.cores.reading.vision.marks import Box, InkMarks
from treadle.cores.reading.vision.text import ScoredText, ScoredWord, place_in_paragraph, place_in_table
from treadle_multimodal.document.contents import PageWord

GRID = 500  # locations run from 0 to this, across and down
ROW_END = "<nl>"

_OPENING = re.compile(r"<(\w+)>" + r"<loc_(\d{1,3})>" * 4)
_CELL_TAGS = ("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<ched>", "<rhed>", "<srow>")
# Only the markup's own tags, since a page may print <someone@example.com> or <NOTE>.
_TAG = re.compile(
    r"<_[\w#+]+_>|<\|\w+\|>|</?(?:(?:loc|rec|key|value|link|section_header_level)_\d+|[felux]cel|[cr]hed|srow|nl|otsl"
    r"|doctag|text|title|paragraph|caption|footnote|formula|code|smiles|references|group|form|key_value_region"
    r"|list_item|(?:un)?ordered_list|page_(?:header|footer|break)|checkbox_(?:un)?selected|picture|chart)>"
)
_FIGURES = ("picture", "chart")  # what they hold describes them, and is not printed


@dataclass(frozen=True, slots=True)
class DocTagsElement:
    """Something with a location. It ends where the next begins, so a caption follows the table that holds it."""

    tag: str
    box: Box
    content: ScoredText
    end: int  # of its content, in all that was written

    @property
    def character_count(self) -> int:
        """The number of characters that would leave ink."""
        return len("".join(_TAG.sub("", self.content.text).split()))

    def words(self, marks: InkMarks) -> list[PageWord]:
        """The element's words, with boxes in pixels."""
        if self.tag in _FIGURES:
            return []
        rows: list[list[list[ScoredWord]]] = [[[]]]  # what comes before a row's first cell tag, then its cells
        done = 0
        for tag in _TAG.finditer(self.content.text):
            rows[-1][-1] += self.content.words(done, tag.start())
            done = tag.end()
            if tag[0] in _CELL_TAGS:
                rows[-1].append([])
            elif tag[0] == ROW_END:
                rows.append([[]])
        rows[-1][-1] += self.content.words(done)
        if len(rows) == len(rows[0]) == 1:
            return place_in_paragraph(rows[0][0], self.box, marks)
        table = [row if row[0] else row[1:] for row in rows if row != [[]]]
        return place_in_table(table, self.box, 1.5 * marks.height)


def read_elements(written: ScoredText, size: tuple[int, int]) -> list[DocTagsElement]:
    """The elements of a picture of this size. The text may stop anywhere."""
    text = re.sub(r"(?:<\w+>(?:<loc_\d+>){1,3})?(?:</?\w*)?\Z", "", written.text, count=1)  # an unfinished opening
    openings = list(_OPENING.finditer(text))
    elements = []
    for opening, end in zip(openings, [*(match.start() for match in openings[1:]), len(text)], strict=False):
        x0, y0, x1, y1 = (min(int(value), GRID) for value in opening.groups()[1:])
        across, down = size[0] / GRID, size[1] / GRID
        box = (min(x0, x1) * across, min(y0, y1) * down, max(x0 + 1, x1) * across, max(y0 + 1, y1) * down)
        elements.append(DocTagsElement(opening[1], box, written[opening.end() : end], end))
    return elements
