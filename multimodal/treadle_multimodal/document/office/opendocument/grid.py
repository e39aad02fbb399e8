"""Walks an OpenDocument table, in which one element can stand for a million equal rows or cells."""

from collections.abc import Iterator

from treadle_multimodal.document.office.package import Element, attribute, local_name

TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
GROUPS = {"table-header-{}s", "table-{}s", "table-{}-group"}


def rows(table: Element) -> Iterator[tuple[range, Element]]:
    """Yields each row's element, with the numbers from 1 of the rows that it stands for."""
    return _numbered(_ungrouped(table, "row"), f"{TABLE}number-rows-repeated")


def columns(table: Element) -> Iterator[tuple[range, Element]]:
    return _numbered(_ungrouped(table, "column"), f"{TABLE}number-columns-repeated")


def cells(row: Element) -> Iterator[tuple[range, Element]]:
    """Yields the cells that are not covered by a merged one, with their columns."""
    numbered = _numbered(iter(row), f"{TABLE}number-columns-repeated")
    return ((numbers, cell) for numbers, cell in numbered if local_name(cell) == "table-cell")


def is_collapsed(row_or_column: Element) -> bool:
    return attribute(row_or_column, "visibility") in ("collapse", "filter")


def _numbered(elements: Iterator[Element], repeats: str) -> Iterator[tuple[range, Element]]:
    numbers = range(1)
    for element in elements:
        numbers = range(numbers.stop, numbers.stop + max(int(element.get(repeats, "1")), 1))
        yield numbers, element


def _ungrouped(parent: Element, kind: str) -> Iterator[Element]:
    groups = {group.format(kind) for group in GROUPS}
    for child in parent:
        if (tag := local_name(child)) == f"table-{kind}":
            yield child
        elif tag in groups:
            yield from _ungrouped(child, kind)
