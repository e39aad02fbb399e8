"""Reads a Word document, with its tracked changes accepted.

python-docx opens the file. Its paragraphs leave out insertions, content controls and text boxes, so the XML is walked.
"""

import email
import email.policy
from itertools import islice
from typing import cast

from lxml import etree

from treadle_multimodal.document.office.blocks import CHECKED, GAP, UNCHECKED, Block, BlockBuilder, labelled
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.list_numbers import list_number
from treadle_multimodal.document.office.ooxml.drawings import drawing_blocks
from treadle_multimodal.document.office.ooxml.parts import (
    Part,
    main_part,
    related,
    related_elements,
    related_parts,
    without_alternatives,
)
from treadle_multimodal.document.office.ooxml.word_styles import Numbering, WordStyles, is_on, value
from treadle_multimodal.document.office.package import Element, attribute, local_name, parse
from treadle_multimodal.document.office.symbol_fonts import PRIVATE_CODES, in_font
from treadle_multimodal.document.office.tables import table_blocks
from treadle_multimodal.document.text import detect_encoding

WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
REMOVED = "del moveFrom pPrChange rPrChange trPrChange tcPrChange sectPrChange sdtPr sdtEndPr rt".split()
UNWRAPPED = "ins moveTo sdt sdtContent smartTag customXml hyperlink fldSimple dir bdo".split()
CHARACTERS = {"tab": GAP, "ptab": GAP, "noBreakHyphen": "-"}
NOTE_STYLES = {"footnote": "1", "endnote": "i"}


def read(data: bytes, context: ReadContext) -> None:
    context.add_section(None, _DocumentReader(main_part(data, context), context).read())


def _accepted(part: Part) -> Element:
    """A part's XML with its changes accepted, and without the elements that only wrap others."""
    root = without_alternatives(parse(part.blob))
    for deletion in list(root.iter(f"{WORD}del", f"{WORD}moveFrom", f"{WORD}cellDel")):
        ancestors = list(islice(deletion.iterancestors(), 2))
        owners = [local_name(ancestor) for ancestor in ancestors]
        if owners in (["trPr", "tr"], ["tcPr", "tc"]):
            ancestors[1].tag = f"{WORD}del"
        elif owners == ["rPr", "pPr"]:
            deletion.tag = f"{WORD}deletedMark"
    etree.strip_elements(root, *(WORD + tag for tag in REMOVED))
    etree.strip_tags(root, *(WORD + tag for tag in UNWRAPPED))
    return root


class _DocumentReader:
    def __init__(self, document: Part, context: ReadContext) -> None:
        self._document = document
        self._context = context
        self._styles = WordStyles(document)
        self._numbering = Numbering(document, self._styles)
        self._marks: dict[str, dict[str, str]] = {kind: {} for kind in NOTE_STYLES}  # each note's mark, by its id
        self._comments: set[str] = set()
        self._fields: list[bool] = []  # for each field that is open, whether its result has begun

    def read(self) -> list[Block]:
        root = _accepted(self._document)
        body = [block for found in root.iterfind(f"{WORD}body") for block in self._blocks(found, self._document)]
        headers, footers = self._margins(root, "header"), self._margins(root, "footer")
        return [*headers, *body, "", *self._notes("footnote"), *self._notes("endnote"), "", *footers, *self._remarks()]

    def _margins(self, root: Element, kind: str) -> list[Block]:
        """The headers or the footers that are in use, each once."""
        shown = {"default", "odd", ""}
        if any(map(is_on, root.iter(f"{WORD}titlePg"))):
            shown.add("first")
        if any(map(is_on, related_elements(self._document, "settings", "evenAndOddHeaders"))):
            shown.add("even")
        references = [found for found in root.iter(f"{WORD}{kind}Reference") if attribute(found, "type") in shown]
        references.sort(key=lambda found: attribute(found, "type") != "first")
        parts = dict.fromkeys(filter(None, (related(self._document, found) for found in references)))
        distinct = dict.fromkeys(tuple(self._blocks(_accepted(part), part)) for part in parts)
        return [block for blocks in distinct for block in (*blocks, "")]

    def _notes(self, kind: str) -> list[Block]:
        blocks: list[Block] = []
        for part in related_parts(self._document, f"{kind}s"):
            notes = {attribute(note, "id"): note for note in _accepted(part)}
            for note_id, mark in list(self._marks[kind].items()):
                if note_id in notes:
                    blocks += labelled(mark, self._blocks(notes[note_id], part))
        return blocks

    def _remarks(self) -> list[Block]:
        """The comments on text that has not been deleted."""
        return [
            block
            for part in related_parts(self._document, "comments")
            for comment in _accepted(part)
            if attribute(comment, "id") in self._comments
            for block in labelled("Comment:", self._blocks(comment, part))
        ]

    def _blocks(self, container: Element, part: Part) -> list[Block]:
        flow = BlockBuilder()
        for child in container:
            if (tag := local_name(child)) == "p":
                self._read_paragraph(child, part, flow)
            elif tag == "tbl":
                flow.add(table_blocks([self._row(row, part) for row in child.iterfind(f"{WORD}tr")], self._context))
            elif tag == "altChunk":
                flow.add(self._imported(related(part, child)))
        return flow.finish()

    def _row(self, row: Element, part: Part) -> dict[int, list[Block]]:
        cells = {}
        column = int(value(row, "trPr/gridBefore", "0"))
        for cell in row.iterfind(f"{WORD}tc"):
            merge = cell.find(f"{WORD}tcPr/{WORD}vMerge")
            if merge is None or attribute(merge, "val") == "restart":
                cells[column] = self._blocks(cell, part)
            column += max(int(value(cell, "tcPr/gridSpan", "1")), 1)
        return cells

    def _imported(self, part: Part | None) -> list[Block]:
        """Reads the HTML that some programs put in place of paragraphs, for Word to convert."""
        from treadle_multimodal.document.office.html.page import page_blocks

        if part and "html" in part.content_type:
            return page_blocks(part.blob.decode(detect_encoding(part.blob) or "utf-8", "replace"), self._context)
        if part and part.content_type == "message/rfc822":
            message = email.message_from_bytes(part.blob, policy=email.policy.default)
            if body := message.get_body(("html",)):
                self._context.leave_out("picture{s}", sum(p.get_content_maintype() == "image" for p in message.walk()))
                if not body.get_content_charset():
                    body.set_param("charset", detect_encoding(cast(bytes, body.get_payload(decode=True))) or "utf-8")
                return page_blocks(body.get_content(), self._context)
        self._context.leave_out("embedded object{s}")
        return []

    def _read_paragraph(self, paragraph: Element, part: Part, flow: BlockBuilder) -> None:
        joins_next = paragraph.find(f"{WORD}pPr/{WORD}rPr/{WORD}deletedMark") is not None
        if not joins_next:
            flow.set_label(self._numbering.next_label(paragraph))
        hidden_by_style = self._styles.inherited(value(paragraph, "pPr/pStyle"), "rPr/vanish")
        for child in paragraph:
            if (tag := local_name(child)) == "r":
                hidden = self._styles.find(child, "rPr/vanish")
                if not is_on(hidden_by_style if hidden is None else hidden):
                    self._read_run(child, part, flow)
                    continue
                self._context.leave_out("piece{s} of hidden text", child.find(f"{WORD}t") is not None)
                for mark in child.iterfind(f"{WORD}fldChar"):
                    self._read_field_mark(mark, BlockBuilder())
            elif tag in ("oMath", "oMathPara"):
                flow.write(" ".join(text.text or "" for text in child.iter("{*}t")))
            elif tag == "commentRangeStart":
                self._comments.add(attribute(child, "id"))
        self._fields.clear()  # so that a field with no end does not hide the rest of the document
        if not joins_next:
            flow.break_line()

    def _read_run(self, run: Element, part: Part, flow: BlockBuilder) -> None:
        for child in run:
            if (tag := local_name(child)) == "fldChar":
                self._read_field_mark(child, flow)
            elif not all(self._fields):  # within a field's instruction
                continue
            elif tag == "t":
                text = in_font(child.text or "", attribute(self._styles.find(run, "rPr/rFonts"), "ascii"))
                flow.write(text, self._styles.rise(run))
            elif tag in CHARACTERS:
                flow.write(CHARACTERS[tag])
            elif tag in ("br", "cr"):
                flow.break_line()
            elif tag == "sym":
                flow.write(_symbol(child))
            elif tag == "ruby":
                flow.write("".join(text.text or "" for text in child.iter(f"{WORD}t")))
            elif tag == "commentReference":
                self._comments.add(attribute(child, "id"))
            elif (kind := tag.removesuffix("Reference")) in NOTE_STYLES:
                marks = self._marks[kind]
                mark = f"[{list_number(len(marks) + 1, NOTE_STYLES[kind])}]"
                flow.write(f" {marks.setdefault(attribute(child, 'id'), mark)}")
            elif tag in ("drawing", "pict", "object"):
                flow.anchor(drawing_blocks(child, part, self._context, lambda box: self._blocks(box, part)))

    def _read_field_mark(self, mark: Element, flow: BlockBuilder) -> None:
        if (kind := attribute(mark, "fldCharType")) == "begin":
            self._fields.append(False)
            flow.write(_form_value(mark))
        elif self._fields:
            self._fields[-1:] = [True] if kind == "separate" else []


def _form_value(field: Element) -> str:
    """The state of a form's check box or drop-down list, which is not in the field's result."""
    if (box := field.find(".//{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return CHECKED if is_on(box.find("{*}default") if state is None else state) else UNCHECKED
    if (choices := field.find(".//{*}ddList")) is not None:
        entries = dict(enumerate(choices.iterfind("{*}listEntry")))
        return attribute(entries.get(int(value(choices, "result", value(choices, "default", "0")))), "val")
    return ""


def _symbol(symbol: Element) -> str:
    code, font = int(attribute(symbol, "char", "20"), 16), attribute(symbol, "font")
    return in_font(chr(code & 0xFF if code in PRIVATE_CODES else code), font)
