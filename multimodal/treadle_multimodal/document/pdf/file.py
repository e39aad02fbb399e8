"""PDFs, through PDFium: each page's size and text layer when a request is made, its pixels when they are needed."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import PIL.Image

from treadle_multimodal.document.boxes import Box
from treadle_multimodal.document.page_words import PageWords, PlacedWord
from treadle_multimodal.document.pages import chosen_pages
from treadle_multimodal.image.picture import Picture, Size
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.memo import cached_probe
from treadle_multimodal.io.policy import MediaPolicy, one_line
from treadle_types.errors import MediaError

_pdfium = threading.RLock()  # it is not thread-safe, even between documents
# pypdfium2 advises a build that draws XFA forms, but their data is read here. A test pins the logger's private name.
logging.getLogger("pypdfium2._helpers.document").addFilter(lambda record: "XFA" not in record.getMessage())


class PageRegion(NamedTuple):
    """A part of a page that may say more than the text layer does."""

    box: Box
    keeps_text: bool  # its words are in the text layer, as noise. Otherwise it is drawn without that layer.


@dataclass(frozen=True)
class Page(Picture):
    """One page of a PDF: its text layer, whether it needs OCR, and its pixels on demand."""

    text: str = ""  # its text layer, laid out, without what is noise
    is_blank: bool = False
    is_illustrated: bool = False
    is_scan: bool = False  # it is one picture, whose own pixels are the page's
    has_noise: bool = False  # it shows text whose letters its fonts do not name
    needs_whole_reading: bool = False  # it shows something, and has no text layer to trust
    regions: tuple[PageRegion, ...] = ()
    quarter_turns: int = 0  # anticlockwise, which make a page upright whose text is drawn sideways
    skew: float = 0.0  # radians by which the lines of its text layer then fall to the right
    notices: tuple[str, ...] = ()  # that the file has attachments, which its pages do not show
    words_json: str = field(default="[]", repr=False)
    password: str | None = field(default=None, repr=False)

    @property
    def needs_reader(self) -> bool:
        """Whether it may show words that `text` lacks."""
        return self.needs_whole_reading or self.has_noise or bool(self.regions)

    def words(self) -> PageWords:
        return PageWords.from_json(self.words_json)

    def decode(self, at_least: Size | None = None) -> PIL.Image.Image:
        size = self.width, self.height
        if at_least and not (self.is_scan and at_least[0] > self.width / 2):
            scale = max(at_least[0] / self.width, at_least[1] / self.height)
            size = math.ceil(self.width * scale), math.ceil(self.height * scale)
        return self._rendered(size, None)

    def decode_region(self, region: PageRegion) -> PIL.Image.Image:
        left, top, right, bottom = region.box
        size = max(round((right - left) * self.width), 1), max(round((bottom - top) * self.height), 1)
        return self._rendered(size, region)

    def _rendered(self, size: Size, region: PageRegion | None) -> PIL.Image.Image:
        page = self.content, self.password, self.frame, self.quarter_turns
        (pixels,) = run_decoder(self.policy, self.content.name, _pixels, *page, size, region)
        return PIL.Image.fromarray(pixels)


def read_pdf(content: Content, policy: MediaPolicy, pages: str | None, password: str | None) -> list[Picture]:
    *described, attachments = cached_probe(_pages, content, policy, pages, password)
    notices: tuple[str, ...] = ()
    if attachments is not None:
        names = ", ".join(f"{name!r:.60}" for name in attachments[:5]) + (", ..." if len(attachments) > 5 else "")
        notices = (f"{content.name} has attachments, which were not read{': ' * bool(names)}{names}",)
    return [
        Page(content, policy=policy, password=password, notices=notices, **page | {"regions": _regions(page)})
        for page in described
    ]


def _regions(page: dict[str, Any]) -> tuple[PageRegion, ...]:
    return tuple(PageRegion(tuple(box), keeps_text) for box, keeps_text in page["regions"])


def _pages(content: Content, policy: MediaPolicy, pages: str | None, password: str | None) -> Iterator[Any]:
    """Each page's fields, and then the names of the attachments, or None if there are none."""
    from treadle_multimodal.document.pdf.forms import attachment_names
    from treadle_multimodal.document.pdf.page import describe

    # PDFium repairs what it can, and would give the pages before the cut as if they were all.
    if content.data.rfind(b"%%EOF") <= content.data.rfind(b"endobj"):
        raise MediaError(f"{content.name} is a truncated PDF: its end is missing")
    with _opened(content, password) as document:
        attachments = attachment_names(document) or None
        for number in chosen_pages(pages, len(document), content.name, policy):
            with contextlib.closing(document[number]) as page:
                described = describe(page, f"page {number + 1} of {content.name}", policy)
            if described.pop("has_attachment"):
                attachments = attachments or []
            if number == 0:
                described |= _with_xfa_data(described, document, content.name, policy)
            yield {"frame": number, **described}
    yield attachments


def _with_xfa_data(described: dict[str, Any], document: Any, name: str, policy: MediaPolicy) -> dict[str, Any]:
    """The fields that an XFA form changes in its first page."""
    import pypdfium2.raw as raw

    from treadle_multimodal.document.pdf.forms import has_fields
    from treadle_multimodal.document.pdf.xfa import form_data

    kind = raw.FPDF_GetFormType(document)
    is_stand_in = kind == raw.FORMTYPE_XFA_FULL
    # A form of fixed layout usually has ordinary fields too, with the same values.
    if not (is_stand_in or (kind == raw.FORMTYPE_XFA_FOREGROUND and not has_fields(document))):
        return {}
    lines = form_data(document, name, policy)
    if is_stand_in and not lines:
        raise MediaError(f"{name} is an XFA form with no data in it, and its pages cannot be drawn; print it to a PDF")
    words = PageWords() if is_stand_in else PageWords.from_json(described["words_json"])
    words.notes += [PlacedWord(line, (0, 0, 1, 1)) for line in lines]
    text, _ = words.laid_out(described["width"], described["height"])
    changed = {"text": text, "words_json": words.to_json(), "is_blank": described["is_blank"] and not lines}
    return changed | ({"regions": [], "needs_whole_reading": False, "has_noise": False} if is_stand_in else {})


def _pixels(
    content: Content, password: str | None, number: int, quarter_turns: int, size: Size, region: PageRegion | None
) -> Iterator[Any]:
    import pypdfium2.raw as raw

    from treadle_multimodal.document.pdf.objects import drawn_objects, left_out, render

    with _opened(content, password) as document, contextlib.closing(document[number]) as page:
        if quarter_turns:
            page.set_rotation((page.get_rotation() - 90 * quarter_turns) % 360)
        objects = drawn_objects(page) if region and not region.keeps_text else []
        with left_out([thing for thing in objects if thing.kind == raw.FPDF_PAGEOBJ_TEXT]):
            pixels = render(page, size, region.box if region else None)
    yield pixels


@contextlib.contextmanager
def _opened(content: Content, password: str | None) -> Iterator[Any]:
    import pypdfium2
    import pypdfium2.raw as raw

    with _pdfium:
        # Not by PdfDocument, which refuses a file of no pages with the error code of some earlier file.
        handle = raw.FPDF_LoadMemDocument64(content.data, len(content.data), None)
        if not handle and password:  # tried second, as one password may be given for files that need none
            handle = raw.FPDF_LoadMemDocument64(content.data, len(content.data), password.encode(errors="replace"))
        if not handle:
            raise MediaError(f"{content.name} is {_why_unopened(raw.FPDF_GetLastError(), password)}")
        try:
            with contextlib.closing(pypdfium2.PdfDocument(handle)) as document:
                if not len(document):
                    raise MediaError(f"{content.name} is an empty PDF: it has no pages")
                if raw.FPDF_GetFormType(document) != raw.FORMTYPE_XFA_FULL:
                    document.init_forms()
                yield document
        except pypdfium2.PdfiumError as error:
            raise MediaError(f"{content.name} is a damaged or truncated PDF: {one_line(error)}") from error


def _why_unopened(error: int, password: str | None) -> str:
    import pypdfium2.raw as raw

    if error == raw.FPDF_ERR_PASSWORD:
        return "an encrypted PDF, and the password is wrong" if password else "an encrypted PDF; give its password"
    if error == raw.FPDF_ERR_SECURITY:
        return "an encrypted PDF of a kind that no password opens; save a copy without its protection"
    return "a damaged or truncated PDF"
