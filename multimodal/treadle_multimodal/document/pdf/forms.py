"""What was typed, ticked or remarked on a PDF's pages, which is no part of its text layer."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2.raw as raw

from treadle_multimodal.document.boxes import Box, area, in_fractions
from treadle_multimodal.document.layout.scripts import is_right_to_left
from treadle_multimodal.document.page_words import PlacedWord
from treadle_multimodal.document.pdf.objects import display_matrix

NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\uffff]")
HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
LINE_HEIGHT = 11.0  # points, where the box has room


@dataclass
class Annotations:
    """What one page's form fields and annotations show."""

    words: list[PlacedWord] = field(default_factory=list)
    comments: list[PlacedWord] = field(default_factory=list)
    stamps: list[Box] = field(default_factory=list)  # pictures or drawings, which may have words in them
    has_attachment: bool = False


def read_annotations(page: Any) -> Annotations:
    found, size, to_page = Annotations(), page.get_size(), display_matrix(page)
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        mark, rect = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        kind = raw.FPDFAnnot_GetSubtype(mark)
        raw.FPDFAnnot_GetRect(mark, rect)
        place = to_page.on_rect(rect.left, rect.bottom, rect.right, rect.top)
        box = in_fractions(place, size)
        found.has_attachment |= kind == raw.FPDF_ANNOT_FILEATTACHMENT
        if not raw.FPDFAnnot_GetFlags(mark) & HIDDEN and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            if kind == raw.FPDF_ANNOT_WIDGET:
                text = _value(page.formenv, mark) if page.formenv else ""
            else:
                text = _string(raw.FPDFAnnot_GetStringValue, mark, b"Contents")
            if kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
                found.words += _placed(text, place, _alignment(mark), size) if area(box) else ()
            elif text:
                found.comments.append(PlacedWord(f"Comment: {text}", box))
            if kind == raw.FPDF_ANNOT_STAMP:
                found.stamps.append(box)
        raw.FPDFPage_CloseAnnot(mark)
    return found


def _alignment(mark: Any) -> float:
    """From 0 for the left of its box to 1 for the right."""
    quadding = ctypes.c_float()
    raw.FPDFAnnot_GetNumberValue(mark, b"Q", quadding)
    return quadding.value / 2 if quadding.value in (1, 2) else 0


def _placed(text: str, place: Box, alignment: float, size: tuple[float, float]) -> Iterator[PlacedWord]:
    """About where a viewer draws the words, as PDFium does not say."""
    left, top, right, bottom = place
    if not (lines := [line.split() for line in text.splitlines() if line.strip()]):
        return
    height = min(LINE_HEIGHT, (bottom - top) / len(lines))
    if len(lines) == 1 and bottom - top < 3 * height:
        top = (top + bottom - height) / 2
    for number, words in enumerate(lines):
        line = " ".join(words)
        character, y = min(height / 2, (right - left) / len(line)), top + number * height
        x = left + alignment * (right - left - character * len(line))
        for word in re.finditer(r"\S+", line):
            start, end = (len(line) - word.end(), len(line) - word.start()) if is_right_to_left(line) else word.span()
            yield PlacedWord(word[0], in_fractions((x + start * character, y, x + end * character, y + height), size))


def _value(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "[x]" if raw.FPDFAnnot_IsChecked(form, widget) else "[ ]"
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    chosen = [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, widget, option)]
    labels = (_string(raw.FPDFAnnot_GetOptionLabel, form, widget, option) for option in chosen)
    return ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _string(getter: Any, *args: Any) -> str:
    size = getter(*args, None, 0)
    units = (ctypes.c_ushort * (size // 2))()
    getter(*args, units, size)
    return NOT_TEXT.sub("", "\n".join(bytes(units)[:-2].decode("utf-16-le", "ignore").strip().splitlines()))


def attachment_names(document: Any) -> list[str]:
    attachments = (raw.FPDFDoc_GetAttachment(document, i) for i in range(raw.FPDFDoc_GetAttachmentCount(document)))
    return [_string(raw.FPDFAttachment_GetName, attachment) for attachment in attachments]


def has_fields(document: Any) -> bool:
    for number in range(len(document)):
        with contextlib.closing(document[number]) as page:
            for index in range(raw.FPDFPage_GetAnnotCount(page)):
                kind = raw.FPDFAnnot_GetSubtype(mark := raw.FPDFPage_GetAnnot(page, index))
                raw.FPDFPage_CloseAnnot(mark)
                if kind == raw.FPDF_ANNOT_WIDGET:
                    return True
    return False
