"""Which of a PDF page's glyphs a person can see.

There are many ways to hide text: clipping, layers, masks, the background's own colour, anything drawn over it. So the
page is drawn with and without its text, and a glyph counts as shown if that changes the pixels where it stands.
"""

import ctypes
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageChops
import pypdfium2.raw as raw
from numpy.typing import NDArray

from treadle_multimodal.document.boxes import Box, BoxIndex, area, intersection
from treadle_multimodal.document.pdf.glyphs import Glyph, read_glyphs
from treadle_multimodal.document.pdf.objects import PageObject, address, bounds, left_out, render

PIXELS_PER_POINT = 1.25
LONGEST_EDGE = 2048
FAINTEST = 5  # levels of grey by which a glyph must change its background
CONTRAST = 24  # levels of grey in a box that has something drawn in it
MAX_PASSES = 6


class Visibility:
    """Answers from one page's pixels."""

    def __init__(self, page: Any, objects: list[PageObject]) -> None:
        self._page, self._size = page, page.get_size()
        self._texts = {address(text.handle): text for text in objects if text.kind == raw.FPDF_PAGEOBJ_TEXT}
        self._scale = min(PIXELS_PER_POINT, LONGEST_EDGE / max(self._size))
        self._passes = _passes(self._texts, self._size)
        self._changed: dict[int, NDArray[np.bool_]] = {}

    def glyphs(self) -> tuple[list[Glyph], list[Glyph]]:
        """Those that are shown, and those that their render mode makes invisible."""
        glyphs = read_glyphs(self._page)
        shown = list(filter(self._is_shown, glyphs))
        if len(shown) < len(glyphs) and len(numbers := set(self._passes.values())) > 1:
            # PDFium leaves out a letter that stands on its like, even if the one that it keeps is the hidden one.
            glyphs = []
            for number in numbers:
                with left_out(self._others(number)):
                    glyphs += read_glyphs(self._page)
            shown = list(filter(self._is_shown, glyphs))
        return shown, [glyph for glyph in glyphs if glyph.source.is_invisible]

    def _is_shown(self, glyph: Glyph) -> bool:
        if glyph.source.is_invisible or not self._is_on_page(glyph):
            return False
        if glyph.text == " " or self._within(self._changes(self._passes[glyph.source.address]), glyph.ink).any():
            return True
        # This machine may have no font for its script.
        return not glyph.source.is_font_embedded and max(glyph.text) > "\u024f" and self._has_dark_fill(glyph)

    def has_contrast(self, box: Box) -> bool:
        """Whether anything but the text layer is drawn in a box, which is in fractions of the page."""
        inset = 1.5 / self._scale
        left, top, right, bottom = (edge * length for edge, length in zip(box, self._size * 2, strict=True))
        pixels = self._within(self._grey_background, (left + inset, top + inset, right - inset, bottom - inset))
        return bool(pixels.size) and int(pixels.max()) - int(pixels.min()) > CONTRAST

    @cached_property
    def _background(self) -> PIL.Image.Image:
        return self._without(list(self._texts.values()))

    @cached_property
    def _grey_background(self) -> NDArray[np.uint8]:
        return np.asarray(self._background.convert("L"))

    def _without(self, page_objects: list[PageObject]) -> PIL.Image.Image:
        width, height = (max(round(length * self._scale), 1) for length in self._size)
        with left_out(page_objects):
            return PIL.Image.fromarray(render(self._page, (width, height), (0, 0, 1, 1)))

    def _others(self, number: int) -> list[PageObject]:
        return [text for key, text in self._texts.items() if self._passes[key] != number]

    def _changes(self, number: int) -> NDArray[np.bool_]:
        """The pixels that the text of one pass changes."""
        if number not in self._changed:
            difference = PIL.ImageChops.difference(self._without(self._others(number)), self._background)
            self._changed[number] = np.asarray(difference.convert("L")) >= FAINTEST
        return self._changed[number]

    def _within(self, pixels: NDArray[Any], box: Box) -> NDArray[Any]:
        left, top = max(int(box[0] * self._scale), 0), max(int(box[1] * self._scale), 0)
        return pixels[top : max(int(box[3] * self._scale) + 1, 0), left : max(int(box[2] * self._scale) + 1, 0)]

    def _is_on_page(self, glyph: Glyph) -> bool:
        left, top, right, bottom = glyph.ink
        return 0 <= (left + right) / 2 <= self._size[0] and 0 <= (top + bottom) / 2 <= self._size[1]

    def _has_dark_fill(self, glyph: Glyph) -> bool:
        red, green, blue, alpha = channels = [ctypes.c_uint() for _ in range(4)]
        raw.FPDFPageObj_GetFillColor(self._texts[glyph.source.address].handle, *channels)
        return alpha.value > 0 and min(red.value, green.value, blue.value) < 255 - FAINTEST


def _passes(texts: dict[int, PageObject], size: tuple[float, float]) -> dict[int, int]:
    """The drawing in which to test each object. Objects that overlap are apart, so that neither shows for the other."""
    index: BoxIndex[int] = BoxIndex()
    passes = {}
    for key, text in texts.items():
        box = bounds(text, size)
        taken = {
            number
            for other, number in index.overlapping(box)
            if area(intersection(box, other)) > 0.1 * min(area(box), area(other))
        }
        passes[key] = next(number for number in count() if number not in taken or number == MAX_PASSES - 1)
        if passes[key] < MAX_PASSES - 1 and area(box):
            index.add(box, passes[key])
    return passes
