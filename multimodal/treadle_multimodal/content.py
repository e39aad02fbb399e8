"""Types media by its bytes, never by its name, and reads as much of it as a prompt's layout needs."""

from __future__ import annotations

import base64
import codecs
import io
import re
from typing import Any, Literal, TypeAlias

from treadle_multimodal.arrays import EmbeddingRows, frames_file, read_rows, rows_file
from treadle_multimodal.audio.recording import locate_audio
from treadle_multimodal.audio.sound import Sound, read_sound
from treadle_multimodal.document.pages import chosen_pages
from treadle_multimodal.document.pdf.file import read_pdf
from treadle_multimodal.image.picture import Picture, picture_format, read_pictures
from treadle_multimodal.io.content import Content
from treadle_multimodal.io.ffmpeg import AUDIO_SIGNATURE, VIDEO_SIGNATURE
from treadle_multimodal.io.policy import TRUSTING, MediaPolicy
from treadle_multimodal.sources import fetch, is_array, locate
from treadle_multimodal.video.frames import Clip, read_clip
from treadle_types.errors import MediaError
from treadle_types.media import Audio, Document, Embedding, Image, Media, Video

Loaded: TypeAlias = str | list[Picture] | Clip | Sound | EmbeddingRows
Kind = Literal["text", "a PDF", "a picture", "audio", "video", "unknown"]  # "video" is a container that may hold some

PDF = rb"(\xef\xbb\xbf)?\s*%PDF-\d"
# The first kinds can be all ASCII, so they are looked for before text; a text file can begin like the others.
UNREAD_TEXTS = {rb"\{\\rtf": "an RTF document", rb"%!PS": "a PostScript document"}
UNREAD_BINARIES = {rb"PK\x03\x04": "an office document or zip archive", rb"\xd0\xcf\x11\xe0": "an office document"}
NOT_IN_TEXT = re.compile(r"[\x00-\x06\x0e-\x19]")
PRINTABLE_PIXELS = rb"P[56]\s+\d+\s+\d+\s+255\s|YUV4MPEG2 W\d"  # what follows these headers can pass for text
TAKES: dict[type[Media], tuple[str, tuple[Kind, ...]]] = {
    Image: ("a picture", ("a picture", "a PDF")),
    Document: ("a document", ("a picture", "a PDF", "text")),
    Audio: ("audio", ("audio", "video")),
    Video: ("a video", ("video", "a picture")),
}


def locate_item(item: Media, policy: MediaPolicy = TRUSTING) -> Content:
    """As `locate`, with samples, frames and embeddings in memory too."""
    source: Any = item.source
    if source is None and item.id is not None:
        raise MediaError(f"no media with the id {item.id!r:.80} is remembered; give its source again")
    if isinstance(item, Audio):
        return locate_audio(source, policy, item.rate)
    if isinstance(item, Video) and is_array(source):
        source = frames_file(source, item.fps or 1, policy)
    elif isinstance(item, Embedding) and is_array(source):
        source = rows_file(source)
    return locate(source, policy)


def load(item: Media, policy: MediaPolicy = TRUSTING) -> Loaded:
    """A text file's text, a picture for each page, a clip of every frame, a sound, or rows. No pixels are kept."""
    content = locate_item(item, policy)
    if isinstance(item, Embedding):
        return read_rows(fetch(content, policy))
    kind = kind_of(content)
    wanted, kinds = next((taken for type_, taken in TAKES.items() if isinstance(item, type_)), ("", ()))
    if kinds and kind not in (*kinds, "unknown"):
        raise MediaError(f"{content.name} is {'a recording' if kind == 'video' else kind}, not {wanted}")
    if kind == "unknown":
        return _unknown(item, content, policy)
    if kind in ("audio", "video"):
        return _recording(item, content, policy, kind)
    content = fetch(content, policy)
    pages = str(item.pages) if isinstance(item, Document) and item.pages else None
    if kind == "a PDF":
        return read_pdf(content, policy, pages, item.password if isinstance(item, Document) else None)
    if kind == "text":
        chosen_pages(pages, 1, content.name, policy)
        return _text(content)
    if not (pictures := read_pictures(content, policy)):
        return _recording(item, content, policy, "video")
    if isinstance(item, Video):
        raise MediaError(f"{content.name} is a still picture, not a video")
    return [pictures[page] for page in chosen_pages(pages, len(pictures), content.name, policy)]


def kind_of(content: Content) -> Kind:
    head = content.head
    if re.match(PDF, head):
        return "a PDF"
    _refuse(content, UNREAD_TEXTS)
    if not re.match(PRINTABLE_PIXELS, head) and _starts_as_text(head):
        return "text"
    if picture_format(head):
        return "a picture"
    _refuse(content, UNREAD_BINARIES)
    if re.match(AUDIO_SIGNATURE, head, re.DOTALL):
        return "audio"
    if re.match(VIDEO_SIGNATURE, head, re.DOTALL):
        return "video"
    return "a PDF" if b"%PDF-" in head[:1024] else "unknown"  # mail programs and servers leave things before it


def data_url(content: Content) -> str:
    types = {"text": "text/plain", "a PDF": "application/pdf", "a picture": f"image/{picture_format(content.head)}"}
    try:
        mime = types.get(kind_of(content), "application/octet-stream").lower()
    except MediaError:
        mime = "application/octet-stream"
    return f"data:{mime};base64,{base64.b64encode(content.data).decode()}"


def _recording(item: Media, content: Content, policy: MediaPolicy, kind: Kind) -> Clip | Sound:
    if kind == "video" and not isinstance(item, Audio) and (clip := read_clip(content, policy)):
        return clip
    if isinstance(item, Video):
        raise MediaError(f"{content.name} is audio, not a video")
    return read_sound(content, policy)


def _unknown(item: Media, content: Content, policy: MediaPolicy) -> Clip | Sound:
    """FFmpeg knows hundreds of formats by more than their first bytes."""
    if isinstance(item, Audio | Video):
        return _recording(item, content, policy, "video")
    if type(item) is Media and NOT_IN_TEXT.search(content.head.decode("latin-1")):
        try:
            return _recording(item, content, policy, "video")
        except MediaError as error:
            if re.search("the limit of| is truncated: ", str(error)):  # so FFmpeg knew the format
                raise
    raise _unreadable(content)


def _unreadable(content: Content) -> MediaError:
    return MediaError(f"{content.name} is neither a picture, PDF, audio or video of a known format nor text in UTF-8")


def _refuse(content: Content, kinds: dict[bytes, str]) -> None:
    for signature, kind in kinds.items():
        if re.match(signature, content.head, re.DOTALL):
            raise MediaError(f"{content.name} is {kind}, which is not supported; save it as a PDF or as text")


def _encoding(data: bytes) -> str:
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _starts_as_text(head: bytes) -> bool:
    try:
        return not NOT_IN_TEXT.search(codecs.getincrementaldecoder(_encoding(head))().decode(head))
    except UnicodeError:
        return False


def _text(content: Content) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content.data), _encoding(content.data)).read()
    except UnicodeError:
        raise _unreadable(content) from None
    if not text or text.isspace():
        raise MediaError(f"{content.name} is empty")
    return text
