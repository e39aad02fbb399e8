"""Detects office formats and HTML by their content."""

import io
import re
import zipfile

ZIP_SIGNATURE = b"PK\x03\x04"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
BIFF_SIGNATURE = rb"\t[\x00\x02\x04\x08][\x04\x06\x08\x10]\x00"  # an xls file's first record, with no OLE container
ENCRYPTED = "encrypted"  # a docx, xlsx or pptx with a password, which also hides which one it is

OLE_STREAMS = {
    "EncryptedPackage": ENCRYPTED,
    "WordDocument": "doc",
    "PowerPoint Document": "ppt",
    "Workbook": "xls",
    "Book": "xls",
}
OPENDOCUMENT_TYPES = {b"text": "odt", b"spreadsheet": "ods", b"presentation": "odp", b"graphics": "odg"}
MAIN_PARTS = {
    r"word/document\d*\.xml": "docx",
    r"xl/workbook\d*\.xml": "xlsx",
    r"xl/workbook\.bin": "xlsb",
    r"ppt/presentation\.xml": "pptx",
}

# The formats that are one XML document, by its root element and a namespace that the root declares.
XML_ROOTS = {
    ("document", "urn:oasis:names:tc:opendocument:xmlns:office:"): "flat OpenDocument",
    ("Workbook", "urn:schemas-microsoft-com:office:spreadsheet"): "Excel XML",
    ("wordDocument", "http://schemas.microsoft.com/office/word/2003/wordml"): "Word XML",
    ("package", "http://schemas.microsoft.com/office/2006/xmlPackage"): "flat Open XML",
}
MAX_XML_PROLOG = 16_000  # characters, to the end of the root's tag
XML_ROOT = re.compile(r"(?:[\s\ufeff]+|<!--.*?-->|<[?!][^>]*>|\]\s*>)*+<(?:[\w.-]+:)?(\w+)(\s[^>]*)>", re.DOTALL)

HTML_PROLOG = re.compile(r"(?:[\s\ufeff]+|<!--.*?-->|<\?xml[^>]*>)*+", re.DOTALL)
HTML_DOCUMENT = re.compile(r"<(?:!doctype\s+html|html)[\s>]", re.IGNORECASE)
HTML_FRAGMENT = re.compile(
    r"<(?:head|body|meta|title|link|style|script|table|div|p|h[1-6]|ul|ol|span|font|center|section|article|main"
    r"|form|img|br|strong|pre)[\s/>]",
    re.IGNORECASE,
)


def detect_format(data: bytes) -> str | None:
    """Returns an office file's format, such as "docx", or None for any other file, a plain zip archive included."""
    if data.startswith(b"{\\rtf"):
        return "rtf"
    if re.match(BIFF_SIGNATURE, data):
        return "xls"
    try:
        if data.startswith(ZIP_SIGNATURE):
            return _zip_format(data)
        if data.startswith(OLE_SIGNATURE):
            return _ole_format(data)
    except Exception:  # a damaged container, which the libraries report in many ways
        return _truncated_zip_format(data)
    return None


def detect_xml_format(text: str) -> str | None:
    """Returns the format of an office file that is one XML document, or None for any other text."""
    if not (root := XML_ROOT.match(text, 0, MAX_XML_PROLOG)):
        return None
    return next((kind for (tag, namespace), kind in XML_ROOTS.items() if tag == root[1] and namespace in root[2]), None)


def is_html(text: str) -> bool:
    """Whether a text is a web page or a fragment of one, and not XML, Markdown or prose that mentions tags."""
    prolog = HTML_PROLOG.match(text)
    start = prolog.end() if prolog else 0
    if HTML_DOCUMENT.match(text, start):
        return True
    return bool(HTML_FRAGMENT.match(text, start)) and "<?xml" not in text[:start] and text.rstrip().endswith(">")


def _zip_format(data: bytes) -> str | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = {name.lower().replace("\\", "/") for name in archive.namelist()}
        if {"mimetype", "meta-inf/manifest.xml"} <= names:
            with archive.open("mimetype") as mimetype:
                return _opendocument_format(mimetype.read(100))
    if "[content_types].xml" not in names:
        return None
    return next((kind for part, kind in MAIN_PARTS.items() if any(re.fullmatch(part, name) for name in names)), None)


def _opendocument_format(head: bytes) -> str | None:
    found = re.search(rb"application/vnd\.oasis\.opendocument\.([a-z]+)", head)
    return OPENDOCUMENT_TYPES.get(found[1]) if found else None


def _truncated_zip_format(data: bytes) -> str | None:
    """A zip file's list of members is at its end, but each member also starts with its name."""
    if not data.startswith(ZIP_SIGNATURE):
        return None
    for part, kind in MAIN_PARTS.items():
        if re.search(ZIP_SIGNATURE + b".{26}" + part.encode(), data, re.DOTALL):
            return kind
    return _opendocument_format(data[:100])


def _ole_format(data: bytes) -> str | None:
    import olefile

    with olefile.OleFileIO(io.BytesIO(data)) as container:
        return next((kind for stream, kind in OLE_STREAMS.items() if container.exists(stream)), None)
