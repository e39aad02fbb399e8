"""Chooses the reader for an office file or a web page, and runs it where the policy says."""

import importlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle_multimodal.document.office.context import Context
from treadle_multimodal.document.office.detection import ENCRYPTED, detect_format, detect_xml_format
from treadle_multimodal.document.sections import Section, SectionedDocument
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy, one_line
from treadle_types.errors import MediaError

# The module for each format. Its `read(source, context)` adds the file's sections to the context.
READERS = {
    "docx": "ooxml.word",
    "pptx": "ooxml.slides",
    "xlsx": "ooxml.workbook",
    "xls": "spreadsheet.xls",
    "odt": "opendocument.file",
    "ods": "opendocument.file",
    "odp": "opendocument.file",
    "odg": "opendocument.file",
    "flat OpenDocument": "opendocument.file",
    "Excel XML": "spreadsheet.excel_xml",
    "rtf": "rtf.file",
    "html": "html.page",
}
# What each is called, and the format to save it in.
UNSUPPORTED = {
    "doc": ("a Word 97-2003 document (.doc)", "docx"),
    "ppt": ("a PowerPoint 97-2003 presentation (.ppt)", "pptx"),
    "xlsb": ("a binary Excel workbook (.xlsb)", "xlsx"),
    "Word XML": ("a Word 2003 XML document", "docx"),
    "flat Open XML": ("a Word XML document or a PowerPoint XML presentation", "docx or pptx"),
    ENCRYPTED: ("an office file with rights management", "an unprotected copy"),
}
MAX_HASH_ROUNDS = 10_000_000
EXCEL_DEFAULT_PASSWORD = "VelvetSweatshop"  # Excel encrypts with it a workbook that is only protected from changes


def read_office(
    data: bytes | str, name: str, policy: MediaPolicy = DEFAULT_POLICY, password: str | None = None
) -> SectionedDocument:
    """Reads a file that `detect_format` or `detect_xml_format` knows, in a subprocess if the policy is `isolated`.

    Raises `MediaError` if it is damaged, locked, of an unsupported format or over a limit.
    """
    return _received(run_decoder(policy, name, _decode, data, name, policy, password))


def read_html(text: str, name: str, policy: MediaPolicy = DEFAULT_POLICY) -> SectionedDocument:
    """Reads a web page or a mail's body, in a subprocess if the policy is `isolated`. Nothing is fetched.

    Raises `MediaError` if it is over a limit.
    """
    return _received(run_decoder(policy, name, _decode, text, name, policy, None))


def _decode(source: bytes | str, name: str, policy: MediaPolicy, password: str | None) -> Iterator[Any]:
    """Yields the document as JSON with a number for each distinct picture, and then those pictures."""
    context = Context(name, policy)
    try:
        _read(source, context, password)
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # the libraries raise errors of every kind for a damaged file
        raise MediaError(f"{name} is damaged ({one_line(error)}); open it and save it again") from error
    pictures: dict[bytes, int] = {}
    sections = [
        (section.name, [b if isinstance(b, str) else pictures.setdefault(b, len(pictures)) for b in section.blocks])
        for section in context.document.sections
    ]
    yield sections, context.document.notices
    yield from (np.frombuffer(picture, np.uint8) for picture in pictures)


def _received(items: Iterator[Any]) -> SectionedDocument:
    (sections, notices), *arrays = items
    pictures = [array.tobytes() for array in arrays]
    return SectionedDocument(
        [Section(name, [b if isinstance(b, str) else pictures[b] for b in blocks]) for name, blocks in sections],
        notices,
    )


def _read(source: bytes | str, context: Context, password: str | None) -> None:
    kind = (detect_xml_format(source) or "html") if isinstance(source, str) else detect_format(source)
    if isinstance(source, bytes) and kind in (ENCRYPTED, "xls"):
        source = _decrypted(source, context.name, password)
        kind = detect_format(source)
    if kind in UNSUPPORTED:
        called, instead = UNSUPPORTED[kind]
        raise MediaError(f"{context.name} is {called}, which is not supported; save it as {instead} or as a PDF")
    if kind not in READERS:
        raise MediaError(f"{context.name} is not an office file of a known format; save it as a PDF")
    importlib.import_module(f"{__package__}.{READERS[kind]}").read(source, context)


def _decrypted(data: bytes, name: str, password: str | None) -> bytes:
    import msoffcrypto
    from msoffcrypto.exceptions import FileFormatError, InvalidKeyError

    try:
        file = msoffcrypto.OfficeFile(io.BytesIO(data))
    except FileFormatError:  # Excel 95, or rights management
        return data
    if not file.is_encrypted():
        return data
    if getattr(file, "info", {}).get("spinValue", 0) > MAX_HASH_ROUNDS:
        raise ValueError("its password is hashed more times than the format allows")
    for attempt in filter(None, (password, EXCEL_DEFAULT_PASSWORD)):
        try:
            file.load_key(password=attempt)
            file.decrypt(decrypted := io.BytesIO())
        except InvalidKeyError:
            continue
        except ValueError as error:
            raise MediaError(
                f"{name} is damaged, or encrypted in a way that is not supported; save it without a password"
            ) from error
        return decrypted.getvalue()
    if password:
        raise MediaError(f"{name} is an encrypted office file, and the password is wrong")
    raise MediaError(f"{name} is an encrypted office file; give its password")
