"""Reads a loaded document: its text layer where it has one, and the rest through a reader of pictures."""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace

import PIL.Image

from treadle_multimodal.document.boxes import Box, BoxIndex, turned_box
from treadle_multimodal.document.contents import Contents, PageReader, PageText, PageWord, Recognition
from treadle_multimodal.document.page_words import PageWords, PlacedWord
from treadle_multimodal.document.parts import CompoundDocument, DocumentPart, FlowPage
from treadle_multimodal.document.pdf.file import Page
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.io.memo import ContentCache
from treadle_types.errors import MediaError
from treadle_types.system.freed_memory import release_freed_memory

WHOLE_PAGE = 0.0, 0.0, 1.0, 1.0
RULE = re.compile(r"[-_=.·…—–~]{4,}")  # a line that is printed with characters
MAX_BLANK_CONTRAST = 8  # levels of grey between the lightest and the darkest pixel
MIN_REGION_SCORE = 0.5  # a reader finds doubtful letters in any logo or photo
LARGE_PIXELS = 10_000_000  # 40 MB when decoded

UNREAD_PAGE = "page {pages} of {name} is a scan or picture, which cannot be read without a reader"
UNREAD_PICTURES = "{name} has pictures on page {pages}, which cannot be read without a reader"
UNREAD_FONT = "{name} has a font on page {pages} that does not name its letters, which cannot be read without a reader"
OLD_OCR = "{name} is a scan on page {pages}; the OCR text that came with it is used unchecked"
NO_WORDS = "no words were found on page {pages} of {name}"
DAMAGED_PICTURE = "{name} has a damaged picture on page {pages}"
UNDECODED = "{name} has a font on page {pages} that does not name its letters, and its text could not be read"

_large_picture_lock = threading.Lock()
# A reader uses every core for one page, so pages read side by side would only take more memory.
_recognition_lock = threading.Lock()


def read_pages(
    name: str,
    loaded: str | list[Picture] | CompoundDocument,
    reader: Callable[[], PageReader] | None,
    cancelled: Callable[[], bool] = lambda: False,
) -> Contents:
    """The text and words of what `load` gave.

    `reader` is called only if a page needs it. Without one, what is left unread is named in the notices.
    `cancelled` is asked before each page and picture; once it is true, this raises `concurrent.futures.CancelledError`.
    """
    if isinstance(loaded, str):
        return Contents(name, [PageText(1, loaded)])
    reading = _DocumentReader(reader, cancelled)
    if isinstance(loaded, list):
        return reading.part(DocumentPart(name, None, loaded))
    pages: list[PageText] = []
    notices = list(loaded.notices)
    for part in loaded.parts:
        try:
            contents = reading.part(part)
        except MediaError as error:
            if len(loaded.parts) == 1:
                raise
            notices.append(str(error))
        else:
            pages += contents.pages
            notices += contents.notices
    return Contents(name, pages, list(dict.fromkeys(notices)))


class _DocumentReader:
    """One document, a page at a time, so that only one picture is in memory."""

    def __init__(self, reader: Callable[[], PageReader] | None, cancelled: Callable[[], bool]) -> None:
        self._load_reader, self._cancelled = reader, cancelled
        self._reader: PageReader | None = None
        self._recognized = ContentCache(8 << 20)  # by pixels, since a letterhead is on every page
        self._picture_texts: dict[tuple[str, int], str | None] = {}  # by file and frame, since logos repeat
        self.problems: defaultdict[str, list[int]] = defaultdict(list)  # the pages that each notice is about
        self.notices: list[str] = []  # the reader's own

    def part(self, part: DocumentPart) -> Contents:
        self.problems.clear()
        name = part.name
        pages = [self._flow_page(page) if isinstance(page, FlowPage) else self._page(page) for page in part.pages]
        if UNDECODED in self.problems and not any(page.text for page in pages):
            raise MediaError(UNDECODED.format(name=name, pages=_listed(self.problems[UNDECODED])))
        notices = [notice for page in part.pages if isinstance(page, Page) for notice in page.notices]
        notices += [template.format(name=name, pages=_listed(numbers)) for template, numbers in self.problems.items()]
        pages = [replace(page, attachment=part.attachment) for page in pages]
        return Contents(name, pages, list(dict.fromkeys(notices + self.notices)))

    def _flow_page(self, page: FlowPage) -> PageText:
        texts = [block if isinstance(block, str) else self._picture_text(block, page.number) for block in page.blocks]
        return PageText(page.number, "\n\n".join(filter(None, texts)), section=page.section)

    def _picture_text(self, picture: Picture, number: int) -> str:
        """The words in a picture that stands among text."""
        if self._load_reader is None:
            self.problems[UNREAD_PICTURES].append(number)
            return ""
        if (key := (picture.content.digest, picture.frame)) not in self._picture_texts:
            with self._memory_for(picture):
                self._picture_texts[key] = self._laid_out(picture)
        if (text := self._picture_texts[key]) is None:
            self.problems[DAMAGED_PICTURE].append(number)
        return text or ""

    def _laid_out(self, picture: Picture) -> str | None:
        """None if the picture is damaged."""
        try:
            image = picture.decode()
        except MediaError:
            return None
        if not (found := self._recognize(image)):
            return ""
        words = PageWords([word for word in _placed(found, WHOLE_PAGE) if not _is_doubtful(word)])
        size = image.size[::-1] if found.quarter_turns % 2 else image.size
        return words.turned(found.quarter_turns).laid_out(*size, found.skew)[0]

    def _page(self, picture: Picture) -> PageText:
        self._check_cancelled()
        number, page = picture.frame + 1, picture if isinstance(picture, Page) else None
        words, size = page.words() if page else PageWords(), (picture.width, picture.height)
        skew = page.skew if page else 0.0
        if page and not page.needs_reader:
            return PageText(number, *words.laid_out(*size, skew))
        if self._load_reader is None:
            self.problems[_unread_notice(page, words)].append(number)
            return PageText(number, *words.laid_out(*size, skew))

        is_whole = page is None or page.needs_whole_reading
        with self._memory_for(picture):
            found = list(self._recognitions(picture))
        written = BoxIndex((word.box, word.text) for word in words.words + words.lost)
        recognized = (word for box, recognition in found for word in _placed(recognition, box))
        new = [word for word in recognized if not _is_in_text_layer(word, written)]
        if words.lost or (page and page.has_noise and not new):
            self.problems[UNDECODED].append(number)
        if not new:
            if words.ocr_layer:
                self.problems[OLD_OCR].append(number)
            elif is_whole and found and not words.words:
                self.problems[NO_WORDS].append(number)
            return PageText(number, *words.laid_out(*size, skew), is_recognized=is_whole)
        merged, turns = PageWords(words.words + new, [], words.notes), 0
        if len(new) > len(words.words):  # so the reader says which way is up
            main = max((recognition for _, recognition in found), key=lambda recognition: len(recognition.words))
            merged, skew, turns = merged.turned(main.quarter_turns), main.skew, main.quarter_turns % 4
            size = size[::-1] if turns % 2 else size
        return PageText(number, *merged.laid_out(*size, skew), is_recognized=is_whole, quarter_turns=turns)

    def _recognitions(self, picture: Picture) -> Iterator[tuple[Box, Recognition]]:
        if isinstance(picture, Page) and not picture.needs_whole_reading:
            for region in picture.regions:
                if recognition := self._recognize(picture.decode_region(region)):
                    yield region.box, recognition
        elif recognition := self._recognize(picture.decode(), may_repeat=isinstance(picture, Page)):
            yield WHOLE_PAGE, recognition

    def _recognize(self, image: PIL.Image.Image, may_repeat: bool = True) -> Recognition | None:
        """Runs the reader on a picture, with a cache if it may repeat. Returns None for a blank one."""
        self._check_cancelled()
        # A sample of the pixels is enough for nearly every picture that is not blank.
        if _is_blank(image.resize((128, 128), PIL.Image.Resampling.NEAREST)) and _is_blank(image):
            return None
        key = (image.size, hashlib.sha256(image.tobytes()).digest()) if may_repeat else None
        recognition: Recognition | None = self._recognized.get(key) if key else None
        if recognition is None:
            assert self._load_reader
            self._reader = self._reader or self._load_reader()
            with _recognition_lock:
                self._check_cancelled()
                release_freed_memory()  # what decoding and the last picture used
                recognition = self._reader.recognize(image)
            if key:
                self._recognized.put(key, recognition, 300 * len(recognition.words))
            self.notices += recognition.notices
        return recognition

    @contextmanager
    def _memory_for(self, picture: Picture) -> Iterator[None]:
        """Lets threads decode and read one large picture at a time. Small ones do not wait for it to decode."""
        if picture.width * picture.height < LARGE_PIXELS:
            yield
            return
        with _large_picture_lock:
            self._check_cancelled()
            release_freed_memory()
            yield
            release_freed_memory()

    def _check_cancelled(self) -> None:
        if self._cancelled():
            raise CancelledError


def _is_blank(image: PIL.Image.Image) -> bool:
    return all(high - low <= MAX_BLANK_CONTRAST for low, high in image.getextrema())  # type: ignore[misc]


def _unread_notice(page: Page | None, words: PageWords) -> str:
    if words.ocr_layer:
        return OLD_OCR
    if page and page.has_noise:
        return UNREAD_FONT
    return UNREAD_PICTURES if words.words else UNREAD_PAGE


def _placed(recognition: Recognition, region: Box) -> list[PlacedWord]:
    """A region's words, with their boxes on the page."""
    x, y, width, height = region[0], region[1], region[2] - region[0], region[3] - region[1]
    words = []
    for word in recognition.words:
        if not RULE.fullmatch(word.text) and (region == WHOLE_PAGE or not _is_doubtful(word)):
            left, top, right, bottom = turned_box(word.box, -recognition.quarter_turns)
            box = x + left * width, y + top * height, x + right * width, y + bottom * height
            words.append(PlacedWord(word.text, box, recognition.quarter_turns % 4, word.score))
    return words


def _is_doubtful(word: PageWord | PlacedWord) -> bool:
    return word.score < MIN_REGION_SCORE and len(word.text) <= 2


def _is_in_text_layer(word: PlacedWord, written: BoxIndex[str]) -> bool:
    """Whether the text layer has it already. The place of what was typed into a form is known only roughly."""
    left, top, right, bottom = word.box
    reach = bottom - top
    near = written.overlapping((left - 3 * reach, top - reach / 4, right + 3 * reach, bottom + reach / 4))
    return written.covers(word.box, 0.4) or any(text == word.text for _, text in near)


def _listed(numbers: Sequence[int]) -> str:
    numbers = list(dict.fromkeys(numbers))
    return ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")
