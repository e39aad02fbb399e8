"""Reads what Word, PowerPoint and Excel draw in the same way: shapes with text, tables, pictures and diagrams."""

import re
from collections.abc import Callable

from treadle_multimodal.document.office.blocks import Block, BlockBuilder, raised
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.list_numbers import BULLET, list_number
from treadle_multimodal.document.office.ooxml.charts import chart_blocks
from treadle_multimodal.document.office.ooxml.parts import Part, related
from treadle_multimodal.document.office.package import Element, attribute, local_name, parse
from treadle_multimodal.document.office.symbol_fonts import PRIVATE_CODES, in_font
from treadle_multimodal.document.office.tables import table_blocks

NUMBER_STYLES = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
NUMBER_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Plain": "{}"}
PICTURE_REFERENCES = {"blip": "embed", "imagedata": "id"}


def drawing_blocks(
    element: Element, part: Part, context: ReadContext, read_text_box: Callable[[Element], list[Block]] | None = None
) -> list[Block]:
    """Reads a shape or a group of shapes. `read_text_box` reads the paragraphs that only Word puts in shapes."""
    tag = local_name(element)
    if is_hidden(element):
        context.leave_out("hidden shape{s}")
        return []
    if tag == "txbxContent" and read_text_box:
        return ["", *read_text_box(element), ""]
    if tag == "txBody":
        return ["", *text_blocks(element), ""]
    if tag == "tbl":
        return table_blocks(map(_row, element.iterfind("{*}tr")), context)
    if tag == "textpath":  # a watermark
        return [element.get("string", "")]
    if tag in PICTURE_REFERENCES:
        target = related(part, element, PICTURE_REFERENCES[tag])
        return context.picture(target and target.blob) if any(element.values()) else []
    if tag == "chart" and (target := related(part, element)):
        return chart_blocks(_parse_again(target, context), context)
    if tag == "relIds" and (target := related(part, element, "dm")):  # SmartArt
        texts = _parse_again(target, context).iterfind(".//{*}pt/{*}t")
        return [block for text in texts for block in text_blocks(text) if block]
    if tag in ("OLEObject", "oleObj", "control", "contentPart", "videoFile", "audioFile"):
        context.leave_out("embedded object{s}")
    return [block for child in element for block in drawing_blocks(child, part, context, read_text_box)]


def is_hidden(shape: Element) -> bool:
    properties = shape.find("{*}docPr") if local_name(shape) in ("anchor", "inline") else shape.find("*/{*}cNvPr")
    is_shape = local_name(shape) in ("anchor", "inline", "sp", "pic", "grpSp", "graphicFrame")
    return is_shape and attribute(properties, "hidden") in ("1", "true")


def text_blocks(body: Element) -> list[Block]:
    """Reads the paragraphs of a shape or a table's cell."""
    flow = BlockBuilder()
    numbers: dict[int, int] = {}  # the last one at each level of a list
    for paragraph in body.iterfind("{*}p"):
        if any(text.text for text in paragraph.iter("{*}t")):
            flow.set_label(_label(paragraph, numbers))
        for child in paragraph:
            text = _run_text(child)
            if local_name(child) == "br":
                flow.break_line()
            elif attribute(child.find("{*}rPr"), "baseline", "0")[0] not in "0-":
                flow.write(raised(text))
            else:
                flow.write(text)
        flow.break_line()
    return flow.finish()


def _run_text(run: Element) -> str:
    """A run has one font for its letters, and another for its symbols."""
    text = "".join(found.text or "" for found in run.iter("{*}t"))
    letters, symbols = (attribute(run.find(f"{{*}}rPr/{{*}}{kind}"), "typeface") for kind in ("latin", "sym"))
    return "".join(in_font(letter, (ord(letter) in PRIVATE_CODES and symbols) or letters) for letter in text)


def _parse_again(part: Part, context: ReadContext) -> Element:
    """Any number of shapes can refer to one part, so each use counts toward the limit."""
    context.count_characters(len(part.blob))
    return parse(part.blob)


def _label(paragraph: Element, numbers: dict[int, int]) -> str:
    level = int(attribute(paragraph.find("{*}pPr"), "lvl", "0"))
    numbering = paragraph.find("{*}pPr/{*}buAutoNum")
    for ended in [other for other in numbers if other > level or (other == level and numbering is None)]:
        del numbers[ended]
    if numbering is None:
        return "" if paragraph.find("{*}pPr/{*}buChar") is None else BULLET
    numbers[level] = numbers.get(level, int(numbering.get("startAt", "1")) - 1) + 1
    scheme = numbering.get("type", "")
    number = list_number(numbers[level], NUMBER_STYLES.get(scheme[:7], "1"))
    return NUMBER_PUNCTUATION.get(re.sub(".*?(?=P)", "", scheme, count=1), "{}.").format(number)


def _row(row: Element) -> dict[int, list[Block]]:
    return {
        column: text_blocks(body)
        for column, cell in enumerate(row.iterfind("{*}tc"))
        if not {cell.get("hMerge"), cell.get("vMerge")} & {"1", "true"} and (body := cell.find("{*}txBody")) is not None
    }
