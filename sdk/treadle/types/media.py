"""Keeps a media item's content past its first use: for retries, agent steps, checkpoints and `Reply.messages`."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import MISSING, fields, replace
from typing import TYPE_CHECKING, Any

from treadle_types.errors import MediaError
from treadle_types.media import Audio, Document, Embedding, Image, Media, TrustedSource, UntrustedSource, Video

if TYPE_CHECKING:
    from treadle_multimodal import Clip, Content, MediaPolicy

PART_TYPES = {Image: "image_url", Audio: "audio_url", Video: "video_url", Embedding: "image_embeds"}
PICTURE_URL = re.compile(
    r"data:image/|https?://[^?#]*\.(jpe?g|png|webp|gif|avif|heic|bmp|tiff?)($|[?#])", re.IGNORECASE
)


class Snapshot:
    """A local file or a download, as the model was given it. `policy` governs any later read."""

    def __init__(self, item: Media, located: Content, copy: Content | None, policy: MediaPolicy) -> None:
        self._item, self._copy, self._policy = item, copy, policy
        self._name, self._file = located.name, located if located.path else None
        self._digest: str | None = None  # of a copy that was released

    def content(self) -> Content:
        """The bytes that the model saw. Raises `MediaError` if there is no copy and the source has changed."""
        if copy := self._copy:
            return copy
        with suppress(MediaError):
            if self._file and self._digest is None:
                self._file.open().close()  # checks its size, time and inode
                return self._file
            if (current := self._read_again()).digest == self._digest:
                return current
        raise MediaError(f"{self._name} has changed or gone since the model saw it, so it cannot be in the history")

    def release(self) -> None:
        """Free the copy, unless it is of a local file that has changed since."""
        with suppress(MediaError):
            if self._copy and (self._file is None or self._read_again().data == self._copy.data):
                self._digest = self._copy.digest
                self._copy = None

    def _read_again(self) -> Content:
        from treadle_multimodal import fetch, locate_item

        return fetch(self._file.path) if self._file else locate_item(self._item, self._policy)


def is_url(item: Media) -> bool:
    return isinstance(item.source, str) and item.source.lower().startswith(("http://", "https://"))


def is_volatile(item: Media) -> bool:
    """Whether the caller may close or change the source: a file object, a PIL image, an array, or a list of such."""
    source = item.source
    return isinstance(source, list | tuple | dict) or any(
        hasattr(source, attribute) for attribute in ("read", "__array_interface__", "__array__")
    )


def wants_soundtrack(item: Media, clip: Clip) -> bool:
    return clip.has_sound and not (isinstance(item, Video) and not item.sound)


def fetched(item: Media, policy: MediaPolicy | None = None) -> Media:
    """A copy of the item that holds its bytes. An item with only an id is returned unchanged."""
    from treadle_multimodal import MediaPolicy, fetch, locate_item

    if item.source is None and item.id is not None:
        return item
    policy = policy or MediaPolicy()
    return replace(item, source=fetch(locate_item(item, policy), policy))


def snapshot_if_mutable(item: Media) -> Media:
    """The item with its bytes read now, if the caller could close or change its source."""
    return fetched(item) if is_volatile(item) else item


def options_of(item: Media) -> dict[str, Any]:
    """The keywords that differ from their defaults, as JSON data."""
    values = ((field, getattr(item, field.name)) for field in fields(item) if field.default is not MISSING)
    changed = {field.name: value for field, value in values if value != field.default}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}


def as_url(item: Media) -> str:
    """A data URL of the item's bytes, or its own URL where it is remote or too large for one."""
    source = item.source
    if isinstance(source, UntrustedSource) or (isinstance(source, str) and source.startswith("data:")):
        return str(source)
    if is_url(item):
        return TrustedSource(source)
    from treadle_multimodal import MediaPolicy, data_url, fetch, locate_item

    content = locate_item(item)
    if content.path and content.size > MediaPolicy().max_bytes:  # a long recording, which is read in place
        return TrustedSource(content.path.as_uri())
    return data_url(fetch(content))


def as_part(item: Media) -> dict[str, Any]:
    """An OpenAI-style content part, from which `treadle.intake` reads the same item again."""
    if isinstance(item.source, Snapshot):
        item = replace(item, source=item.source.content())
    options = options_of(item)
    id_field = {"uuid": options.pop("id")} if "id" in options else {}
    url = None if item.source is None and id_field else as_url(item)
    kind = next((kind for type_, kind in PART_TYPES.items() if isinstance(item, type_)), None)
    if kind is None and not isinstance(item, Document) and PICTURE_URL.match(url or ""):
        kind = "image_url"
    if kind:
        return {"type": kind, kind: {"url": url, **options}, **id_field}
    key = "file_data" if url and url.startswith("data:") else "file_url"
    return {"type": "file", "file": {key: url, **options}, **id_field}
