"""The share of an input that one record is for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.concurrency.flow import Task
from treadle.cores.reading import MediaText, PageText
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.record import Record
from treadle.extraction.schema.pointers import split_pointer
from treadle.extraction.schema.roles import role_of
from treadle.extraction.sources import page_name
from treadle.extraction.splitting.boundaries import PageGroup, find_documents, second_document
from treadle.types.request import Turn
from treadle_types.media import Document, Media

# The names that ZUGFeRD, Factur-X and Order-X give to the XML in which a PDF repeats its own pages.
_HYBRID_XML_NAMES = {"factur-x.xml", "zugferd-invoice.xml", "xrechnung.xml", "order-x.xml"}


@dataclass(frozen=True)
class Selection:
    """Turns with the words of their files. `pages` is None for a whole input, and for a file that has no pages."""

    turns: Sequence[Turn]
    texts: Mapping[Media, MediaText]
    pages: str | None = None
    attachment: str | None = None
    file: str | None = None
    doubts: Sequence[str] = ()  # about where it begins and ends

    def mark(self, record: Record) -> None:
        """Says in a record what it is for."""
        record.file, record.pages, record.attachment = self.file, self.pages, self.attachment
        for doubt in self.doubts:
            record.flag("", doubt)


def split_input(whole: Selection, each: str, asker: Asker) -> Task[list[Selection]]:
    """A selection for each page or document of each file. Text that was given beside the files is in all of them."""
    selections = []
    for item, text in whole.texts.items():
        if text.contents is None or not text.contents.pages:
            selections.append(_with_file(whole, item, item, text))
            continue
        repeats = _hybrid_xml_files(text.contents.pages)
        own_pages = [page for page in text.contents.pages if page.attachment not in repeats]
        if each == "page":
            groups = [PageGroup([page], []) for page in own_pages]
        else:
            groups = yield from find_documents(own_pages, asker)
        holders = {page.attachment.rpartition("/")[0] for page in text.contents.pages if page.attachment}
        for pages, doubts in groups:
            is_alone = (pages[0].attachment or "") not in holders
            xml = [path for path, pdf in repeats.items() if pdf == (pages[0].attachment or "")]
            read = pages
            if xml and len(pages) == sum(page.attachment == pages[0].attachment for page in own_pages):  # the whole PDF
                read = [*pages, *(page for page in text.contents.pages if page.attachment in xml)]
            shown, narrowed = (item, text) if len(groups) == 1 else _narrowed(item, text, read, is_alone)
            notices = [f"{path} repeats the pages of its PDF, so it has no record of its own" for path in xml]
            narrowed = replace(narrowed, notices=[*narrowed.notices, *notices])
            place = {"pages": _page_ranges(pages), "attachment": pages[0].attachment, "doubts": doubts}
            selections.append(_with_file(whole, item, shown, narrowed, **place))
    return selections or [whole]


def flag_several_documents(record: Record, whole: Selection) -> None:
    """Flags the one record of a file whose pages show that it holds more than one document. No model is asked."""
    for text in whole.texts.values():
        pages = text.contents.pages if text.contents else ()
        if len(pages) > 1 and (page := second_document(pages, _labels_of_number(record, pages))):
            reason = f"{text.name} seems to hold several documents, as another begins at {page_name(page)}"
            record.flag("", f"{reason}; for a record of each, use --each document or extract_each")


def _hybrid_xml_files(pages: Sequence[PageText]) -> dict[str, str]:
    """The path of each e-invoice's PDF by that of its XML. In a mail or an archive, XML is a document of its own."""
    pdfs = {page.attachment or "" for page in pages if page.words}  # only a PDF has both boxes and attachments
    paths = ((path, *path.rpartition("/")) for page in pages if (path := page.attachment))
    return {path: holder for path, holder, _, name in paths if holder in pdfs and name.lower() in _HYBRID_XML_NAMES}


def _labels_of_number(record: Record, pages: Sequence[PageText]) -> list[str]:
    """The words before the record's own number, which are a document's title in whatever language."""
    for pointer, sources in record.sources.items():
        if len(path := split_pointer(pointer)) == 1 and role_of(path[0], "") == "code" and sources:
            label = re.compile(rf"([^\W\d]{{4,30}}(?: [^\W\d]{{1,3}})?)[ .:#|]{{1,5}}{re.escape(sources[0].text)}")
            texts = (page.text for page in pages if page.number == sources[0].page)
            return [found[1] for text in texts if (found := label.search(text))]
    return []


def _narrowed(item: Media, text: MediaText, pages: Sequence[PageText], is_alone: bool) -> tuple[Media, MediaText]:
    """The item and its words, with only these pages. `is_alone` is false if their file has attachments."""
    assert text.contents
    text = replace(text, contents=replace(text.contents, pages=pages))
    if is_alone:
        document = item if isinstance(item, Document) else Document(item.source, max_tokens=item.max_tokens)
        return replace(document, pages=_page_ranges(pages), attachment=pages[0].attachment, id=None), text
    # An item would bring those attachments along, so even a model that sees gets the words alone.
    notices = [f"the max_tokens of {text.name} does not apply to its own pages"] if item.max_tokens else []
    return replace(item, max_tokens=None), replace(text, kind="text", notices=[*text.notices, *notices])


def _with_file(whole: Selection, item: Media, shown: Media, text: MediaText, **place: Any) -> Selection:
    """The input with `shown` in place of `item`, and without its other files."""
    turns = []
    for turn in whole.turns:
        kept = (part for part in turn.parts if part is item or isinstance(part, str) or part not in whole.texts)
        turns.append(replace(turn, parts=tuple(shown if part is item else part for part in kept)))
    return Selection(turns, {shown: text}, file=text.name, **place)


def _page_ranges(pages: Sequence[PageText]) -> str:
    """Such as "3", "3-4" or "3-4,7"."""
    runs: list[list[int]] = []
    for page in pages:
        if runs and runs[-1][-1] == page.number - 1:
            runs[-1][1:] = [page.number]
        else:
            runs.append([page.number])
    return ",".join("-".join(map(str, run)) for run in runs)
