"""Media in OpenAI-style content parts. Beside its URL, a part takes the keywords of its item; `uuid` is its id."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from treadle_types.errors import RequestError
from treadle_types.media import Audio, Document, Embedding, Image, Media, TrustedSource, UntrustedSource, Video

# A part's type: its item, and the fields that may hold a URL and bare base64.
PARTS: dict[str, tuple[type[Media], str, str]] = {
    "image_url": (Image, "url", ""),
    "audio_url": (Audio, "url", ""),
    "video_url": (Video, "url", ""),
    "input_audio": (Audio, "url", "data"),
    "image_embeds": (Embedding, "url", "data"),
    "file": (Media, "file_url", "file_data"),
}
IGNORED_FIELDS = ("filename", "format")  # a file's type is detected from its content
PCM_RATE = 24000  # of OpenAI's "pcm16", which has no header


def read_media(part: Mapping[str, Any], where: str) -> Media:
    """The media item of a content part. `where` names the part in errors."""
    kind = part["type"]
    item, url_field, data_field = PARTS[kind]
    body, where = part.get(kind), f"{where}.{kind}"
    if isinstance(body, str):
        body = {data_field or url_field: body}
    if not isinstance(body := {} if body is None else body, Mapping):
        raise RequestError(f"{where} must be an object, not {type(body).__name__}")
    options = {name: value for name, value in body.items() if value is not None and name not in IGNORED_FIELDS}
    if "file_id" in options:
        raise RequestError(f"{where}.file_id names a file on a server; give file_data")
    url, data = options.pop(url_field, None), options.pop(data_field, None)
    if url and data is not None:
        raise RequestError(f"{where} has both {url_field} and {data_field}; give one")
    if not isinstance(source := url if data is None else data, str) and not (source is None and part.get("uuid")):
        raise RequestError(f"{where} is not well-formed: it needs {data_field or url_field}, as a string")
    if data is not None and not data.startswith("data:"):
        source = f"data:application/octet-stream;base64,{data}"
    if source is not None and not (source.startswith("data:") or isinstance(source, TrustedSource)):
        source = UntrustedSource(source)
    if item is Audio and body.get("format") == "pcm16":
        options.setdefault("rate", PCM_RATE)
    if options.get("detail") in ("original", ""):
        options["detail"] = "high" if options["detail"] else "auto"
    if item is Media and options.keys() & {"pages", "detail", "password", "encoding", "attachment"}:
        item = Document
    keywords = [field.name for field in fields(item) if field.name not in ("source", "id")]
    if unknown := [name for name in options if name not in keywords]:
        raise RequestError(f"{where} has no field {unknown[0]!r:.60}")
    try:
        return item(source, id=part.get("uuid"), **options)
    except RequestError as error:
        raise RequestError(f"{where}{'.' if re.match('[a-z_]+ must', str(error)) else ': '}{error}") from None
