"""`treadle.read`."""

import threading
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

from treadle.concurrency.deadlines import check_timeout, with_timeout
from treadle.concurrency.flow import finish, until
from treadle.concurrency.progress import with_progress
from treadle.concurrency.threads import on_thread
from treadle.cores.loading import open_core
from treadle.cores.reading.media_reader import MediaReader
from treadle.cores.reading.media_text import MediaText
from treadle_multimodal import MediaPolicy
from treadle_multimodal.document.contents import Contents
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Audio, Document, Embedding, Media, Video


def read(
    source: Any,
    *,
    pages: int | str | Iterable[int] | None = None,
    password: str | None = None,
    encoding: str | None = None,
    reader: str | PathLike[str] = "auto",
    timeout: float | None = None,
) -> Contents:
    """Read a document of any type, and give its text as a text model is shown it, with the place of each word.

    Args:
        source: A path, URL, bytes, file object, PIL image or array, or a `Document` or `Image` that holds one.
        pages: Those to read, counted from 1: a number, several, or text such as "1-3,7,10-". By default all.
        password: Opens a locked PDF, office file or archive, and any such file inside it.
        encoding: That of a text file, such as "cp1252". By default it is detected.
        reader: What reads pictures and scanned pages: "auto" ($TREADLE_READER, or else the default reader), a folder
            with a PP-OCR model, a vision model's name or folder, or "none". It is loaded only if a page needs it.
        timeout: The most seconds to wait. By default there is no limit.

    Returns:
        The document's text, its pages with their words, and notices about what could not be read.

    Raises:
        MediaError: The file is missing, damaged, locked, over a limit, or a recording or video.
        RequestError: An argument is not valid.
        ModelError: The reader cannot be loaded.
        RequestTimeoutError: It took longer than `timeout`.
    """
    document, seconds = as_document(source, pages, password, encoding), check_timeout(timeout)
    return read_document(MediaReader(reader, MediaPolicy(), open_core), document, seconds)


def as_document(
    source: Any, pages: int | str | Iterable[int] | None, password: str | None, encoding: str | None
) -> Document:
    """The source as a `Document`. A keyword that is given overrides its own."""
    if isinstance(source, Audio | Video | Embedding):
        raise RequestError(f"read takes a document or a picture, not {type(source).__name__}(...)")
    given: dict[str, Any] = {"pages": pages, "password": password, "encoding": encoding}
    if isinstance(source, Document):
        return replace(source, **{name: value for name, value in given.items() if value is not None})
    return Document(source.source if isinstance(source, Media) else source, **given)


def read_document(media_reader: MediaReader, document: Document, timeout: float | None = None) -> Contents:
    """Reads on another thread, which closes `media_reader`. After a timeout or Ctrl-C, it stops at the next page."""
    stopped = threading.Event()

    def work() -> MediaText:
        with closing(media_reader):
            return media_reader.read(document, "", stopped.is_set)

    try:
        reading = until(on_thread(work, "read"), "reading pages")
        text = finish(with_progress(with_timeout(reading, timeout), "read"))
    finally:
        stopped.set()
    if text.contents is None:  # an animation, which passes for a picture until it is opened
        raise MediaError(f"{text.name} is a video, not a document")
    return text.contents
