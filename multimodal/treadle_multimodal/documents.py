"""Loads a document together with the files inside it, under limits that they all share."""

from dataclasses import replace

from treadle_multimodal.document.containers.unpacking import Attachment, LimitError, UnpackState, as_media_error
from treadle_multimodal.document.formats import ReaderOutput, unpack
from treadle_multimodal.document.pages import chosen_pages
from treadle_multimodal.document.parts import CompoundDocument, DocumentPart, FlowPage
from treadle_multimodal.document.pdf.attachments import read_attachments
from treadle_multimodal.document.pdf.file import Page, read_pdf
from treadle_multimodal.document.sections import Section
from treadle_multimodal.file_kinds import FileKind, detect_file_kind, unknown_format_error
from treadle_multimodal.image.picture import Picture, read_pictures
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError
from treadle_types.media import Document

ICON_PIXELS = 48  # half an inch on a screen
MAX_CAUSES = 3  # named in the error for a file of which nothing can be read


@as_media_error()
def load_document(content: Content, item: Document, policy: MediaPolicy) -> str | list[Picture] | CompoundDocument:
    """Loads content that is in memory, in the simplest of these forms that holds all of it."""
    ranges = str(item.pages) if item.pages else None
    loader = _Loader(UnpackState(content.name, policy, item.password, item.encoding), ranges)
    content, depth = loader.select(content, item.attachment)
    loader.add(content, None, depth)
    parts, notices = loader.parts, list(dict.fromkeys(loader.notices))
    if not parts:
        causes = f": {'; '.join(notices[:MAX_CAUSES])}" if notices else ""
        raise MediaError(f"{content.name} holds nothing that can be read{causes}")
    if len(parts) == 1 and parts[0].attachment is None and not notices:
        match parts[0].pages:
            case [FlowPage(section=None, blocks=[str(text)])]:
                return text
            case [Picture(), *_] as pages:
                return [page for page in pages if isinstance(page, Picture)]
    return CompoundDocument(content.name, (content.digest, ranges, item.password, item.encoding), parts, notices)


class _Loader:
    def __init__(self, unpacking: UnpackState, ranges: str | None) -> None:
        self._unpacking, self._policy, self._ranges = unpacking, unpacking.policy, ranges
        self._pages = 0  # so far, with the pictures among text
        self._known_pictures: dict[bytes, list[Picture]] = {}
        self.parts: list[DocumentPart] = []
        self.notices: list[str] = []

    def select(self, content: Content, path: str | None) -> tuple[Content, int]:
        """Finds the attachment at a path, and its depth."""
        depth = 0
        while path:
            self._unpacking.check_depth(depth := depth + 1)
            kind = self._kind(content)
            found = unpack(content, self._unpacking) if kind in ("a document", "text") else []
            found += unpack(content, self._unpacking, read_attachments) if kind == "a PDF" else []
            files = (file for file in found if isinstance(file, Attachment))
            matches = [file for file in files if f"{path}/".startswith(f"{file.name}/")]
            if not matches:
                causes = (text for text in found if isinstance(text, str) and f"{content.name}/{path} " in text)
                raise MediaError(next(causes, f"{content.name} has no attachment {path!r:.200}"))
            name, data = matches[-1]
            content, path = Content(f"{content.name}/{name}", data), path[len(name) + 1 :]
        return content, depth

    def add(self, content: Content, attachment: str | None, depth: int) -> None:
        """Adds a file's own pages, and then its attachments. One that cannot be read becomes a notice."""
        pages, found = self._open(content)
        if pages:
            self.parts.append(DocumentPart(content.name, attachment, pages))
            self._count_pages(len(pages))
        self.notices += [notice for notice in found if isinstance(notice, str)]
        for name, data in (file for file in found if isinstance(file, Attachment)):
            self._unpacking.check_depth(depth + 1)
            path = f"{attachment}/{name}" if attachment else name
            try:
                self.add(Content(f"{content.name}/{name}", data), path, depth + 1)
            except LimitError:
                raise
            except MediaError as error:
                self.notices.append(str(error))

    def _kind(self, content: Content) -> FileKind:
        if not content.size:
            raise MediaError(f"{content.name} is empty")
        kind = detect_file_kind(content, self._unpacking.encoding)
        if kind == "unknown":
            raise unknown_format_error(content)
        if kind in ("audio", "video"):
            raise MediaError(f"{content.name} is a recording, which is read only as a file of its own")
        return kind

    def _open(self, content: Content) -> tuple[list[Picture] | list[FlowPage], list[ReaderOutput]]:
        """A file's own pages, and what else was found in it."""
        kind = self._kind(content)
        if kind == "a PDF":
            return self._open_pdf(content)
        if kind == "a picture":
            if not (pictures := read_pictures(content, self._policy)):
                raise MediaError(f"{content.name} is an animation, which is read only as a file of its own")
            return [pictures[index] for index in self._chosen(len(pictures), content)], []
        found = unpack(content, self._unpacking)
        sections = [section for section in found if isinstance(section, Section)]
        # The pages that are asked of a mail are those of its attachments, so its body stays.
        keeps_all = not sections or any(isinstance(file, Attachment) for file in found)
        indices = range(len(sections)) if keeps_all else self._chosen(len(sections), content)
        pages = [self._flow_page(sections[index], index + 1, content.name) for index in indices]
        return pages if any(page.blocks for page in pages) else [], found

    def _open_pdf(self, content: Content) -> tuple[list[Picture], list[ReaderOutput]]:
        pages = read_pdf(content, self._policy, self._ranges, self._unpacking.password)
        if self._ranges or not (isinstance(pages[0], Page) and pages[0].notices):
            return pages, []
        try:
            found = unpack(content, self._unpacking, read_attachments)
        except LimitError:
            raise
        except MediaError:
            return pages, []  # whose notice says that the attachments were not read
        return [replace(page, notices=()) for page in pages if isinstance(page, Page)] if found else pages, found

    def _chosen(self, count: int, content: Content) -> list[int]:
        return chosen_pages(self._ranges, count, content.name, self._policy)

    def _flow_page(self, section: Section, number: int, name: str) -> FlowPage:
        blocks: list[str | Picture] = []
        for block in filter(None, section.blocks):
            if isinstance(block, str):
                blocks.append(block)
            else:
                if block not in self._known_pictures:
                    place = f"{section.name} of {name}" if section.name else name
                    self._known_pictures[block] = self._pictures(Content(f"a picture in {place}", block))
                blocks += self._known_pictures[block]
        return FlowPage(number, section.name, blocks)

    def _pictures(self, content: Content) -> list[Picture]:
        try:
            if not (pictures := read_pictures(content, self._policy)):
                raise MediaError(f"{content.name} is an animation, which was not read")
        except MediaError as error:
            self.notices.append(str(error))
            return []
        pictures = [picture for picture in pictures if max(picture.width, picture.height) >= ICON_PIXELS]
        self._count_pages(len(pictures))
        return pictures

    def _count_pages(self, count: int) -> None:
        self._pages += count
        if self._pages > (limit := self._policy.max_pages):
            raise LimitError(f"{self._unpacking.name} has more than the limit of {limit:,} pages and pictures in all")
