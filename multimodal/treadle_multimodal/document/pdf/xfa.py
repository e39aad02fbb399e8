"""The data of an XFA form. Only Adobe's viewer draws such a form, and the PDF's own page stands in for it."""

import ctypes
from typing import Any
from xml.parsers import expat

import pypdfium2.raw as raw

from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

DATA = "http://www.xfa.org/schema/xfa-data/1.0/ data"
RICH_TEXT = "http://www.w3.org/1999/xhtml "
MAX_DEPTH = 64


def form_data(document: Any, name: str, policy: MediaPolicy) -> list[str]:
    """A line for each value, such as `order.total: 480.25`."""
    parser, values = expat.ParserCreate(namespace_separator=" "), _Values(name)
    parser.StartElementHandler, parser.EndElementHandler = values.start, values.end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = values.add_text, values.refuse_doctype
    try:
        parser.Parse(_datasets(document, name, policy) or b"<none/>", True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise MediaError(f"{name} is an XFA form whose data is damaged: {error}") from error
    return values.lines


def _datasets(document: Any, name: str, policy: MediaPolicy) -> bytes:
    """The form is one XML document, or is in packets of which one has the data."""
    for index in range(count := raw.FPDF_GetXFAPacketCount(document)):
        title, size = ctypes.create_string_buffer(64), ctypes.c_ulong()
        raw.FPDF_GetXFAPacketName(document, index, title, len(title))
        if count == 1 or title.value == b"datasets":
            raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
            policy.check_size(size.value, f"the XFA form in {name}")
            packet = ctypes.create_string_buffer(size.value)
            raw.FPDF_GetXFAPacketContent(document, index, packet, len(packet), size)
            return packet.raw.strip()
    return b""


class _Values:
    def __init__(self, name: str) -> None:
        self.lines: list[str] = []
        self._name = name
        self._path: list[str] = []  # the open elements, from the one that holds the data
        self._text: list[str] = []

    def refuse_doctype(self, *_: object) -> None:
        raise MediaError(f"{self._name} is an XFA form whose XML has a document type, which may define entities")

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if not (self._path or tag == DATA):
            return
        if len(self._path) == MAX_DEPTH:
            raise MediaError(f"{self._name} is an XFA form whose data is nested beyond the limit of {MAX_DEPTH}")
        if not tag.startswith(RICH_TEXT):
            self._flush()
        self._path.append(tag)
        for key, value in attributes.items():
            if " " not in key and not tag.startswith(RICH_TEXT):
                self._add([*self._path, key], value)

    def add_text(self, text: str) -> None:
        if self._path:
            self._text.append(text)

    def end(self, tag: str) -> None:
        if self._path:
            if not tag.startswith(RICH_TEXT):
                self._flush()
            elif not tag.endswith((" span", " b", " i")):
                self._text.append(" ")
            self._path.pop()

    def _flush(self) -> None:
        self._add(self._path, "".join(self._text))
        self._text = []

    def _add(self, path: list[str], value: str) -> None:
        words = value.split()
        if words and not (len(words[0]) > 70 and len(value) > 1000):  # a picture in base64
            self.lines.append(f"{'.'.join(tag.rpartition(' ')[2] for tag in path[1:][-2:])}: {' '.join(words)}")
