"""Detects a file's kind from its first bytes, never its name."""

import re
from typing import Literal

from treadle_multimodal.document.formats import has_document_signature
from treadle_multimodal.document.text import CONTROL_CHARACTERS, starts_as_text
from treadle_multimodal.image.picture import picture_format
from treadle_multimodal.io.ffmpeg import AUDIO_SIGNATURE, VIDEO_SIGNATURE
from treadle_multimodal.io.file_bytes import Content
from treadle_types.errors import MediaError

# "a document" is an office file, a mail or an archive. "video" is a container that may hold some.
FileKind = Literal["text", "a PDF", "a document", "a picture", "audio", "video", "unknown"]

PDF_SIGNATURE = rb"(\xef\xbb\xbf)?\s*%PDF-\d"
PDF_AFTER_TEXT = rb"%PDF-\d\.\d\s.*\d 0 obj"  # mail programs and servers leave things before it
# What follows these headers can pass for text in some encoding, above all in a file that is cut short.
TEXT_LIKE_HEADERS = rb"P[4-6]\s+(#.*\n)*\d+\s+\d+\s|YUV4MPEG2 W\d|\x89PNG|\xff\xd8\xff"


def detect_file_kind(content: Content, encoding: str | None = None) -> FileKind:
    """`encoding` is that of the file if it is text. Raises `MediaError` for a format known to be unsupported."""
    head = content.head
    if re.match(PDF_SIGNATURE, head):
        return "a PDF"
    if has_document_signature(head):
        return "a document"
    if head.startswith(b"%!PS"):
        raise MediaError(f"{content.name} is a PostScript document, which is not supported; save it as a PDF")
    if re.search(PDF_AFTER_TEXT, head[:1024], re.DOTALL):
        return "a PDF"
    if not (re.match(TEXT_LIKE_HEADERS, head) or CONTROL_CHARACTERS.search(head.decode("latin-1"))):
        return "text"  # before the signatures, since "BMW" has a bitmap's
    if picture_format(head):
        return "a picture"
    if re.match(AUDIO_SIGNATURE, head, re.DOTALL):
        return "audio"
    if re.match(VIDEO_SIGNATURE, head, re.DOTALL):
        return "video"
    if b"%PDF-" in head[:1024]:
        return "a PDF"
    return "text" if starts_as_text(head, encoding) else "unknown"  # such as UTF-16, whose bytes look binary


def unknown_format_error(content: Content) -> MediaError:
    return MediaError(f"{content.name} is neither a picture, document, audio or video of a known format nor text")
