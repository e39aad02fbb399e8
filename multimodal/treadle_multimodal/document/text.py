"""Bytes to text."""

import codecs
import io
import re

from treadle_multimodal.io.file_bytes import HEAD_BYTES
from treadle_types.errors import MediaError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x06\x0e-\x19]")
MAX_CONTROL_SHARE = 0.01  # some exports pad a field with NUL; random bytes have 7%


def detect_encoding(data: bytes) -> str | None:
    """The likeliest of Unicode's encodings and those that Windows saves in, or None for binary data."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB  # rarer encodings would win on short texts
    return chardet.detect(data, encoding_era=era, max_bytes=len(data) or 1, prefer_superset=True)["encoding"]


def starts_as_text(head: bytes, encoding: str | None = None) -> bool:
    """Whether a file that begins with `head` is text, in `encoding` or else in the one detected."""
    encoding = encoding or detect_encoding(head)
    text = head.decode(encoding, "replace") if encoding else ""
    return bool(text) and len(CONTROL_CHARACTERS.findall(text)) <= MAX_CONTROL_SHARE * len(text)


def decode_text(data: bytes, name: str, encoding: str | None = None, notices: list[str] | None = None) -> str:
    """Decodes from `encoding`, or else from the one detected. Every line of the result ends in a line feed.

    Bytes that are not valid raise `MediaError`. If the encoding was detected and there are `notices` to add to, they
    are replaced instead.
    """
    used = encoding or ("utf-8" if _is_damaged_utf8(data) else detect_encoding(data)) or "utf-8"
    try:
        text = codecs.decode(data, used)
    except UnicodeError as error:
        place = f": byte {error.start + 1:,} is not valid" if isinstance(error, UnicodeDecodeError) else ""
        if encoding or notices is None or not starts_as_text(data[:HEAD_BYTES], used):
            raise MediaError(f"{name} is not text in {used}{place}") from None
        notices.append(f"{name} is damaged text in {used}{place}, and such bytes are read as \ufffd")
        text = codecs.decode(data, used, "replace")
    return io.StringIO(text.removeprefix("\ufeff").replace("\0", ""), newline=None).read()


def _is_damaged_utf8(data: bytes) -> bool:
    """One bad byte rules out UTF-8 for the detector, though other encodings rarely form its characters by chance."""
    valid = data.decode("utf-8", "ignore")
    bad_bytes, characters = len(data) - len(valid.encode()), len(valid) - len(valid.encode("ascii", "ignore"))
    return 0 < bad_bytes <= characters
