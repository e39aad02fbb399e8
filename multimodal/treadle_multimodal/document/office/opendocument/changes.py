"""Accepts tracked deletions whose text is still in its place, as LibreOffice leaves it in a flat file."""

from lxml import etree

from treadle_multimodal.document.office.package import Element, attribute, local_name


def accept_deletions(root: Element) -> None:
    """Removes what lies between the marks for the start and the end of each deletion."""
    deletions = {attribute(found.getparent(), "id") for found in root.iter("{*}deletion")}
    if not (deletions := deletions & {attribute(end, "change-id") for end in root.iter("{*}change-end")}):
        return
    current: str | None = None
    at_start: list[str | None] = []  # the deletion in which each open element began
    removed: list[Element] = []
    for event, element in etree.iterwalk(root, events=("start", "end")):
        tag, change = local_name(element), attribute(element, "change-id")
        if event == "start":
            if tag == "change-start" and change in deletions:
                current = current or change
            elif tag == "change-end" and change == current:
                current = None
            at_start.append(current)
            element.text = None if current else element.text
            continue
        began_in = at_start.pop()
        if current:
            element.tail = None
            if began_in == current and not tag.endswith("table-cell"):  # a cell keeps the others in their columns
                removed.append(element)
    for element in removed:
        if (parent := element.getparent()) is not None:
            parent.remove(element)
