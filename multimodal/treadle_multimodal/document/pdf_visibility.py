"""Which of a PDF page's glyphs a person can see.

There are many ways to hide text: clipping, layers, masks, the background's own colour, anything drawn over it. So the
page is drawn with and without its text, and a glyph counts as shown if that changes the pixels where it stands.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageChops
import pypdfium2.raw as raw
from numpy.typing import NDArray

from treadle_multimodal.document.boxes import (
    Box,
    BoxIndex,
    area,
    in_fractions,
    intersection,
    union,
)
from treadle_multimodal.document.pdf_glyphs import Glyph
from treadle_multimodal.document.pdf_objects import Drawn, address, left_out, render

PIXELS_PER_POINT = 1.25
LONGEST_EDGE = 2048
FAINTEST = 5  # levels of grey by which a glyph must change its background
CONTRAST = 24  # levels of grey in a box that has something drawn in it
MAX_PASSES = 6


class Visibility:
    """Answers from one page's pixels."""

    def __init__(self, page: Any, objects: list[Drawn]) -> None:
        self._page, self._size = page, page.get_size()
        self._texts = {address(thing.handle): thing for thing in objects if thing.kind == raw.FPDF_PAGEOBJ_TEXT}
        self._scale = min(PIXELS_PER_POINT, LONGEST_EDGE / max(self._size))

    def shown(self, glyphs: list[Glyph]) -> list[Glyph]:
        glyphs = [glyph for glyph in glyphs if not glyph.source.is_invisible and self._is_on_page(glyph)]
        passes = _passes(glyphs, self._size)
        changes = [self._changes(passes, number) for number in range(max(passes.values(), default=-1) + 1)]
        shown = []
        for glyph in glyphs:
            if glyph.text == " " or self._within(changes[passes[glyph.source.address]], glyph.ink).any():
                shown.append(glyph)
            elif not glyph.source.is_font_embedded and max(glyph.text) > "\u024f" and self._has_dark_fill(glyph):
                shown.append(glyph)  # this machine may have no font for its script
        return shown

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

    def _without(self, things: list[Drawn]) -> PIL.Image.Image:
        width, height = (max(round(length * self._scale), 1) for length in self._size)
        with left_out(things):
            return PIL.Image.fromarray(render(self._page, (width, height), (0, 0, 1, 1)))

    def _changes(self, passes: dict[int, int], number: int) -> NDArray[np.bool_]:
        # An object with no pass is one that PDFium took for a repeat of another, and may be the one that shows.
        drawn = self._without([thing for key, thing in self._texts.items() if passes.get(key, 0) != number])
        return np.asarray(PIL.ImageChops.difference(drawn, self._background).convert("L")) >= FAINTEST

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


def _passes(glyphs: list[Glyph], size: tuple[float, float]) -> dict[int, int]:
    """The drawing in which to test each object. Objects that overlap are apart, so that neither shows for the other."""
    inks: defaultdict[int, list[Box]] = defaultdict(list)
    for glyph in glyphs:
        if glyph.text != " ":
            inks[glyph.source.address].append(glyph.ink)
    index: BoxIndex[int] = BoxIndex()
    passes = {}
    for key, boxes in inks.items():
        box = in_fractions(union(boxes), size)
        taken = {
            number
            for other, number in index.overlapping(box)
            if area(intersection(box, other)) > 0.1 * min(area(box), area(other))
        }
        passes[key] = next(number for number in count() if number not in taken or number == MAX_PASSES - 1)
        if passes[key] < MAX_PASSES - 1:
            index.add(box, passes[key])
    return passes
