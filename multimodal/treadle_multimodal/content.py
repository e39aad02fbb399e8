"""Loads as much of a media item as is needed to lay out a prompt. Callers choose what to do by the type of the result.

To add a picture format that Pillow reads, add a row to `FORMATS` in `image/picture.py`. To add a format of documents,
see `document/formats.py`.
"""

import base64
import re
from typing import Any, TypeAlias

from treadle_multimodal.arrays import EmbeddingRows, embedding_to_npy, frames_to_video, read_embedding
from treadle_multimodal.audio.recording import locate_audio
from treadle_multimodal.audio.sound import Sound, read_sound
from treadle_multimodal.document.parts import CompoundDocument
from treadle_multimodal.document.pdf.file import read_pdf
from treadle_multimodal.document.text import CONTROL_CHARACTERS
from treadle_multimodal.documents import load_document
from treadle_multimodal.file_kinds import FileKind, detect_file_kind, unknown_format_error
from treadle_multimodal.image.picture import Picture, picture_format, read_pictures
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy
from treadle_multimodal.sources import fetch, is_array, locate
from treadle_multimodal.video.frames import Clip, read_clip
from treadle_types.errors import MediaError
from treadle_types.media import Audio, Document, Embedding, Image, Media, Video

Loaded: TypeAlias = str | list[Picture] | CompoundDocument | Clip | Sound | EmbeddingRows

# For each class of item: its name in errors, and the kinds of file that it accepts.
ACCEPTED_KINDS: dict[type[Media], tuple[str, tuple[FileKind, ...]]] = {
    Image: ("a picture", ("a picture", "a PDF")),
    Document: ("a document", ("a picture", "a PDF", "a document", "text")),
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
    return locate(source, policy, item.password if isinstance(item, Document) else None)


def load(item: Media, policy: MediaPolicy = DEFAULT_POLICY) -> Loaded:
    """Opens a media item and reads its headers. No pixels or samples are kept.

    Returns a string for a text file, a `Picture` for each page of a picture or PDF, a `CompoundDocument` for a file
    with sections, pictures among its text or attachments, a `Clip` of all a video's frames, a `Sound`, or
    `EmbeddingRows`. Raises `MediaError` if the file is damaged, unsupported, of the wrong kind for the item, or not
    allowed by `policy`.
    """
    content = locate_item(item, policy)
    if isinstance(item, Embedding):
        return read_embedding(fetch(content, policy))
    kind = detect_file_kind(content, item.encoding if isinstance(item, Document) else None)
    wanted, kinds = next((taken for type_, taken in ACCEPTED_KINDS.items() if isinstance(item, type_)), ("", ()))
    if kinds and kind not in (*kinds, "unknown"):
        raise MediaError(f"{content.name} is {'a recording' if kind == 'video' else kind}, not {wanted}")
    if kind == "unknown":
        return _load_unknown(item, content, policy)
    if kind in ("audio", "video"):
        return _load_recording(item, content, policy, kind)
    content = fetch(content, policy)
    is_animation = kind == "a picture" and not read_pictures(content, policy)
    if is_animation:
        return _load_recording(item, content, policy, "video")
    if isinstance(item, Video):
        raise MediaError(f"{content.name} is a still picture, not a video")
    if isinstance(item, Image) and kind == "a PDF":
        return read_pdf(content, policy, None, None)
    return load_document(content, item if isinstance(item, Document) else Document(content), policy)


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
    raise unknown_format_error(content)
