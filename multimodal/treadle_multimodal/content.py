"""Types media by its bytes, never by its name."""

from __future__ import annotations

import base64
import codecs
import io
import re

from treadle_multimodal.picture import Picture, picture_format, read_pictures
from treadle_multimodal.policy import TRUSTING, MediaPolicy
from treadle_multimodal.sources import Content, fetch
from treadle_types.errors import MediaError
from treadle_types.media import Image, Media

# The first kinds can be all ASCII, so they are looked for before text; a text file can begin like the second.
DOCUMENTS = {rb"\s*%PDF-": "a PDF document", rb"\{\\rtf": "an RTF document", rb"%!PS": "a PostScript document"}
BINARIES = {
    rb"PK\x03\x04": "an office document or zip archive",
    rb"\xd0\xcf\x11\xe0": "an office document",
    rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|ID3|#!AMR|caff|....ftypM4[AB]|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]": "audio",
    rb"OggS.{24}\x80theora|RIFF....AVI |FLV\x01|\x00\x00\x01[\xb3\xba]|G.{187}G.{187}G": "video",
    rb"OggS": "audio",
    rb"....(ftyp|moov)|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75": "video or audio",
}
NOT_IN_TEXT = re.compile(r"[\x00-\x06\x0e-\x19]")
PNM_HEADER = re.compile(rb"P[56]\s+\d+\s+\d+\s+255\s")  # the pixels after it can all be printable bytes


def load(media: Media, policy: MediaPolicy = TRUSTING) -> str | list[Picture]:
    """A text file's text, or a picture for each page. Pictures are read only as far as their headers."""
    content = fetch(media.source, policy)
    _refuse(content, DOCUMENTS)
    if (text := _text(content.data)) is not None:
        if isinstance(media, Image):
            raise MediaError(f"{content.name} is text, not a picture")
        if not text.strip():
            raise MediaError(f"{content.name} is empty")
        return text
    if picture_format(content.data):
        return read_pictures(content, policy)
    _refuse(content, BINARIES)
    raise MediaError(f"{content.name} is neither a picture of a known format nor text in UTF-8")


def data_url(content: Content) -> str:
    if _text(content.data) is not None:
        kind = "text/plain"
    else:
        kind = f"image/{name.lower()}" if (name := picture_format(content.data)) else "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content.data).decode()}"


def _refuse(content: Content, kinds: dict[bytes, str]) -> None:
    for signature, kind in kinds.items():
        if re.match(signature, content.data[:1024], re.DOTALL):
            raise MediaError(f"{content.name} is {kind}, which is not supported; give a picture or a text file")


def _text(data: bytes) -> str | None:
    if PNM_HEADER.match(data[:64]):
        return None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    reader = io.TextIOWrapper(io.BytesIO(data), encoding)
    try:
        start = reader.read(4096)  # enough to turn a picture away without reading it all
        return None if NOT_IN_TEXT.search(start) else start + reader.read()
    except UnicodeError:
        return None
