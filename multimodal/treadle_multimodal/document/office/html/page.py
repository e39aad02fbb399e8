"""Reads a web page or a mail's body. No script runs, and nothing is fetched."""

import base64
import binascii
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from urllib.parse import unquote_to_bytes

from selectolax.lexbor import LexborHTMLParser, LexborNode

from treadle_multimodal.document.office.blocks import CHECKED, GAP, UNCHECKED, Block, BlockBuilder, raised, text_of
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.html.styles import StyleSheets
from treadle_multimodal.document.office.list_numbers import BULLET, list_number
from treadle_multimodal.document.office.tables import table_blocks

MAX_TAGS = 3_000_000
MAX_DEPTH = 10_000
MAX_TABLE_DEPTH = 200
MAX_COLUMN_SPAN = 1000  # as in browsers
SPACED_BLOCKS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "hr", "pre"}
EMBEDDED = {"iframe", "frame", "object", "embed", "video", "audio", "canvas"}
UNREAD_INPUTS = {"hidden", "password", "file", "image", "submit", "reset", "button"}
NESTING_TAG = re.compile(r"<(/?)(?:div|ul|ol|dl|section|article|blockquote|center)\b", re.IGNORECASE)
UNPARSED = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style|template|textarea)\b.*?(?:</\1|\Z)", re.IGNORECASE | re.DOTALL)
FILLED_CELL = re.compile(r"<t[dh]\b[^<>]*>(?:[^\w<&]|<(?!/?t[adhr])[^<>]*>)*+\w", re.IGNORECASE)
WHITE_SPACE = re.compile(r"\s+")


def read(text: str, context: ReadContext) -> None:
    context.add_section(None, page_blocks(text, context))


def page_blocks(text: str, context: ReadContext) -> list[Block]:
    if (tags := text.count("<")) > MAX_TAGS:
        raise context.over_limit(f"{MAX_TAGS:,} tags")
    depths = accumulate(-1 if slash else 1 for slash in NESTING_TAG.findall(text))
    if max(depths, default=0) > MAX_DEPTH:  # the parser's time grows with the square of the depth
        raise context.over_limit(f"{MAX_DEPTH:,} blocks inside each other")
    # Counted here too, before the parser takes many times the memory.
    context.check_cells(sum(1 for _ in FILLED_CELL.finditer(UNPARSED.sub("", text))))
    page = LexborHTMLParser(text.removeprefix("\ufeff"))
    return _PageReader(StyleSheets(page, tags, context), context).read(page.root)


@dataclass
class _Grid:
    """A table while its rows are read."""

    rows: list[dict[int, list[Block]]] = field(default_factory=list)
    column: int = 0
    covered_until: dict[int, float] = field(default_factory=dict)  # the last row that a cell above covers, by column

    def start_row(self) -> None:
        self.rows.append({})
        self.column = 0

    def add_cell(self, blocks: list[Block], columns: int, rows: float) -> None:
        while self.covered_until.get(self.column, 0) >= len(self.rows):
            self.column += 1
        self.rows[-1][self.column] = blocks
        if rows > 1:
            spanned = range(self.column, self.column + columns)
            self.covered_until.update(dict.fromkeys(spanned, len(self.rows) + rows - 1))
        self.column += columns


class _PageReader:
    """Walks the page with a stack of its own, since tags that are never closed nest deeper than Python may recurse."""

    def __init__(self, styles: StyleSheets, context: ReadContext) -> None:
        self._styles = styles
        self._context = context
        self._flows = [BlockBuilder()]
        self._grids: list[_Grid] = []
        self._list_labels: list[Callable[[LexborNode], str]] = []
        self._preformatted: list[bool] = [False]
        self._steps: list[Callable[[], object]] = []  # the last is next

    def read(self, root: LexborNode | None) -> list[Block]:
        if root is not None:
            self._visit_children(root)
        while self._steps:
            self._steps.pop()()
        return self._flows[0].finish()

    def _visit_children(self, node: LexborNode) -> None:
        children = list(node.iter(include_text=True))
        if node.tag == "table":  # its footer is shown last wherever it is written
            children.sort(key=lambda child: child.tag == "tfoot")
        self._steps += (partial(self._visit, child) for child in reversed(children))

    def _visit(self, node: LexborNode) -> None:
        if node.is_text_node:
            self._write(node.text_content or "")
        elif node.is_element_node:
            style = self._styles.of(node)
            if style["display"] != "none" and not self._read_leaf(node):
                self._open(node, style)

    def _write(self, text: str) -> None:
        flow = self._flows[-1]
        if not self._preformatted[-1]:
            flow.write(WHITE_SPACE.sub(" ", text))
            return
        for index, line in enumerate(text.split("\n")):
            if index:
                flow.break_line()
            flow.write(re.sub(" {3,}", GAP, line))

    def _read_leaf(self, node: LexborNode) -> bool:
        """Reads an element whose children are not shown as they are. Returns whether it is one."""
        flow = self._flows[-1]
        if node.tag == "br":
            flow.break_line()
        elif node.tag == "img":
            self._read_picture(node)
        elif node.tag in ("input", "select"):
            flow.write(f" {WHITE_SPACE.sub(' ', _control_value(node))} ")
        elif node.tag == "svg":
            flow.write(f" {text_of(text.text() for text in node.css('text'))} ")
        elif node.tag in EMBEDDED:
            self._context.leave_out("frame{s} or embedded object{s}")
        else:
            return False
        return True

    def _read_picture(self, node: LexborNode) -> None:
        attributes = node.attributes
        source = (attributes.get("src") or "").strip()
        if source.lower().startswith("data:"):
            self._flows[-1].anchor(self._context.picture(_data_url_content(source)))
            return
        self._flows[-1].write(f" {WHITE_SPACE.sub(' ', attributes.get('alt') or '')} ")
        is_spacer = min(_number(node, "width", 2), _number(node, "height", 2)) < 2
        if source and not is_spacer and not source.lower().startswith("cid:"):  # that is one of a mail's own parts
            self._context.picture(None)

    def _open(self, node: LexborNode, style: dict[str, str]) -> None:
        """Starts an element, and schedules its children and then its end."""
        flow, tag, display = self._flows[-1], node.tag, style["display"]
        is_raised = tag == "sup" or (style.get("vertical-align") == "super" and display.startswith("inline"))
        if tag in ("pre", "textarea") or "white-space" in style:
            self._preformatted.append(style.get("white-space", "pre").startswith(("pre", "break-spaces")))
            self._steps.append(self._preformatted.pop)
        if tag == "table":
            flow.end_line()
            self._grids.append(_Grid())
            self._steps.append(self._close_table)
        elif tag in ("thead", "tbody", "tfoot") and self._grids:
            self._grids[-1].covered_until.clear()
        elif tag == "tr" and self._grids:
            self._grids[-1].start_row()
        elif tag in ("td", "th") and self._grids and self._grids[-1].rows:
            self._open_cell(_number(node, "colspan", 1), _number(node, "rowspan", 1))
        elif display == "table-row" or (display == "flex" and "column" not in style.get("flex-direction", "")):
            self._open_styled_row(node)
            return
        elif is_raised and len(self._flows) < MAX_TABLE_DEPTH:
            self._flows.append(BlockBuilder())
            self._steps.append(self._close_superscript)
        elif display == "inline" and style.get("float") in ("left", "right"):
            flow.write(GAP)
            self._steps.append(partial(flow.write, GAP))
        elif display in ("inline-block", "inline-flex", "table-cell"):
            flow.write(" ")
            self._steps.append(partial(flow.write, " "))
        elif display not in ("inline", "contents", "initial", "unset", "inherit"):
            self._open_block(node)
        if display != "blank":
            self._visit_children(node)

    def _open_block(self, node: LexborNode) -> None:
        flow = self._flows[-1]
        is_in_item = node.parent is not None and node.parent.tag == "li"
        gap = [""] * (node.tag in SPACED_BLOCKS and not is_in_item)
        flow.add(gap)
        if node.tag in ("ol", "ul"):
            self._list_labels.append(_list_labeller(node))
            self._steps.append(self._list_labels.pop)
        elif node.tag == "li" and self._list_labels:
            flow.set_label(self._list_labels[-1](node))
            self._steps.append(partial(flow.set_label, ""))
        self._steps.append(partial(flow.add, gap))

    def _open_styled_row(self, node: LexborNode) -> None:
        """Reads the children of an element that CSS sets side by side as the cells of one row."""
        self._grids.append(_Grid([{}]))
        self._steps.append(self._close_styled_row)
        for child in reversed(list(node.iter(include_text=True))):
            if child.is_element_node or (child.text_content or "").strip():
                self._steps.append(partial(self._visit_as_cell, child))

    def _visit_as_cell(self, node: LexborNode) -> None:
        self._open_cell(1, 1)
        self._visit(node)

    def _open_cell(self, columns: int, rows: int) -> None:
        grid, columns = self._grids[-1], min(max(columns, 1), MAX_COLUMN_SPAN)
        if len(self._grids) > MAX_TABLE_DEPTH:
            raise self._context.over_limit(f"{MAX_TABLE_DEPTH} tables inside each other")
        self._context.check_cells(len(grid.rows) * (len(grid.covered_until) + columns * (rows != 1)))
        self._flows.append(BlockBuilder())
        self._steps.append(lambda: grid.add_cell(self._flows.pop().finish(), columns, rows or float("inf")))

    def _close_table(self) -> None:
        self._flows[-1].add(table_blocks(self._grids.pop().rows, self._context))

    def _close_styled_row(self) -> None:
        """One such row is a line and not a table, so that no blank line parts it from the next."""
        blocks = table_blocks(self._grids.pop().rows, self._context)
        if len(blocks) == 1 and isinstance(blocks[0], str) and "\n" not in blocks[0]:
            blocks = [blocks[0].replace(" | ", GAP)]
        self._flows[-1].add(blocks)

    def _close_superscript(self) -> None:
        blocks = self._flows.pop().finish()
        self._flows[-1].write(raised(text_of(blocks)))
        self._flows[-1].anchor(block for block in blocks if isinstance(block, bytes))


def _list_labeller(node: LexborNode) -> Callable[[LexborNode], str]:
    numbers = count(_number(node, "start", 1))

    def label(item: LexborNode) -> str:
        nonlocal numbers
        if "value" in item.attributes:
            numbers = count(_number(item, "value", 1))
        return f"{list_number(next(numbers), node.attributes.get('type') or '1')}." if node.tag == "ol" else BULLET

    return label


def _control_value(node: LexborNode) -> str:
    attributes = node.attributes
    if node.tag == "select":
        options = node.css("option[selected]") or node.css("option")[: "multiple" not in attributes]
        return ", ".join(option.text() for option in options)
    kind = (attributes.get("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return CHECKED if "checked" in attributes else UNCHECKED
    return "" if kind in UNREAD_INPUTS else attributes.get("value") or ""


def _data_url_content(url: str) -> bytes:
    header, _, content = url.partition(",")
    data = unquote_to_bytes(content)
    try:
        return base64.b64decode(data + b"==") if header.lower().endswith("base64") else data
    except binascii.Error:
        return b""


def _number(node: LexborNode, name: str, default: int) -> int:
    found = re.match(r"\s*(\d{1,9})", node.attributes.get(name) or "")
    return int(found[1]) if found else default
