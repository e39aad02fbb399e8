"""Detects a file's type from its bytes, never its name, and loads as much as is needed to lay out a prompt.

To add a picture format that Pillow reads, add a row to `FORMATS` in `image/picture.py`. To add another type of file,
write a reader that returns one of `Loaded`. Then, in this module, name it in `FileKind`, detect it in
`detect_file_kind`, list it in `ACCEPTED_KINDS` and call the reader in `load`. Callers choose what to do by the type
that `load` returns. If `encoding=` should apply to the new type, see `treadle/cores/reading/encodings.py` too.
"""

from __future__ import annotations

import base64
import codecs
import io
import re
from typing import Any, Literal, TypeAlias

from treadle_multimodal.arrays import EmbeddingRows, embedding_to_npy, frames_to_video, read_embedding
from treadle_multimodal.audio.recording import locate_audio
from treadle_multimodal.audio.sound import Sound, read_sound
from treadle_multimodal.document.pages import chosen_pages
from treadle_multimodal.document.pdf.file import read_pdf
from treadle_multimodal.image.picture import Picture, picture_format, read_pictures
from treadle_multimodal.io.ffmpeg import AUDIO_SIGNATURE, VIDEO_SIGNATURE
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy
from treadle_multimodal.sources import fetch, is_array, locate
from treadle_multimodal.video.frames import Clip, read_clip
from treadle_types.errors import MediaError
from treadle_types.media import Audio, Document, Embedding, Image, Media, Video

Loaded: TypeAlias = str | list[Picture] | Clip | Sound | EmbeddingRows
FileKind = Literal[
    "text", "a PDF", "a picture", "audio", "video", "unknown"
]  # "video" is a container that may hold some

PDF_SIGNATURE = rb"(\xef\xbb\xbf)?\s*%PDF-\d"
# Text formats are checked before plain text, which they would pass for. Binary ones are checked after it.
UNSUPPORTED_TEXT_FORMATS = {rb"\{\\rtf": "an RTF document", rb"%!PS": "a PostScript document"}
UNSUPPORTED_BINARY_FORMATS = {
    rb"PK\x03\x04": "an office document or zip archive",
    rb"\xd0\xcf\x11\xe0": "an office document",
}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x06\x0e-\x19]")
TEXT_LIKE_HEADERS = rb"P[56]\s+\d+\s+\d+\s+255\s|YUV4MPEG2 W\d"  # what follows these headers can pass for text
# For each class of item: its name in errors, and the kinds of file that it accepts.
ACCEPTED_KINDS: dict[type[Media], tuple[str, tuple[FileKind, ...]]] = {
    Image: ("a picture", ("a picture", "a PDF")),
    Document: ("a document", ("a picture", "a PDF", "text")),
    Audio: ("audio", ("audio", "video")),
    Video: ("a video", ("video", "a picture")),
}


def locate_item(item: Media, policy: MediaPolicy = DEFAULT_POLICY) -> Content:
    """Resolves an item's source as `locate` does, and also accepts samples, frames and embeddings in memory."""
    source: Any = item.source
    if source is None and item.id is not None:
        raise MediaError(f"no media with the id {item.id!r:.80} is remembered; give its source again")
    if isinstance(item, Audio):
        return locate_audio(source, policy, item.rate)
    if isinstance(item, Video) and is_array(source):
        source = frames_to_video(source, item.fps or 1, policy)
    elif isinstance(item, Embedding) and is_array(source):
        source = embedding_to_npy(source)
    return locate(source, policy)


def load(item: Media, policy: MediaPolicy = DEFAULT_POLICY) -> Loaded:
    """Opens a media item and reads its headers. No pixels or samples are kept.

    Returns a string for a text file, a `Picture` for each page of a picture or PDF, a `Clip` of all a video's frames, a
    `Sound`, or `EmbeddingRows`. Raises `MediaError` if the file is damaged, unsupported, of the wrong kind for the
    item, or not allowed by `policy`.
    """
    content = locate_item(item, policy)
    if isinstance(item, Embedding):
        return read_embedding(fetch(content, policy))
    kind = detect_file_kind(content)
    wanted, kinds = next((taken for type_, taken in ACCEPTED_KINDS.items() if isinstance(item, type_)), ("", ()))
    if kinds and kind not in (*kinds, "unknown"):
        raise MediaError(f"{content.name} is {'a recording' if kind == 'video' else kind}, not {wanted}")
    if kind == "unknown":
        return _load_unknown(item, content, policy)
    if kind in ("audio", "video"):
        return _load_recording(item, content, policy, kind)
    content = fetch(content, policy)
    pages = str(item.pages) if isinstance(item, Document) and item.pages else None
    if kind == "a PDF":
        return read_pdf(content, policy, pages, item.password if isinstance(item, Document) else None)
    if kind == "text":
        chosen_pages(pages, 1, content.name, policy)
        return _decode_text(content)
    if not (pictures := read_pictures(content, policy)):
        return _load_recording(item, content, policy, "video")
    if isinstance(item, Video):
        raise MediaError(f"{content.name} is a still picture, not a video")
    return [pictures[page] for page in chosen_pages(pages, len(pictures), content.name, policy)]


def detect_file_kind(content: Content) -> FileKind:
    """Detects a file's kind from its first bytes. Raises `MediaError` for a format known to be unsupported."""
    head = content.head
    if re.match(PDF_SIGNATURE, head):
        return "a PDF"
    _reject_unsupported(content, UNSUPPORTED_TEXT_FORMATS)
    if not re.match(TEXT_LIKE_HEADERS, head) and _starts_as_text(head):
        return "text"
    if picture_format(head):
        return "a picture"
    _reject_unsupported(content, UNSUPPORTED_BINARY_FORMATS)
    if re.match(AUDIO_SIGNATURE, head, re.DOTALL):
        return "audio"
    if re.match(VIDEO_SIGNATURE, head, re.DOTALL):
        return "video"
    return "a PDF" if b"%PDF-" in head[:1024] else "unknown"  # mail programs and servers leave things before it


def data_url(content: Content) -> str:
    """Encodes fetched content as a base64 `data:` URL."""
    types = {"text": "text/plain", "a PDF": "application/pdf", "a picture": f"image/{picture_format(content.head)}"}
    try:
        mime = types.get(detect_file_kind(content), "application/octet-stream").lower()
    except MediaError:
        mime = "application/octet-stream"
    return f"data:{mime};base64,{base64.b64encode(content.data).decode()}"


def _load_recording(item: Media, content: Content, policy: MediaPolicy, kind: FileKind) -> Clip | Sound:
    if kind == "video" and not isinstance(item, Audio) and (clip := read_clip(content, policy)):
        return clip
    if isinstance(item, Video):
        raise MediaError(f"{content.name} is audio, not a video")
    return read_sound(content, policy)


def _load_unknown(item: Media, content: Content, policy: MediaPolicy) -> Clip | Sound:
    """Tries FFmpeg on a file with no known signature, since it can probe hundreds of other formats."""
    if isinstance(item, Audio | Video):
        return _load_recording(item, content, policy, "video")
    if type(item) is Media and CONTROL_CHARACTERS.search(content.head.decode("latin-1")):
        try:
            return _load_recording(item, content, policy, "video")
        except MediaError as error:
            if re.search("the limit of| is truncated: ", str(error)):  # so FFmpeg knew the format
                raise
    raise _unknown_format_error(content)


def _unknown_format_error(content: Content) -> MediaError:
    return MediaError(f"{content.name} is neither a picture, PDF, audio or video of a known format nor text in UTF-8")


def _reject_unsupported(content: Content, kinds: dict[bytes, str]) -> None:
    for signature, kind in kinds.items():
        if re.match(signature, content.head, re.DOTALL):
            raise MediaError(f"{content.name} is {kind}, which is not supported; save it as a PDF or as text")


def _encoding(data: bytes) -> str:
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _starts_as_text(head: bytes) -> bool:
    try:
        return not CONTROL_CHARACTERS.search(codecs.getincrementaldecoder(_encoding(head))().decode(head))
    except UnicodeError:
        return False


def _decode_text(content: Content) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content.data), _encoding(content.data)).read()
    except UnicodeError:
        raise _unknown_format_error(content) from None
    if not text or text.isspace():
        raise MediaError(f"{content.name} is empty")
    return text
