"""Reads media into words with no language model: pages by their text layer or a reader, and sound by a transcriber."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace

from treadle.cores.reading.media_text import MediaText
from treadle.cores.reading.readers import open_reader
from treadle.cores.reading.results import ResultCache
from treadle.cores.reading.transcripts import transcribed
from treadle.cores.speech import Segment
from treadle.types.job import Core, CoreOpener
from treadle.types.media import wants_soundtrack
from treadle_multimodal import (
    Clip,
    CompoundDocument,
    Content,
    EmbeddingRows,
    Loaded,
    MediaPolicy,
    Page,
    Picture,
    Sound,
    fetch,
    load,
    locate_item,
)
from treadle_multimodal.audio.sound import audio_notices
from treadle_multimodal.document.contents import Contents
from treadle_multimodal.document.reading import read_pages
from treadle_multimodal.image.picture import read_pictures
from treadle_multimodal.io.memo import ContentCache
from treadle_types.errors import MediaError, ModelError, ServerError
from treadle_types.media import Audio, Media

# The budgets of what is remembered: items that have an id, documents, and transcripts.
NAMED_BYTES, CONTENTS_BYTES, TRANSCRIPT_BYTES = 512 << 20, 256 << 20, 128 << 20
MAX_KEPT_BYTES = 32 << 20  # a larger local file with an id is remembered by its path
WORD_BYTES = 400  # about what Python takes for a word with its box or its times


@dataclass(frozen=True, slots=True)
class LoadedItem:
    """An item whose file has been found, typed and checked against the policy, but not yet read into words."""

    item: Media
    content: Content
    loaded: Loaded

    @property
    def pictures(self) -> list[Picture]:
        """Its pages that can be drawn, and the pictures among its text."""
        loaded = self.loaded
        return loaded.pictures if isinstance(loaded, CompoundDocument) else loaded if isinstance(loaded, list) else []

    @property
    def has_sound(self) -> bool:
        """Whether it has sound that the caller wants heard."""
        loaded = self.loaded
        return isinstance(loaded, Sound) or (isinstance(loaded, Clip) and wants_soundtrack(self.item, loaded))


class MediaReader:
    """Thread-safe. It remembers each result by the file's digest and options, and shares none between cache scopes.

    `reader` is a value of the keyword of that name, or None for the default. `open_core` loads a reader that is a
    vision model. `transcriber` is called when sound must be transcribed, and gives a speech core that its owner closes.
    """

    def __init__(
        self,
        reader: str | os.PathLike[str] | None,
        policy: MediaPolicy,
        open_core: CoreOpener,
        transcriber: Callable[[], Core] | None = None,
    ) -> None:
        self.policy, self._transcriber = policy, transcriber
        self._load_reader = open_reader(reader, open_core)
        self._by_id = ContentCache(NAMED_BYTES)
        self._contents = ResultCache(CONTENTS_BYTES, _contents_bytes)
        self._transcripts = ResultCache(TRANSCRIPT_BYTES, _transcript_bytes)

    @property
    def reader_name(self) -> str:
        return self._load_reader.name if self._load_reader else "none"

    def read(self, item: Media, cache_scope: str = "", cancelled: Callable[[], bool] = lambda: False) -> MediaText:
        """Load an item and read its words. This blocks."""
        return self.read_loaded(self.load(item, cache_scope), cache_scope, cancelled)

    def close(self) -> None:
        if self._load_reader:
            self._load_reader.close()

    def load(self, item: Media, cache_scope: str) -> LoadedItem:
        """The quick part of `read`, which refuses a bad file."""
        content = self._content(item, cache_scope)
        loaded = load(replace(item, source=content), self.policy)
        if item.id is not None:
            self._by_id.put((cache_scope, item.id), content, len(content.data) + len(item.id))
        return LoadedItem(item, content, loaded)

    def read_loaded(self, file: LoadedItem, cache_scope: str, cancelled: Callable[[], bool]) -> MediaText:
        """The slow part of `read`."""
        name, loaded = file.content.name, file.loaded
        if isinstance(loaded, EmbeddingRows):
            raise MediaError(f"{name} is an embedding, which has no words to read")
        if isinstance(loaded, Sound | Clip):
            segments = self.segments(file, cache_scope, cancelled)
            notices = () if segments is None else tuple(audio_notices(loaded.content))
            return MediaText(name, "audio" if isinstance(loaded, Sound) else "video", None, segments, notices)
        if isinstance(loaded, str):
            contents = read_pages(name, loaded, None)
        else:
            contents = self.contents(loaded, cache_scope, cancelled)
        contents = _within_attachment(replace(contents, name=name), getattr(file.item, "attachment", None))
        if not file.pictures:
            return MediaText(name, "text", contents, notices=contents.notices)
        first = file.pictures[0]
        is_picture_file = isinstance(loaded, list) and not isinstance(first, Page)
        is_picture = is_picture_file and len(read_pictures(first.content, self.policy)) == 1
        return MediaText(name, "picture" if is_picture else "pages", contents, notices=contents.notices)

    def needs_reader(self, file: LoadedItem) -> bool:
        """Whether `contents` would read pixels, which is slow."""
        pages = file.pictures if self._load_reader else ()
        return any(not isinstance(page, Page) or page.needs_reader for page in pages)

    def contents(
        self, pages: list[Picture] | CompoundDocument, cache_scope: str, cancelled: Callable[[], bool]
    ) -> Contents:
        """The words of a document's pages, from the cache if the same pages were read before."""
        identity: Hashable
        if isinstance(pages, list):  # no password is in its key, since only the right one gives its pages
            name, identity = pages[0].content.name, (pages[0].content.digest, tuple(page.frame for page in pages))
        else:
            name, identity = pages.name, pages.identity

        def read() -> Contents:
            try:
                return read_pages(name, pages, self._load_reader, cancelled)
            except CancelledError:
                raise ServerError("the request was cancelled") from None

        try:
            return _renamed(self._contents.get((cache_scope, identity), read, cancelled), name)
        except ModelError as error:
            # On a machine that is offline, a logo must not cost a document its text.
            if self.reader_name != "auto" or not _has_text(pages):
                raise
            layer = read_pages(name, pages, None)
            return replace(layer, notices=(*layer.notices, str(error)))

    def segments(self, file: LoadedItem, cache_scope: str, cancelled: Callable[[], bool]) -> Sequence[Segment] | None:
        """The transcript of a file's sound. None if it has none, or if there is no transcriber."""
        if not ((transcriber := self._transcriber) and file.has_sound):
            return None
        item = file.item
        audio = Audio(file.content, channels=getattr(item, "channels", None), language=getattr(item, "language", None))
        key = cache_scope, file.content.digest, audio.channels, audio.language
        return self._transcripts.get(key, lambda: transcribed(transcriber(), audio, cancelled), cancelled)

    def _content(self, item: Media, cache_scope: str) -> Content:
        """The source decides. The id stands in only for no source, or for the same file once it has been deleted."""
        if item.source is None:
            return self._remembered(item, cache_scope) or self._located(item)
        try:
            return self._located(item)
        except MediaError as error:
            content = self._remembered(item, cache_scope) if isinstance(error.__cause__, FileNotFoundError) else None
            if content and content.name == str(item.source):
                return content
            raise

    def _remembered(self, item: Media, cache_scope: str) -> Content | None:
        content: Content | None = self._by_id.get((cache_scope, item.id))
        try:
            if content:
                content.open().close()
        except MediaError:  # it was remembered by its path, and has gone or changed
            return None
        return content

    def _located(self, item: Media) -> Content:
        content = locate_item(item, self.policy)
        is_small = content.size <= min(MAX_KEPT_BYTES, self.policy.max_bytes)
        return fetch(content, self.policy) if item.id is not None and is_small else content


def _has_text(loaded: list[Picture] | CompoundDocument) -> bool:
    """Whether it says anything without a reader."""
    if isinstance(loaded, list):
        return any(isinstance(page, Page) and page.text for page in loaded)
    return any(page.text for page in read_pages(loaded.name, loaded, None).pages)


def _within_attachment(contents: Contents, attachment: str | None) -> Contents:
    """Names the pages of one attachment as they are named when the whole file is read."""
    if attachment is None:
        return contents
    paths = ("/".join(filter(None, (attachment, page.attachment))) for page in contents.pages)
    return replace(
        contents, pages=[replace(page, attachment=path) for page, path in zip(contents.pages, paths, strict=True)]
    )


def _renamed(contents: Contents, name: str) -> Contents:
    """The same bytes come again under another name, as when a later turn holds them as a data URL."""
    if contents.name == name:
        return contents
    old_name = re.compile(rf"(?<!\S){re.escape(contents.name)}(?!\w)")
    notices = tuple(old_name.sub(lambda _: name, notice, count=1) for notice in contents.notices)
    return replace(contents, name=name, notices=notices)


def _contents_bytes(contents: Contents) -> int:
    return sum(len(page.text) + WORD_BYTES * len(page.words) for page in contents.pages)


def _transcript_bytes(segments: Sequence[Segment]) -> int:
    return WORD_BYTES * sum(1 + len(segment.words) + len(segment.logprobs) for segment in segments)
