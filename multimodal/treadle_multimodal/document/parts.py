"""A loaded document that is more than one text or one file's pages: an office file, a mail, an archive and the like."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from treadle_multimodal.image.picture import Picture


@dataclass(frozen=True, slots=True)
class FlowPage:
    """A page with no fixed layout: a sheet, a slide, a mail's body or a whole text."""

    number: int
    section: str | None
    blocks: Sequence[str | Picture]  # in reading order


@dataclass(frozen=True, slots=True)
class DocumentPart:
    """The pages of one file."""

    name: str  # how notices refer to it
    attachment: str | None  # its path inside the outermost file, or None for that file itself
    pages: Sequence[Picture | FlowPage]


@dataclass(frozen=True, slots=True)
class CompoundDocument:
    """A file's own pages, and then those of each file inside it."""

    name: str
    identity: Hashable = field(repr=False)  # of the file's content and the options that it was opened with
    parts: Sequence[DocumentPart]
    notices: Sequence[str] = ()

    @property
    def pictures(self) -> list[Picture]:
        """The pages that can be drawn, and the pictures inside the others."""
        pages = (page for part in self.parts for page in part.pages)
        blocks = (block for page in pages for block in (page.blocks if isinstance(page, FlowPage) else [page]))
        return [block for block in blocks if isinstance(block, Picture)]
