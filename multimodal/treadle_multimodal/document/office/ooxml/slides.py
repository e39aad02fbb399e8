"""Reads a PowerPoint presentation, with a section for each slide."""

from collections.abc import Iterable
from typing import Any

from pptx.package import Package

from treadle_multimodal.document.office.blocks import Block, labelled
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.ooxml.drawings import drawing_blocks, is_hidden
from treadle_multimodal.document.office.ooxml.parts import related_elements, repacked, without_alternatives
from treadle_multimodal.document.office.package import attribute, local_name
from treadle_multimodal.document.office.shape_order import PlacedShape, in_reading_order

OFF = ("0", "false")


def read(data: bytes, context: ReadContext) -> None:
    # `pptx.Presentation` would refuse slide shows and templates.
    package: Any = Package.open(repacked(data, context))
    read_layouts: set[Any] = set()
    for number, slide in enumerate(package.main_document_part.presentation.slides, 1):
        if slide.element.get("show") in OFF:
            context.notice(f"slide {number} is hidden, and was not read")
            context.add_section(f"slide {number}", [])
            continue
        blocks = _slide_blocks(slide, context)
        for layout in _layouts(slide):
            if layout.part not in read_layouts:  # a logo or an address that is on every slide is read once
                read_layouts.add(layout.part)
                without_alternatives(layout.element)
                blocks += _shape_blocks([shape for shape in layout.shapes if not shape.is_placeholder], context)
        context.add_section(f"slide {number}", [*blocks, "", *_notes(slide, context), *_comments(slide)])


def _slide_blocks(slide: Any, context: ReadContext) -> list[Block]:
    backgrounds = without_alternatives(slide.element).iterfind("{*}cSld/{*}bg")
    pictures = [block for background in backgrounds for block in drawing_blocks(background, slide.part, context)]
    return [*_shape_blocks(slide.shapes, context), *pictures]


def _layouts(slide: Any) -> list[Any]:
    """The layout and the master whose shapes are shown on a slide."""
    if slide.element.get("showMasterSp") in OFF:
        return []
    layout = slide.slide_layout
    return [layout] if layout.element.get("showMasterSp") in OFF else [layout, layout.slide_master]


def _shape_blocks(shapes: Iterable[Any], context: ReadContext) -> list[Block]:
    placed = []
    for shape in shapes:
        if local_name(shape.element) == "contentPart":
            context.leave_out("handwritten drawing{s}")
            continue
        if local_name(shape.element) == "grpSp" and not is_hidden(shape.element):
            blocks = _shape_blocks(shape.shapes, context)
        else:
            blocks = drawing_blocks(shape.element, shape.part, context)
        is_title = _placeholder_type(shape) in ("title", "ctrTitle")
        placed.append(PlacedShape(blocks, shape.left or 0, shape.top or 0, shape.height or 0, is_title))
    return in_reading_order(placed)


def _placeholder_type(shape: Any) -> str:
    return attribute(shape.element.find("*/{*}nvPr/{*}ph"), "type")


def _notes(slide: Any, context: ReadContext) -> list[Block]:
    if not slide.has_notes_slide:
        return []
    shapes = slide.notes_slide.shapes
    written = [shape for shape in shapes if _placeholder_type(shape) not in ("sldImg", "sldNum", "hdr", "ftr", "dt")]
    return labelled("Notes:", [block for s in written for block in drawing_blocks(s.element, s.part, context)])


def _comments(slide: Any) -> list[Block]:
    texts = [text.text or "" for text in related_elements(slide.part, "comments", "text")]
    paragraphs = related_elements(slide.part, "comments", "p")  # since PowerPoint 2021
    texts += ["".join(text.text or "" for text in paragraph.iter("{*}t")) for paragraph in paragraphs]
    return [block for text in texts for block in labelled("Comment:", [text])]
