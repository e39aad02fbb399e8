"""A PDF page's glyphs: which letters they stand for, if that can be trusted, and where they are."""

import contextlib
import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pypdfium2.raw as raw

from treadle_multimodal.document.boxes import Box
from treadle_multimodal.document.pdf.objects import address, display_matrix

ASCENT, DESCENT = 0.8, 0.2  # of a glyph's box, in ems. Fonts' own figures are too often wrong.
SMALLEST = 1.0  # points
NOT_TEXT = ("Cc", "Co", "Cs", "Cn")  # Unicode's categories
HYPHENS = "\x02", "\ufffe"  # PDFium's marks for one at the end of a line
IGNORED = frozenset("\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff")
LIGATURE = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2f00-\u2fd5]")  # also Arabic's shaped forms, and radicals as hanzi
RARE_SYMBOLS = re.compile(r"[!\"#$%&*+;<=>?@\[\\\]^`{|}~¡-¿×÷]")


class TextObject(NamedTuple):
    """What the glyphs of one of the page's objects share."""

    address: int
    font: int
    is_font_embedded: bool
    is_invisible: bool  # by its render mode, as a scan's OCR layer is
    angle: float  # of the baseline, in radians clockwise
    size: float


@dataclass(slots=True)
class Glyph:
    """In points. `start`, `end` and `baseline` are measured along and across the line, whatever its angle."""

    text: str
    source: TextObject
    ink: Box
    start: float
    end: float
    baseline: float
    size: float
    angle: float
    is_noise: bool
    is_lost: bool  # the file has neither its letter nor its shape, so any viewer draws a wrong one
    follows_gap: bool  # PDFium, which knows the font's widths, sees a space before it

    @property
    def box(self) -> Box:
        sin, cos = math.sin(self.angle), math.cos(self.angle)
        top, bottom = self.baseline - ASCENT * self.size, self.baseline + DESCENT * self.size
        corners = [(x * cos - y * sin, x * sin + y * cos) for x in (self.start, self.end) for y in (top, bottom)]
        xs, ys = zip(*corners, strict=True)
        return min(xs), min(ys), max(xs), max(ys)


def read_glyphs(page: Any) -> list[Glyph]:
    """With the spaces that are drawn, and without those that PDFium guesses."""
    with contextlib.closing(page.get_textpage()) as layer:
        glyphs = list(_glyphs(layer.raw, display_matrix(page)))
    by_object, by_font = defaultdict(list), defaultdict(list)
    for glyph in glyphs:
        by_object[glyph.source.address].append(glyph)
        by_font[glyph.source.font].append(glyph)
    for same_font in by_font.values():
        _correct_size(same_font)
        _mark_noise(same_font)
    for same_object in by_object.values():
        _turn_if_vertical(same_object)
    return [glyph for glyph in glyphs if glyph.size >= SMALLEST]


def _glyphs(layer: Any, to_page: Any) -> Iterator[Glyph]:
    sources: dict[int, TextObject] = {}
    x, y, left, right, bottom, top = (ctypes.c_double() for _ in range(6))
    loose, follows_gap = raw.FS_RECTF(), False
    a, b, c, d, e, f = to_page.get()
    last: Glyph | None = None

    def placed(left: float, bottom: float, right: float, top: float) -> Box:
        x0, x1 = a * left + c * bottom + e, a * right + c * top + e
        y0, y1 = b * left + d * bottom + f, b * right + d * top + f
        return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)

    for index, text in _characters(layer):
        handle = raw.FPDFText_GetTextObject(layer, index)
        if not handle or (text.isspace() and raw.FPDFText_IsGenerated(layer, index)):
            follows_gap = True
            continue
        if (source := sources.get(key := address(handle))) is None:
            source = sources[key] = _text_object(layer, index, handle, to_page)
        raw.FPDFText_GetCharOrigin(layer, index, x, y)
        raw.FPDFText_GetCharBox(layer, index, left, right, bottom, top)
        raw.FPDFText_GetLooseCharBox(layer, index, loose)
        ink = placed(left.value, bottom.value, right.value, top.value)
        if not math.isfinite(sum(ink) + x.value + y.value + loose.left + loose.top + source.size + source.angle):
            continue
        is_unmapped = text != " " and raw.FPDFText_HasUnicodeMapError(layer, index) == 1
        is_noise = is_unmapped or unicodedata.category(text) in NOT_TEXT or text == "\ufffd"
        text = unicodedata.normalize("NFKC", text).strip() or " " if LIGATURE.match(text) else text
        sin, cos = math.sin(source.angle), math.cos(source.angle)
        x0, y0, x1, y1 = placed(loose.left, loose.bottom, loose.right, loose.top)
        middle = (x0 + x1) / 2 * cos + (y0 + y1) / 2 * sin
        half = (x1 - x0 if abs(cos) > abs(sin) else y1 - y0) / 2
        baseline = (b * x.value + d * y.value + f) * cos - (a * x.value + c * y.value + e) * sin
        if last and last.source is source and last.ink == ink and abs(last.start - middle + half) < 1e-3 < half:
            # One glyph for several letters. Some versions of PDFium give Arabic's lam and alef backwards.
            last.text = text + last.text if text == "ل" and last.text in "اأإآ" else last.text + text
            continue
        place = middle - half, middle + half, baseline, source.size, source.angle
        is_lost = is_unmapped and not source.is_font_embedded
        yield (last := Glyph(text, source, ink, *place, is_noise, is_lost, follows_gap))
        follows_gap = False


def _characters(layer: Any) -> Iterator[tuple[int, str]]:
    high = 0
    for index in range(raw.FPDFText_CountChars(layer)):
        code = raw.FPDFText_GetUnicode(layer, index)
        if 0xD800 <= code < 0xDC00:
            high = code
            continue
        if high and 0xDC00 <= code < 0xE000:
            code = 0x10000 + ((high - 0xD800) << 10) + code - 0xDC00
        high, text = 0, chr(code) if code <= 0x10FFFF else "\ufffd"
        if text == "\xad" or (text in HYPHENS and raw.FPDFText_IsHyphen(layer, index)):
            yield index, "-"
        elif text not in IGNORED:
            yield index, " " if text.isspace() and not "\x1c" <= text <= "\x1f" else text


def _text_object(layer: Any, index: int, handle: Any, to_page: Any) -> TextObject:
    matrix, font = raw.FS_MATRIX(), raw.FPDFTextObj_GetFont(handle)
    raw.FPDFText_GetMatrix(layer, index, matrix)
    size = raw.FPDFText_GetFontSize(layer, index)
    across = size * (matrix.a * to_page.a + matrix.b * to_page.c)
    down = size * (matrix.a * to_page.b + matrix.b * to_page.d)
    height = abs(size * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
    is_invisible = raw.FPDFTextObj_GetTextRenderMode(handle) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
    stand_in = ctypes.c_size_t()  # the size of the font that PDFium draws with. A Type 3 font draws itself.
    is_embedded = raw.FPDFFont_GetIsEmbedded(font) == 1 or not (
        raw.FPDFFont_GetFontData(font, None, 0, stand_in) and stand_in.value
    )
    return TextObject(address(handle), address(font), is_embedded, is_invisible, math.atan2(down, across), height)


def _correct_size(glyphs: list[Glyph]) -> None:
    """A Type 3 font has a scale of its own, so its stated size can be far from that of its letters."""
    ratios = sorted(
        max(glyph.ink[2] - glyph.ink[0], glyph.ink[3] - glyph.ink[1]) / glyph.size
        for glyph in glyphs
        if glyph.size and glyph.text.isalnum()
    )
    if ratios and (ratio := ratios[len(ratios) * 3 // 4]) > 2:
        for glyph in glyphs:
            glyph.size *= ratio / 0.7


def _mark_noise(glyphs: list[Glyph]) -> None:
    """Where much of a font's text is noise, the rest looks like letters only by chance."""
    inked = [glyph for glyph in glyphs if glyph.text != " "]
    noise = [glyph.text for glyph in inked if glyph.is_noise]
    is_unmapped = len(set(noise)) >= 4 and len(noise) > 0.25 * len(inked)
    # A subset font that numbers its glyphs as they come gives the commonest letters the first codes: ! " # $ % &
    text = re.sub(r"(.)\1+", r"\1", "".join(" " * glyph.follows_gap + glyph.text for glyph in glyphs))
    text = "".join(word for word in text.split() if len(word) >= 4)
    symbols = RARE_SYMBOLS.findall(text)
    if is_unmapped or (len(text) >= 16 and len(set(symbols)) >= 5 and len(symbols) > 0.35 * len(text)):
        for glyph in inked:
            glyph.is_noise = True


def _turn_if_vertical(glyphs: list[Glyph]) -> None:
    """Upright glyphs set one below the other, as in Japanese, make a line that runs down."""
    first, last = glyphs[0], glyphs[-1]
    if last.baseline - first.baseline > first.size / 2 > abs(last.end - first.end):
        centre = first.end - first.size / 2
        for glyph in glyphs:
            top = glyph.baseline - ASCENT * glyph.size
            glyph.start, glyph.end, glyph.angle = top, top + glyph.size, glyph.angle + math.pi / 2
            glyph.baseline = -centre + (ASCENT - DESCENT) / 2 * glyph.size
