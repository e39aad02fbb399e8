"""A record's document as pages that a browser can show safely: pictures drawn here, plain text, and recordings."""

import io
import math
import threading
import wave
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from treadle.cores.reading.results import ResultCache
from treadle.review.orientation import find_quarter_turns, may_be_turned
from treadle_multimodal import Clip, CompoundDocument, Content, MediaPolicy, Picture, Sound, load, locate
from treadle_multimodal.audio.recording import open_audio
from treadle_multimodal.document.parts import FlowPage
from treadle_multimodal.file_kinds import detect_file_kind
from treadle_types.errors import MediaError
from treadle_types.media import Document, Media

MAX_PIXELS = 6_000_000  # of a picture that is sent; an A4 page at 250 dpi
MAX_JPEG_SIDE, JPEG_QUALITY = 65000, 90
WAV_RATE = 16000
OPEN_BYTES = 512 << 20  # of the files that stay open


@dataclass(frozen=True)
class ReviewPage:
    """A page, a sheet, a slide or a whole recording."""

    kind: Literal["picture", "text", "audio", "video"]
    number: int = 1
    attachment: str | None = None
    section: str | None = None
    text: str = ""
    pictures: Sequence[Picture] = ()  # the page itself, or those among its text
    recording: Content | None = None


class DocumentOpener:
    """Opens the job's files, and remembers the last few. Thread-safe. Its methods raise `MediaError`."""

    def __init__(self, policy: MediaPolicy, password: str | None = None, encoding: str | None = None) -> None:
        self._policy, self._password, self._encoding = policy, password, encoding
        self._opened = ResultCache[list[ReviewPage]](OPEN_BYTES, _bytes_held)
        self._turns: dict[tuple[str, int], int] = {}  # by the file's digest and the page
        self._reading = threading.Lock()  # a reader uses every core for one page
        self.wav = lru_cache(maxsize=1)(self._wav)

    def pages(self, path: Path, attachment: str | None, pages: str | None) -> list[ReviewPage]:
        """Those of a file, or of the attachment and the range that a record names."""
        if path.exists() and not path.is_file():  # such as /dev/stdin, which would never end
            raise MediaError(f"{path} is not a file that can be read again")
        content = locate(path, self._policy, self._password)
        key = path, content.stamp or content.digest, attachment, pages
        return self._opened.get(key, lambda: self._open(content, attachment, pages), lambda: False)

    def describe(self, page: ReviewPage) -> dict[str, Any]:
        """What the browser needs to lay out a page. Its `turns` are None until `quarter_turns` has found them."""
        scan = _scan_of(page)
        return {name: getattr(page, name) for name in ("kind", "number", "attachment", "section", "text")} | {
            "name": ", ".join(filter(None, (page.attachment, page.section or f"page {page.number}"))),
            "sizes": [(picture.width, picture.height) for picture in page.pictures],
            "turns": self._turns.get((scan.content.digest, scan.frame)) if scan else 0,
        }

    def quarter_turns(self, page: ReviewPage) -> int:
        """The turns anticlockwise that make a page upright. A scan is read for this, which takes seconds."""
        if not (scan := _scan_of(page)):
            return 0
        with self._reading:
            if (key := (scan.content.digest, scan.frame)) not in self._turns:
                self._turns[key] = find_quarter_turns(scan)
            return self._turns[key]

    def _wav(self, recording: Content) -> Content:
        """A recording's sound in a format that every browser plays."""
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, WAV_RATE, 0, "NONE", ""))
            for block in open_audio(recording, self._policy).blocks(WAV_RATE):
                writer.writeframes((block.clip(-1, 1) * 32767).astype("<i2").tobytes())
        return Content(recording.name, file.getvalue())

    def _open(self, content: Content, attachment: str | None, pages: str | None) -> list[ReviewPage]:
        item: Media = Document(
            content, pages=pages, password=self._password, encoding=self._encoding, attachment=attachment
        )
        if detect_file_kind(content, self._encoding) in ("audio", "video", "unknown"):
            item = Media(content)
        loaded = load(item, self._policy)
        if isinstance(loaded, Sound | Clip):
            return [ReviewPage("audio" if isinstance(loaded, Sound) else "video", recording=content)]
        if isinstance(loaded, str):
            return [ReviewPage("text", attachment=attachment, text=loaded)]
        if isinstance(loaded, list):
            return [_shown(page, attachment) for page in loaded]
        assert isinstance(loaded, CompoundDocument)
        # A source names its attachment from the outermost file.
        named = (("/".join(filter(None, (attachment, part.attachment))) or None, part) for part in loaded.parts)
        return [_shown(page, name) for name, part in named for page in part.pages]


def to_jpeg(picture: Picture, quarter_turns: int) -> bytes:
    """The picture, turned anticlockwise. Only its pixels reach the browser, whatever else its file holds."""
    width, height = picture.width, picture.height
    scale = min(math.sqrt(MAX_PIXELS / (width * height)), MAX_JPEG_SIDE / max(width, height), 1)
    size = math.ceil(width * scale), math.ceil(height * scale)
    image, file = picture.decode(size), io.BytesIO()
    image.thumbnail(size)
    image.rotate(90 * quarter_turns, expand=True).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


def _shown(page: Picture | FlowPage, attachment: str | None) -> ReviewPage:
    if isinstance(page, Picture):
        return ReviewPage("picture", page.frame + 1, attachment, pictures=[page])
    text = "\n\n".join(block for block in page.blocks if isinstance(block, str))
    pictures = [block for block in page.blocks if isinstance(block, Picture)]
    return ReviewPage("text", page.number, attachment, page.section, text, pictures)


def _scan_of(page: ReviewPage) -> Picture | None:
    """The page's picture, if only a reader can tell which way is up."""
    return page.pictures[0] if page.kind == "picture" and may_be_turned(page.pictures[0]) else None


def _bytes_held(pages: list[ReviewPage]) -> int:
    """At most half the budget, so that even the largest file stays open while it is shown."""
    files = {id(picture.content): picture.content.size for page in pages for picture in page.pictures}
    return min(sum(len(page.text) for page in pages) + sum(files.values()), OPEN_BYTES // 2)
