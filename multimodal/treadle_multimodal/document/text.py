"""Bytes to text."""

import codecs
import io
import re
from functools import partial

from treadle_types.errors import MediaError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x06\x0e-\x19]")
MAX_CONTROL_SHARE = 0.01  # random bytes have 7%
MAX_NUL_SHARE = 0.2  # some exports pad their fields with it


def detect_encoding(data: bytes) -> str | None:
    """The encoding that HTML or XML declares, or else the likeliest of Unicode's and Windows's. None for binary data.

    A byte order mark, or valid UTF-8, overrules a declaration.
    """
    import chardet

    detect = partial(chardet.detect, data, max_bytes=len(data) or 1, prefer_superset=True)
    # chardet gives these types only where it follows a declaration.
    if re.match(rb"\s*<", data) and (declared := detect())["mime_type"] in ("text/html", "text/xml"):
        return declared["encoding"]
    return detect(encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]  # rarer encodings would win on short texts


def starts_as_text(head: bytes, encoding: str | None = None) -> bool:
    """Whether a file that begins with `head` is text, in `encoding` or else in the one detected."""
    text = head.decode(encoding or detect_encoding(head) or "utf-8", "replace")
    unreadable = len(CONTROL_CHARACTERS.findall(text.replace("\0", ""))) + text[:-1].count("\ufffd")
    return bool(text) and unreadable <= MAX_CONTROL_SHARE * len(text) and text.count("\0") <= MAX_NUL_SHARE * len(text)


def decode_text(data: bytes, name: str, encoding: str | None = None, notices: list[str] | None = None) -> str:
    """Decodes from `encoding`, or else from the one detected. Every line of the result ends in a line feed.

    A legacy encoding that was detected is named in `notices`, since a few letters can fit several.
    """
    used = encoding or detect_encoding(data) or "utf-8"
    try:
        text = codecs.decode(data, used)
    except UnicodeError as error:
        place = f": byte {error.start + 1:,} is not valid" if isinstance(error, UnicodeDecodeError) else ""
        raise MediaError(f"{name} is not text in {used}{place}") from None
    if notices is not None and not (encoding or text.isascii() or used.lower().startswith("utf")):
        notices.append(f"{name} is not in UTF-8, and was read as {used}")
    return io.StringIO(text.removeprefix("\ufeff").replace("\0", ""), newline=None).read()
