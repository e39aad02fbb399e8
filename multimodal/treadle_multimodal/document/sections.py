"""A document that has text and pictures in reading order, and no boxes: an office file, a web page or a table."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Section:
    """A sheet, a slide, or the whole of a document that has neither.

    Attributes:
        name: Such as "sheet Totals" or "slide 3". None for a whole document.
        blocks: In reading order: text that is already laid out, and the bytes of each picture's file.
    """

    name: str | None
    blocks: Sequence[str | bytes]


@dataclass(frozen=True, slots=True)
class SectionedDocument:
    """What a reader of one such format gives.

    Attributes:
        sections: Each becomes a page.
        notices: What was left out, such as a chart or an embedded object.
    """

    sections: Sequence[Section]
    notices: Sequence[str] = ()
