"""What a PDF page draws and where, and its pixels with some of that left out."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
import pypdfium2.raw as raw
from numpy.typing import NDArray

from treadle_multimodal.document.boxes import Box, in_fractions

RENDER_FLAGS = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER


class PageObject(NamedTuple):
    """A page object: some text, a path, a picture or a shading."""

    handle: Any
    kind: int
    to_page: Any  # the matrix from the group that holds it to the page, as `display_matrix` gives that


def address(handle: Any) -> int:
    """Identifies an object, since PDFium's handles are new Python objects each time."""
    return ctypes.addressof(handle.contents) if handle else 0


def display_matrix(page: Any) -> Any:
    """From PDF's coordinates to points from the top left of the page as it is shown: cropped and rotated."""
    box = raw.FS_RECTF()
    raw.FPDF_GetPageBoundingBox(page, box)
    return pypdfium2.PdfMatrix(
        *{
            0: (1, 0, 0, -1, -box.left, box.top),
            90: (0, 1, 1, 0, -box.bottom, -box.left),
            180: (-1, 0, 0, 1, box.right, -box.bottom),
            270: (0, -1, -1, 0, box.top, box.right),
        }[page.get_rotation()]
    )


def drawn_objects(page: Any) -> list[PageObject]:
    """In the order of drawing, with groups opened."""

    def walk(handles: Iterable[Any], to_page: Any) -> Iterator[PageObject]:
        for handle in handles:
            if (kind := raw.FPDFPageObj_GetType(handle)) == raw.FPDF_PAGEOBJ_FORM:
                inside = (raw.FPDFFormObj_GetObject(handle, i) for i in range(raw.FPDFFormObj_CountObjects(handle)))
                yield from walk(inside, own_matrix(handle).multiply(to_page))
            else:
                yield PageObject(handle, kind, to_page)

    handles = (raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page)))
    return list(walk(handles, display_matrix(page)))


def own_matrix(handle: Any) -> Any:
    matrix = raw.FS_MATRIX()
    raw.FPDFPageObj_GetMatrix(handle, matrix)
    return pypdfium2.PdfMatrix.from_raw(matrix)


def bounds(page_object: PageObject, size: tuple[float, float]) -> Box:
    edges = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(page_object.handle, *edges)
    return in_fractions(page_object.to_page.on_rect(*(edge.value for edge in edges)), size)


@contextlib.contextmanager
def left_out(page_objects: list[PageObject]) -> Iterator[None]:
    for page_object in page_objects:
        raw.FPDFPageObj_SetIsActive(page_object.handle, False)
    try:
        yield
    finally:
        for page_object in page_objects:
            raw.FPDFPageObj_SetIsActive(page_object.handle, True)


def render(page: Any, size: tuple[int, int], region: Box | None = None) -> NDArray[np.uint8]:
    """The page in RGB, or a region of it without the form's fields."""
    # Not `page.render`, whose rounding of the size would resample a scan.
    with contextlib.closing(pypdfium2.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR, rev_byteorder=True)) as sheet:
        sheet.fill_rect((255, 255, 255, 255), 0, 0, *size)
        if region is None:
            place = sheet, page, 0, 0, *size, 0, RENDER_FLAGS
            raw.FPDF_RenderPageBitmap(*place)
            if page.formenv:
                raw.FPDF_FFLDraw(page.formenv, *place)
        else:
            left, top, right, bottom = region
            across, down = size[0] / (right - left), size[1] / (bottom - top)
            whole_page = round(-left * across), round(-top * down), round(across), round(down)
            raw.FPDF_RenderPageBitmap(sheet, page, *whole_page, 0, RENDER_FLAGS)
        pixels: NDArray[np.uint8] = sheet.to_numpy().copy()
    return pixels
