"""Describes one PDF page: its size, its words, and which parts of it only a reader of pictures can read."""

import ctypes
import math
import statistics
from collections import Counter
from typing import Any

import pypdfium2.raw as raw

from treadle_multimodal.document.boxes import Box, BoxIndex, area, in_fractions, intersection, turned_box, union
from treadle_multimodal.document.page_words import PageWords, PlacedWord
from treadle_multimodal.document.pdf.forms import read_annotations
from treadle_multimodal.document.pdf.glyphs import Glyph
from treadle_multimodal.document.pdf.objects import PageObject, bounds, drawn_objects, own_matrix
from treadle_multimodal.document.pdf.text import SLANT, find_words
from treadle_multimodal.document.pdf.visibility import Visibility
from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

PIXELS_PER_POINT = 200 / 72  # of a page that is drawn, and so has no resolution of its own
LONGEST_EDGE = 4096
ILLUSTRATED = 0.2  # the share of a page under pictures, above which its text layer may not be all that it says
STROKES_A_LETTER = 20  # of its text layer, above which a page is mostly drawings, or letters turned into outlines

# In points.
ICON = 36  # a picture that is smaller both ways has no words worth reading
THINNEST_LINE = 5
NEAR = 6  # pictures and outlines that are closer are read together

OUTLINE_SEGMENTS = 60  # in a few letters
MAX_REGIONS = 8  # more are read as one

Size = tuple[float, float]


def describe(page: Any, name: str, policy: MediaPolicy) -> dict[str, Any]:
    """The fields of a `Page`, as JSON data."""
    size = width, height = page.get_size()
    if not min(size) > 0:
        raise MediaError(f"{name} has no area: its crop box is empty")
    objects = drawn_objects(page)
    covered, scale = _measure_pictures(objects, size, name, policy)
    annotations, marks = read_annotations(page), raw.FPDFPage_GetAnnotCount(page)
    pictures = [bounds(page_object, size) for page_object in objects if page_object.kind == raw.FPDF_PAGEOBJ_IMAGE]
    visibility = Visibility(page, objects)
    shown, invisible = visibility.glyphs()
    text = find_words(shown, size)
    if len(text.noise) > len(text.words):
        text = text._replace(words=[], slanted=[])
    lost = [PlacedWord("", box) for box in text.lost]
    words = PageWords(text.words + annotations.words, notes=text.slanted + annotations.comments, lost=lost)

    drawings = _legible([*pictures, *annotations.stamps, *_outlines(objects, size)], size)
    if text.words:  # otherwise the whole page is read
        drawings = [box for box in drawings if visibility.has_contrast(box)]
    words.ocr_layer = _ocr_layer(invisible, text.words, drawings, visibility, size)
    is_blank = not marks and not text.noise and not shown and all(t.kind == raw.FPDF_PAGEOBJ_TEXT for t in objects)
    regions = [(box, False) for box in drawings]
    if text.noise:
        regions.append((_grown(union(text.noise), 2 * NEAR, size), True))

    turns = _usual_turns(shown) if covered < 0.5 else 0
    words, (width, height) = words.turned(turns), (height, width) if turns % 2 else size
    skew = _usual_skew(shown or invisible)
    laid_out, _ = words.laid_out(width, height, skew)
    is_scan = len(objects) == 1 and scale is not None and not (marks and laid_out)
    scale = scale if scale and is_scan else max(scale or 0, PIXELS_PER_POINT)
    scale = min(scale, LONGEST_EDGE / max(width, height, 1))
    strokes = sum(raw.FPDFPath_CountSegments(t.handle) for t in objects if t.kind == raw.FPDF_PAGEOBJ_PATH)
    return {
        "width": max(round(width * scale), 1),
        "height": max(round(height * scale), 1),
        "text": laid_out,
        "is_blank": is_blank,
        "is_illustrated": strokes > STROKES_A_LETTER * max(len(laid_out), 100) or covered >= ILLUSTRATED,
        "is_scan": is_scan,
        "has_noise": bool(text.noise or text.lost),
        "needs_whole_reading": not (is_blank or text.words) and bool(regions or not (words.words or text.lost)),
        "regions": [(turned_box(box, turns), keeps_text) for box, keeps_text in regions],
        "quarter_turns": turns,
        "skew": skew,
        "words_json": words.to_json(),
        "has_attachment": annotations.has_attachment,
    }


def _measure_pictures(
    objects: list[PageObject], size: Size, name: str, policy: MediaPolicy
) -> tuple[float, float | None]:
    """The share of the page under pictures, and the pixels per point of one that fills it."""
    page_area, covered, scale = max(size[0] * size[1], 1), 0.0, None
    across, down = ctypes.c_uint(), ctypes.c_uint()
    for page_object in objects:
        if page_object.kind == raw.FPDF_PAGEOBJ_IMAGE:
            raw.FPDFImageObj_GetImagePixelSize(page_object.handle, across, down)
            policy.check_pixels(max(across.value, 1), max(down.value, 1), f"a picture on {name}")
            a, b, c, d, _, _ = own_matrix(page_object.handle).multiply(page_object.to_page).get()
            covered += (points := abs(a * d - b * c)) / page_area
            if points > 0.9 * page_area:
                scale = math.sqrt(across.value * down.value / points)
    return covered, scale


def _outlines(objects: list[PageObject], size: Size) -> list[Box]:
    """Where filled curves stand close together, as letters do that were turned into shapes."""
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    shapes = []
    for page_object in objects:
        if page_object.kind == raw.FPDF_PAGEOBJ_PATH and (count := raw.FPDFPath_CountSegments(page_object.handle)) >= 4:
            raw.FPDFPath_GetDrawMode(page_object.handle, fill, stroke)
            box = bounds(page_object, size)
            longest = max((box[2] - box[0]) * size[0], (box[3] - box[1]) * size[1])
            # A rounded frame has few segments for its size. Bar codes and rules are rectangles.
            is_intricate = count >= OUTLINE_SEGMENTS or longest < 2 * ICON
            if fill.value and is_intricate and not _is_rectangles(page_object, count):
                shapes.append((box, count))
    return [_grown(box, NEAR, size) for box, count in _clusters(shapes, size) if count >= OUTLINE_SEGMENTS]


def _is_rectangles(path: PageObject, count: int) -> bool:
    segments = (raw.FPDFPath_GetPathSegment(path.handle, index) for index in range(min(count, 200)))
    kinds = Counter(map(raw.FPDFPathSegment_GetType, segments))
    return not kinds[raw.FPDF_SEGMENT_BEZIERTO] and kinds[raw.FPDF_SEGMENT_LINETO] <= 4 * kinds[raw.FPDF_SEGMENT_MOVETO]


def _clusters(boxes: list[tuple[Box, int]], size: Size) -> list[tuple[Box, int]]:
    """Boxes that are near each other as one, with the sum of their weights."""
    done: list[tuple[Box, int]] = []
    active: list[tuple[Box, int]] = []
    for box, weight in sorted(boxes, key=lambda entry: entry[0][1]):
        near = _grown(box, NEAR, size)
        done += [entry for entry in active if entry[0][3] < near[1]]
        active = [entry for entry in active if entry[0][3] >= near[1]]
        while touching := [entry for entry in active if area(intersection(entry[0], near))]:
            active = [entry for entry in active if entry not in touching]
            box, weight = union([box, *(other for other, _ in touching)]), weight + sum(w for _, w in touching)
            near = _grown(box, NEAR, size)
        active.append((box, weight))
    return done + active


def _legible(boxes: list[Box], size: Size) -> list[Box]:
    """Joined where they touch, as a scan can be stored in strips, and without icons and rules."""
    kept = []
    for box, _ in _clusters([(box, 1) for box in boxes if area(box)], size):
        shorter, longer = sorted(((box[2] - box[0]) * size[0], (box[3] - box[1]) * size[1]))
        if longer >= ICON and shorter >= THINNEST_LINE:
            kept.append(box)
    return kept if len(kept) <= MAX_REGIONS else [union(kept)]


def _grown(box: Box, points: float, size: Size) -> Box:
    left, top, right, bottom = (edge * length for edge, length in zip(box, size * 2, strict=True))
    return in_fractions((left - points, top - points, right + points, bottom + points), size)


def _ocr_layer(
    invisible: list[Glyph], shown: list[PlacedWord], drawings: list[Box], visibility: Visibility, size: Size
) -> list[PlacedWord]:
    """The invisible words that lie on something drawn. Any others are hidden text."""
    text = find_words(invisible if drawings else [], size)
    if len(text.noise) + len(text.lost) > len(text.words) or not text.words:
        return []
    drawn, written = BoxIndex((box, None) for box in drawings), BoxIndex((word.box, None) for word in shown)
    words = [word for word in text.words if drawn.covers(word.box, 0.5) and not written.covers(word.box, 0.4)]
    return [word for word in words if not shown or visibility.has_contrast(word.box)]


def _usual_skew(glyphs: list[Glyph]) -> float:
    """The slope of the lines, as in the text layer of a page that was scanned askew."""
    slopes = (math.remainder(glyph.angle, math.pi / 2) for glyph in glyphs)
    return statistics.median([slope for slope in slopes if abs(slope) <= SLANT] or [0.0])


def _usual_turns(glyphs: list[Glyph]) -> int:
    """The quarter turns that make the page upright, if nearly all of its text is drawn sideways."""
    turns = Counter(round(glyph.source.angle / (math.pi / 2), 1) % 4 for glyph in glyphs)
    return next((int(turn) for turn, count in turns.items() if count > 0.7 * len(glyphs) and turn % 1 == 0), 0)
