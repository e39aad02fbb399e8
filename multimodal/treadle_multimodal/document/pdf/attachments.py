"""The files attached to a PDF or to its pages. They are read by pypdf, as PDFium unpacks one with no limit on size."""

import io
import logging
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from treadle_multimodal.document.containers.unpacking import Attachment, UniqueNames, UnpackState
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import one_line

MAX_XML_BYTES = 4 << 20  # a larger one is left as it is, since its tree takes many times its size
BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]{1000,}")

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # it warns of each flaw that it repairs


def read_attachments(content: Content, unpacking: UnpackState) -> Iterator[Attachment | str]:
    """Yields each attached file once, or a notice in place of one that cannot be unpacked."""
    import pypdf

    reader, names, seen = pypdf.PdfReader(io.BytesIO(content.data)), UniqueNames(), set()
    if reader.is_encrypted and not reader.decrypt(""):
        reader.decrypt(unpacking.password or "")
    limits = [field.name for field in fields(pypdf.Configuration) if field.name.endswith("maximum_output_length")]
    for specification in _specifications(reader):
        unpacking.count(files=1)
        given = specification["/UF"] if "/UF" in specification else specification.get("/F", "")
        name = re.sub(r"[/\\]", "_", str(given))
        try:
            with pypdf.apply_configuration(None, **dict.fromkeys(limits, unpacking.bytes_left + 1)):
                data = next(iter(specification["/EF"].values())).get_object().get_data()
        except pypdf.errors.LimitReachedError:
            raise unpacking.too_large() from None
        except Exception as error:  # of many unrelated types
            yield f"{content.name}/{names.add(name)} is damaged, or is only a link to a file: {one_line(error)}"
            continue
        unpacking.count(size=len(data))
        if data not in seen:  # a file that is pinned to a page is often in the document's list too
            seen.add(data)
            yield Attachment(names.add(name), _shortened(data, unpacking))


def _specifications(reader: Any) -> Iterator[Any]:
    yield from (file.pdf_object for file in reader.attachment_list)
    for page in reader.pages:
        for annotation in (reference.get_object() for reference in page.annotations or ()):
            if isinstance(annotation, dict) and annotation.get("/Subtype") == "/FileAttachment":
                yield annotation["/FS"]


def _shortened(data: bytes, unpacking: UnpackState) -> bytes:
    """XML as lines of names and values. An e-invoice repeats its pages in XML that is mostly tags."""
    from defusedxml.ElementTree import fromstring

    if len(data) > MAX_XML_BYTES or not re.match(rb"(\xef\xbb\xbf)?\s*<", data):
        return data
    try:
        root = fromstring(data)
        lines = [] if _tag(root) == "html" else list(_lines(root, []))
    except (ParseError, ValueError, LookupError, RecursionError):
        return data
    return "\n".join(lines).encode(unpacking.encoding or "utf-8", "xmlcharrefreplace") or data


def _lines(element: Element, path: list[str]) -> Iterator[str]:
    """A line for each run of values, such as `Seller.Address: City=Bonn, Country=DE`."""
    path, values = [*path[-1:], _tag(element)], [own_value] if (own_value := _value(element)) else []
    for child in element:
        if len(child):
            yield from [f"{'.'.join(path)}: {', '.join(values)}"] if values else ()
            yield from _lines(child, path)
            values = []
        elif value := _value(child):
            values.append(f"{_tag(child)}={value}")
        values += [tail] if (tail := " ".join((child.tail or "").split())) else ()
    yield from [f"{'.'.join(path)}: {', '.join(values)}"] if values else ()


def _value(element: Element) -> str:
    text = (element.text or "").strip()
    words = ["(a file in base64)"] if BASE64.fullmatch(text) else text.split()
    return " ".join(words + [f"({key} {value})" for key, value in element.items() if not key.startswith("{")])


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]
