"""The parts of a docx, pptx or xlsx file, and the relationships between them."""

import io
import posixpath
import re
import zipfile
from typing import Any, TypeAlias
from urllib.parse import unquote

from docx.opc.package import OpcPackage
from lxml import etree

from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.package import Element, is_xml, parse, unpack

Part: TypeAlias = Any  # of python-docx or python-pptx, which both give a part `blob` and `rels`

CONTENT_TYPES = "[Content_Types].xml"
RELATIONSHIPS = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
COMPATIBILITY = "{http://schemas.openxmlformats.org/markup-compatibility/2006}"
STRICT_NAMESPACE = re.compile(rb'(?<=")http://purl\.oclc\.org/ooxml/(\w+)/')


def repacked(data: bytes, context: ReadContext) -> io.BytesIO:
    """Returns the file, checked against the limits, in the form that the libraries expect.

    Office also opens files that use the namespaces of Strict Open XML, or name a part that is absent or in other case.
    """
    parts = unpack(data, context)
    names = {name.lower(): name for name in parts}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        while parts:
            name, content = parts.popitem()
            if is_xml(name) and b"purl.oclc.org" in content:
                content = STRICT_NAMESPACE.sub(rb"http://schemas.openxmlformats.org/\1/2006/", content)
            if name.lower() == CONTENT_TYPES.lower():  # python-pptx does not know shows and templates with macros
                name = CONTENT_TYPES
                content = re.sub(rb"(?<=ms-powerpoint\.)(?:slideshow|template)", b"presentation", content)
            if name.endswith(".rels") and not name.startswith("__MACOSX/"):  # which macOS adds to a folder that it zips
                content = _with_true_targets(name, content, names)
            archive.writestr(name, content)
    return file


def main_part(data: bytes, context: ReadContext) -> Part:
    return OpcPackage.open(repacked(data, context)).main_document_part


def related(part: Part, element: Element, attribute: str = "id") -> Part | None:
    """The part that an element refers to, or None if it is outside the file."""
    relationship = part.rels.get(element.get(RELATIONSHIPS + attribute))
    return None if relationship is None or relationship.is_external else relationship.target_part


def related_parts(part: Part, kind: str) -> list[Part]:
    """The parts that have a kind of relationship to this one, such as "styles"."""
    return [r.target_part for r in part.rels.values() if not r.is_external and r.reltype.endswith(f"/{kind}")]


def related_elements(part: Part, kind: str, tag: str) -> list[Element]:
    """The elements with a tag, in any namespace, in the parts that have a kind of relationship to this one."""
    return [element for found in related_parts(part, kind) for element in parse(found.blob).iter(f"{{*}}{tag}")]


def without_alternatives(root: Element) -> Element:
    """Keeps one version of whatever is stored both for new programs and for old ones, such as a text box."""
    for versions in list(root.iter(f"{COMPATIBILITY}AlternateContent")):
        del versions[1:]
    etree.strip_tags(root, f"{COMPATIBILITY}*")
    return root


def _with_true_targets(name: str, content: bytes, names: dict[str, str]) -> bytes:
    root, folder = parse(content), posixpath.dirname(posixpath.dirname(name))
    for relationship in root:
        if relationship.get("TargetMode") != "External":
            path = posixpath.normpath(posixpath.join("/", folder, relationship.get("Target", "").replace("\\", "/")))
            if found := names.get(path[1:].lower()) or names.get(unquote(path[1:]).lower()):
                relationship.set("Target", f"/{found}")
            else:
                relationship.set("TargetMode", "External")
    return etree.tostring(root)
