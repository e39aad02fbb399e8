"""Finds the pictures that an xlsx file keeps outside its drawings: in cells, and in headers and footers."""

from collections.abc import Iterator
from contextlib import suppress

from treadle_multimodal.document.office.ooxml.parts import RELATIONSHIPS, Part, related, related_elements, related_parts
from treadle_multimodal.document.office.package import attribute, parse


def cell_pictures(workbook: Part) -> dict[str, bytes | None]:
    """The file of each picture that is placed in a cell, or None for a linked one, by the cell's `vm` attribute.

    That is the first of a chain of indexes: to metadata, to a rich value, and to a relationship.
    """
    blocks = [block for found in related_elements(workbook, "sheetMetadata", "valueMetadata") for block in found]
    indexes = [int(found.get("i", "0")) for found in related_elements(workbook, "sheetMetadata", "rvb")]
    values = related_elements(workbook, "rdRichValue", "rv")
    structures = related_elements(workbook, "rdRichValueStructure", "s")
    targets = [related(part, found) for part in related_parts(workbook, "richValueRel") for found in parse(part.blob)]
    pictures: dict[str, bytes | None] = {}
    for number, block in enumerate(blocks, 1):
        with suppress(LookupError, ValueError):  # the cell then shows the error that it stores
            value = values[indexes[int(attribute(block.find("{*}rc"), "v"))]]
            structure = structures[int(value.get("s", "0"))]
            fields = {key.get("n"): field.text or "" for key, field in zip(structure, value, strict=False)}
            is_linked = structure.get("t") == "_webImage"
            target = None if is_linked else targets[int(fields["_rvRel:LocalImageIdentifier"])]
            pictures[str(number)] = target and target.blob
    return pictures


def margin_pictures(drawing: Part) -> Iterator[tuple[bool, bytes | None]]:
    """Yields whether each picture of a sheet's margins is in a footer, and its file, or None if it is linked."""
    for image in parse(drawing.blob, recover=True).iterfind("{*}shape/{*}imagedata"):
        image.set(f"{RELATIONSHIPS}id", attribute(image, "relid") or attribute(image, "id"))
        target = related(drawing, image)
        yield attribute(image.getparent(), "id")[1:2] == "F", target and target.blob  # "LF" is the footer's left
