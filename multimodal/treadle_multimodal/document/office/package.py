"""Opens the zip archive and the XML that make up an office file, within limits."""

import io
import re
import zipfile
from typing import Any, TypeAlias

from lxml import etree

from treadle_multimodal.document.office.context import ReadContext
from treadle_types.errors import MediaError

Element: TypeAlias = etree._Element

MAX_PARTS = 10_000
MAX_XML_BYTES = 160 << 20
MAX_XML_TAGS = 6_000_000  # a parsed element takes many times the memory of its text
XML_SUFFIXES = (".xml", ".rels", ".vml")
# Matched with null bytes removed, so that UTF-16 is found too.
DOCTYPE = re.compile(rb"(?:[^<]+|<\?.*?\?>|<!--.*?-->)*+<!DOCTYPE[^>\[]*\[", re.DOTALL)


def unpack(data: bytes, context: ReadContext) -> dict[str, bytes]:
    """Returns the content of each part by its name. Sizes are checked before anything is unpacked."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if len(members) > MAX_PARTS:
            raise context.over_limit(f"{MAX_PARTS:,} parts")
        if sum(member.file_size for member in members) > context.policy.max_bytes:
            raise context.over_limit(f"{context.policy.max_bytes:,} bytes when unpacked")
        if sum(member.file_size for member in members if is_xml(member.filename)) > MAX_XML_BYTES:
            raise context.over_limit(f"{MAX_XML_BYTES:,} bytes of XML")
        # XlsxWriter starts the name of one part with a slash.
        parts = {member.filename.replace("\\", "/").lstrip("/"): _content(archive, member) for member in members}
    markup = [content for name, content in parts.items() if is_xml(name) or content.startswith(b"<?xml")]
    _check_tags(markup, context)
    _refuse_entities([content for name, content in parts.items() if is_xml(name)], context)
    return parts


def parse_file(text: str, context: ReadContext) -> Element:
    """Parses an office file that is one XML document and no archive, within the same limits."""
    if len(xml := text.lstrip().encode()) > MAX_XML_BYTES:
        raise context.over_limit(f"{MAX_XML_BYTES:,} bytes of XML")
    _check_tags([xml], context)
    _refuse_entities([xml], context)
    # A picture is one text node, which may pass the parser's usual limit of 10 MB.
    return parse(xml, encoding="utf-8", huge_tree=True)


def is_xml(name: str) -> bool:
    return name.lower().endswith(XML_SUFFIXES)


def parse(xml: bytes, **options: Any) -> Element:
    parser: etree.XMLParser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, **options)
    return etree.fromstring(xml, parser)


def local_name(element: Element) -> str:
    """An element's tag without its namespace."""
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """The value of an attribute in any namespace, or `default` if it or the element is absent."""
    for key, value in () if element is None else element.items():
        if str(key).rpartition("}")[2] == name:
            return str(value)
    return default


def _check_tags(documents: list[bytes], context: ReadContext) -> None:
    if sum(xml.count(b"<") for xml in documents) > MAX_XML_TAGS:
        raise context.over_limit(f"{MAX_XML_TAGS:,} XML tags")


def _refuse_entities(documents: list[bytes], context: ReadContext) -> None:
    if any(DOCTYPE.match(xml.replace(b"\0", b"")) for xml in documents):
        raise MediaError(f"{context.name} declares XML entities, which are not allowed; open it and save it again")


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("a part is compressed in a way that office files do not use")
    with archive.open(member) as file:
        return file.read(member.file_size)  # no more is unpacked, even if the stated size is false
