"""Text files in an encoding that the caller names."""

import codecs
import io
from dataclasses import replace

from treadle_multimodal import Content, MediaPolicy, fetch, locate_item
from treadle_multimodal.content import CONTROL_CHARACTERS, detect_file_kind
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Media


def check_encoding(encoding: object) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # type: ignore[arg-type]
    except (LookupError, TypeError, ValueError):
        raise RequestError(f"encoding must name a text encoding, such as cp1252, not {encoding!r:.60}") from None


def with_encoding(item: Media, encoding: str | None, policy: MediaPolicy) -> Media:
    """A text file's item with its bytes turned from `encoding` into UTF-8. Any other item keeps its bytes."""
    if encoding is None:
        return item
    check_encoding(encoding)
    content = locate_item(item, policy)
    if not _may_be_text(content, encoding):
        return replace(item, source=content)
    try:
        data = fetch(content, policy).data.decode(encoding).encode()
    except UnicodeError as error:
        place = f": byte {error.start + 1:,} is not valid" if isinstance(error, UnicodeDecodeError) else ""
        raise MediaError(f"{content.name} is not text in {encoding}{place}") from None
    return replace(item, source=Content(content.name, data))


def _may_be_text(content: Content, encoding: str) -> bool:
    if (kind := detect_file_kind(content)) in ("text", "unknown", "a PDF"):
        return kind != "a PDF"
    try:  # text can begin with a format's signature, as "BMW" does with a bitmap's
        return not CONTROL_CHARACTERS.search(codecs.getincrementaldecoder(encoding)().decode(content.head))
    except UnicodeError:
        return False
