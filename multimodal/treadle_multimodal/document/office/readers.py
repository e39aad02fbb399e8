"""Chooses the reader for an office file or a web page."""

import importlib
import io

from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.detection import ENCRYPTED, detect_format, detect_xml_format
from treadle_multimodal.document.sections import SectionedDocument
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
    source: bytes | str, name: str, policy: MediaPolicy = DEFAULT_POLICY, password: str | None = None
) -> SectionedDocument:
    """Reads the bytes of a file that `detect_format` knows, or the text of an XML office file or a web page.

    Raises `MediaError` if it is damaged, locked, of an unsupported format or over a limit.
    """
    context = ReadContext(name, policy)
    try:
        _read(source, context, password)
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # the libraries raise errors of every kind for a damaged file
        raise MediaError(f"{name} is damaged ({one_line(error)}); open it and save it again") from error
    return context.document


def _read(source: bytes | str, context: ReadContext, password: str | None) -> None:
    kind = (detect_xml_format(source) or "html") if isinstance(source, str) else detect_format(source)
    if isinstance(source, bytes) and kind in (ENCRYPTED, "xls"):
        source = _decrypted(source, context.name, password)
        kind = detect_format(source)
    if kind in UNSUPPORTED:
        kind_name, advice = UNSUPPORTED[kind]
        raise MediaError(f"{context.name} is {kind_name}, which is not supported; save it as {advice} or as a PDF")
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
