"""Reads the paragraphs, lists, tables and shapes that every kind of OpenDocument file holds."""

import base64
import posixpath
import re
from collections.abc import Iterable

from odfdo import Element, Note

from treadle_multimodal.document.office.blocks import (
    CHECKED,
    GAP,
    UNCHECKED,
    Block,
    BlockBuilder,
    TableText,
    labelled,
    superscript_gap,
    text_of,
)
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.opendocument.elements import attribute, local_name, numbered, odf_root
from treadle_multimodal.document.office.opendocument.styles import OUTLINE, OpenDocumentStyles
from treadle_multimodal.document.office.package import parse
from treadle_multimodal.document.office.tables import table_blocks
from treadle_multimodal.image.picture import picture_format

WHITE_SPACE = re.compile(r"\s+")
CHARACTERS = {"s": " ", "tab": GAP}
VALUE_ATTRIBUTES = ("string-value", "date-value", "time-value", "boolean-value", "value")
# Deleted text is kept in "tracked-changes". The others hold settings, or what is not shown.
UNSHOWN = {"tracked-changes", "forms", "title", "desc", "script", "ruby-text", "number", "notes", "binary-data"}


class TextReader:
    """Reads elements into blocks.

    Attributes:
        notes: The footnotes and endnotes that have been met.
        comments: The comments that have been met.
    """

    def __init__(
        self, parts: dict[str, bytes], content: Element, styles: OpenDocumentStyles, context: ReadContext
    ) -> None:
        self.styles = styles
        self.notes: list[Block] = []
        self.comments: list[Block] = []
        self._parts = parts
        self._context = context
        controls = content.get_elements("descendant::form:form/*")
        self._controls = {attribute(found, "xml:id") or attribute(found, "form:id"): found for found in controls}
        self._counts: dict[str, dict[int, int]] = {}  # by a list's id, and by its style for the last list to use it

    def blocks(self, elements: Iterable[Element]) -> list[Block]:
        flow = BlockBuilder()
        for element in elements:
            self._read_block(element, flow)
        return flow.finish()

    def cell_blocks(self, cell: Element, content: list[Element]) -> list[Block]:
        """Reads `content`, which is some or all of a cell's children."""
        if not content:  # some programs write a cell's value and not its text
            return [_stored_value(cell)]
        if not (text := text_of(blocks := self.blocks(content))):
            self._context.leave_out_value(_stored_value(cell))
        elif self.styles.lacks_sign(cell, text):
            return [f"-{text}", *(block for block in blocks if isinstance(block, bytes))]
        return blocks

    def shape_blocks(self, shape: Element) -> list[Block]:
        tag = local_name(shape)
        if attribute(shape, "draw:display") == "none":
            self._context.leave_out("hidden shape{s}")
            return []
        if tag == "frame":
            return self._frame_blocks(shape)
        if tag == "control":
            return [_control_value(self._controls.get(attribute(shape, "draw:control")))]
        return ["", *self.blocks(shape.children), ""]

    def _read_block(self, element: Element, flow: BlockBuilder) -> None:
        tag = local_name(element)
        if tag in UNSHOWN or tag.endswith("-source"):
            return
        if is_shape(element):
            flow.add(self.shape_blocks(element))
        elif tag == "annotation":
            self.comments += labelled("Comment:", self.blocks(element.children))
        elif tag in ("p", "h", "section") and self.styles.is_hidden(element):
            self._context.leave_out("piece{s} of hidden text", _has_text(element))
        elif tag in ("p", "h"):
            if tag == "h" and (label := self._heading_label(element)):
                flow.set_label(label)
            self._read_text(element, flow)
            flow.break_line()
        elif tag == "list":
            self._read_list(element, flow, attribute(element, "text:style-name", "none"), self._list_counts(element), 1)
        elif tag == "table":
            flow.add(self._table_blocks(element))
        else:
            for child in element.children:
                self._read_block(child, flow)

    def _read_text(self, element: Element, flow: BlockBuilder) -> None:
        flow.write(WHITE_SPACE.sub(" ", element.text))
        for child in element.children:
            self._read_inline(child, flow)
            flow.write(WHITE_SPACE.sub(" ", child.tail or ""))

    def _read_inline(self, element: Element, flow: BlockBuilder) -> None:
        if (tag := local_name(element)) in CHARACTERS:
            flow.write(CHARACTERS[tag])
        elif tag == "line-break":
            flow.break_line()
        elif isinstance(element, Note):
            mark = f"[{element.citation}]"
            flow.write(f" {mark}")
            self.notes += labelled(mark, self.blocks(element.children))
        elif tag == "annotation":
            self.comments += labelled("Comment:", self.blocks(element.children))
        elif tag == "control":
            flow.write(f" {text_of(self.shape_blocks(element))} ")
        elif tag.startswith("fieldmark"):
            flow.write(_field_value(element))
        elif is_shape(element):
            flow.anchor(self.shape_blocks(element))
        elif self.styles.is_hidden(element):
            self._context.leave_out("piece{s} of hidden text", _has_text(element))
        elif self.styles.is_raised(element):
            flow.write(gap := superscript_gap("".join(map(str, element.xpath("descendant::text()")))))
            self._read_text(element, flow)
            flow.write(gap)
        elif tag not in ("script", "ruby-text", "number"):
            self._read_text(element, flow)

    def _heading_label(self, heading: Element) -> str:
        if attribute(heading, "text:is-list-header") == "true" or heading.get_elements("parent::text:list-item"):
            return ""
        depth, start = int(attribute(heading, "text:outline-level", "1")), attribute(heading, "text:start-value")
        return self.styles.next_label(OUTLINE, self._counts.setdefault(OUTLINE, {}), depth, start)

    def _list_counts(self, element: Element) -> dict[int, int]:
        """The numbers from which a list goes on."""
        style = f"style {attribute(element, 'text:style-name')}"
        continues = attribute(element, "text:continue-numbering") == "true"
        counts = self._counts.get(
            f"id {attribute(element, 'text:continue-list')}", self._counts.get(style) if continues else {}
        )
        self._counts[style] = counts = counts or {}
        if list_id := attribute(element, "xml:id"):
            self._counts[f"id {list_id}"] = counts
        return counts

    def _read_list(self, element: Element, flow: BlockBuilder, style: str, counts: dict[int, int], depth: int) -> None:
        for item in element.children:
            if local_name(item) == "list-item" and item.get_elements("*[1][not(self::text:list)]"):
                flow.set_label(self.styles.next_label(style, counts, depth, attribute(item, "text:start-value")))
            for child in item.children:
                if local_name(child) == "list":
                    self._read_list(child, flow, attribute(child, "text:style-name", style), counts, depth + 1)
                else:
                    self._read_block(child, flow)
            flow.set_label("")

    def _table_blocks(self, table: Element) -> list[Block]:
        rows: list[dict[int, list[Block]]] = []
        cell_count = length = 0
        for numbers, row in numbered(table, "row"):
            cells = ((columns, self.cell_blocks(cell, cell.children)) for columns, cell in numbered(row, "cell"))
            filled = [(columns, blocks) for columns, blocks in cells if any(blocks)]
            cell_count += len(numbers) * sum(len(columns) * len(blocks) for columns, blocks in filled)
            length += len(numbers) * sum(len(columns) * len(text_of(blocks)) for columns, blocks in filled)
            self._context.check_cells(cell_count)
            self._context.check_characters(length)
            if filled:
                rows += [{column: blocks for columns, blocks in filled for column in columns}] * len(numbers)
        return table_blocks(rows, self._context)

    def _frame_blocks(self, frame: Element) -> list[Block]:
        """A frame holds one thing, and then pictures of it for programs that cannot show that."""
        for child in frame.children:
            if (tag := local_name(child)) == "text-box":
                return ["", *self.blocks(child.children), ""]
            if tag == "table":
                return self._table_blocks(child)
            if tag == "object" and (chart := self._chart_blocks(child)):
                return chart
            if tag in ("object", "object-ole", "plugin", "applet", "floating-frame"):
                self._context.leave_out("embedded object{s}")
        images = frame.get_elements("draw:image")
        if not images:
            return []
        files = [self._picture_file(image) for image in images]
        readable = next((file for file in files if file and picture_format(file[:4096])), files[0])
        return [*self._context.picture(readable), *filter(None, self.blocks(images[0].children))]

    def _picture_file(self, image: Element) -> bytes | None:
        if stored := image.get_element("office:binary-data[text()]"):
            return base64.b64decode(stored.text)
        return self._parts.get(posixpath.normpath(attribute(image, "xlink:href")))

    def _chart_blocks(self, reference: Element) -> list[Block]:
        content = self._parts.get(posixpath.normpath(f"{attribute(reference, 'xlink:href')}/content.xml"))
        self._context.count_characters(len(content or b""))  # any number of frames can refer to it
        root = odf_root(parse(content)) if content else reference.get_element("office:document")  # as in a flat file
        chart = root and root.get_element("office:body/office:chart/chart:chart")
        if not (chart and (table := chart.get_element("table:table"))):
            return []
        title = text_of(self.blocks(chart.get_elements("chart:title/*")))
        lines = [block for block in self._table_blocks(table) if isinstance(block, str)]
        return [TableText("\n".join([f"Chart: {title}".strip(), *lines]))]


def is_shape(element: Element) -> bool:
    return element.tag.startswith("draw:")


def _stored_value(cell: Element) -> str:
    return next(filter(None, (attribute(cell, f"office:{name}") for name in VALUE_ATTRIBUTES)), "")


def _has_text(element: Element) -> bool:
    return bool(element.xpath("descendant::text()[1]"))


def _control_value(control: Element | None) -> str:
    if control is None or local_name(control) in ("button", "password", "hidden"):
        return ""
    if local_name(control) in ("checkbox", "radio"):
        is_set = (
            attribute(control, "form:current-state") == "checked"
            or attribute(control, "form:current-selected") == "true"
        )
        return f"{CHECKED if is_set else UNCHECKED} {attribute(control, 'form:label')}"
    chosen = [
        attribute(option, "form:label")
        for option in control.children
        if attribute(option, "form:current-selected") == "true"
    ]
    return ", ".join(chosen) or attribute(control, "form:current-value") or attribute(control, "form:label")


def _field_value(field: Element) -> str:
    """The state of a check box or a drop-down list that came from a Word form."""
    parameters = [(attribute(found, "field:name"), attribute(found, "field:value")) for found in field.children]
    if attribute(field, "field:type").endswith("FORMCHECKBOX"):
        return CHECKED if ("Checkbox_Checked", "true") in parameters else UNCHECKED
    entries = dict(enumerate(value for name, value in parameters if name == "Dropdown_ListEntry"))
    return entries.get(int(dict(parameters).get("Dropdown_Selected", "0")), "")
