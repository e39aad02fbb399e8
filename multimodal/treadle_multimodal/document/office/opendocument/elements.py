"""Gives the XML of an OpenDocument file to odfdo, and takes from it the rows and cells of tables."""

import re
from collections.abc import Iterator
from typing import Any, cast

from lxml import etree
from odfdo import Element
from odfdo.element import ODF_NAMESPACES

from treadle_multimodal.document.office import package
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.opendocument.changes import accept_deletions

KNOWN_NAMESPACES = tuple(f"{{{uri}}}" for uri in ODF_NAMESPACES.values())
TABLE, DRAWING, EXTENSION = (f"{{{ODF_NAMESPACES[prefix]}}}" for prefix in ("table", "draw", "loext"))
GROUPS = "rows header-rows row-group columns header-columns column-group".split()
LAST_USED_CELL = etree.XPath("*[* or @office:* or @table:formula][last()]", namespaces=ODF_NAMESPACES)
TABLE_START = re.compile(rb"<table:table(?=[\s>])")
STYLE_NAME = re.compile(rb'[^>]*:style-name="([^"]*)"')
HIDING_STYLE = re.compile(rb'<style:style(?>[^<>]*:name="([^"<]*)")[^<>]*>\s*<style:table-prop[^<>]*:display="false"')
FILLED_CELL = re.compile(rb"<table:table-cell[^<>]*>\s*<text:p>[^\w<&]*+\w")


def check_cell_count(xml: bytes, context: ReadContext) -> None:
    """Refuses a part that plainly has too many cells, before the parser takes many times its memory."""
    head, *tables = TABLE_START.split(xml)
    hiding_styles, earlier = set(HIDING_STYLE.findall(head)), 0
    for table in tables:
        if not ((style := STYLE_NAME.match(table)) and style[1] in hiding_styles):
            context.check_cells(earlier + (count := sum(1 for _ in FILLED_CELL.finditer(table))))
            earlier += 0 if b"table:visibility" in table else count  # hidden rows count only within their sheet


def odf_root(root: package.Element) -> Element:
    """Returns a part's XML as odfdo's element, with its changes accepted."""
    accept_deletions(root)
    for row in list(root.iter(f"{TABLE}table-row")):  # formatted empty cells can be most of a sheet
        last = cast(list[package.Element], LAST_USED_CELL(row))
        del row[row.index(last[0]) + 1 if last else 0 :]
    # odfdo refuses a namespace that it does not know. The standard says to read such an element's content.
    tags: set[Any] = {found.tag for found in root.iter()}
    etree.strip_tags(root, *(tag for tag in tags if not str(tag).startswith(KNOWN_NAMESPACES)))
    for found in root.iter(*(EXTENSION + tag for tag in ("table", "table-row", "table-cell"))):  # in a shape
        found.tag = TABLE + package.local_name(found)
    # It takes quadratic time over a table that has grouped and other rows, or a row that has covered and other cells.
    etree.strip_tags(root, *(f"{{*}}table-{group}" for group in GROUPS))
    for cell in list(root.iter("{*}covered-table-cell")):
        repeats = package.attribute(cell, "number-columns-repeated", "1")
        floating = list(cell.iterchildren(f"{DRAWING}*", "{*}annotation"))  # these are shown, unlike its text
        cell.clear()
        cell.extend(floating)
        cell.tag, cell.attrib[f"{TABLE}number-columns-repeated"] = f"{TABLE}table-cell", repeats
    return Element.from_tag(root)


def numbered(parent: Element, kind: str) -> Iterator[tuple[range, Any]]:
    """Yields each "row", "column" or "cell" with the numbers from 1 that it stands for, which may be a million.

    odfdo's own `rows` and `cells` would make a copy for each number.
    """
    numbers = range(1)
    elements: list[Any] = parent.get_elements(f"table:table-{kind}")
    for element in elements:
        numbers = range(numbers.stop, numbers.stop + max(element.repeated or 1, 1))
        yield numbers, element


def local_name(element: Element) -> str:
    """A tag without its prefix, since LibreOffice writes some in a namespace of its own."""
    return element.tag.partition(":")[2]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """The value of an attribute such as "text:id", or `default` if it or the element is absent."""
    return (element and element.get_attribute_string(name)) or default
