"""What reading a document gives, and what a reader of pictures must supply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True, slots=True)
class PageWord:
    """A word and its place on the page.

    Attributes:
        text: The word.
        box: `[left, top, right, bottom]`, in fractions of the upright page.
        score: The reader's probability for its least certain character; 1 in a text layer.
        start: Where it begins in its page's `text`.
    """

    text: str
    box: Sequence[float]
    score: float = 1.0
    start: int = 0


@dataclass(frozen=True, slots=True)
class PageText:
    """One page of a document. A text file is one page with no `words`, since they have no boxes.

    Attributes:
        number: Counted from 1, within its own file. A sheet or a slide is a page.
        text: The page's text, laid out as a person sees it.
        words: Each `PageWord`, in the order of `text`.
        is_recognized: Whether the whole page was read from its pixels, as it has no usable text layer.
        attachment: The page's file inside a mail, an archive or a PDF. Nested ones are joined by "/".
        section: Such as "sheet Totals" or "slide 3".
        quarter_turns: How often the reader turned a scan anticlockwise to make it upright, as the boxes have it.
    """

    number: int
    text: str
    words: Sequence[PageWord] = ()
    is_recognized: bool = False
    attachment: str | None = None
    section: str | None = None
    quarter_turns: int = 0

    @property
    def heading(self) -> str:
        """Its place in the document, such as "Page 2", "Sheet Totals" or "Attachment invoice.pdf, page 1"."""
        place = self.section or f"page {self.number}"
        return f"Attachment {self.attachment}, {place}" if self.attachment else place[0].upper() + place[1:]


@dataclass(frozen=True, slots=True)
class Contents:
    """A document that has been read: the result of `treadle.read`.

    Attributes:
        name: The file's name.
        pages: A `PageText` for each page that was read.
        notices: What could not be read, or was read in a way that deserves a look.
    """

    name: str
    pages: Sequence[PageText]
    notices: Sequence[str] = ()

    @property
    def text(self) -> str:
        """What a text model is shown."""
        if len(self.pages) == 1 and not (self.pages[0].attachment or self.pages[0].section):
            return self.pages[0].text
        return "\n\n".join(f"{page.heading}:\n{page.text}" for page in self.pages if page.text)


@dataclass(frozen=True, slots=True)
class Recognition:
    """The words that a reader found in a picture, in any order."""

    words: Sequence[PageWord]  # with boxes in fractions of the picture once it is turned by `quarter_turns`
    quarter_turns: int = 0  # anticlockwise, to make the picture upright
    skew: float = 0.0  # radians by which lines then still slope; positive when they fall to the right
    notices: Sequence[str] = ()


class PageReader(Protocol):
    """Finds the words in a picture. It may be called from several threads."""

    def recognize(self, picture: PIL.Image.Image) -> Recognition: ...

    def close(self) -> None: ...
