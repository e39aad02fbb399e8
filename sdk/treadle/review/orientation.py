"""Finds which way is up in a scan. A source's box is on the upright page, and a record does not say how that lies."""

from typing import Any, NoReturn

from treadle.cores.reading.readers import open_reader
from treadle_multimodal import Page, Picture, read_pages
from treadle_multimodal.document.boxes import area
from treadle_types.errors import ModelError

MAX_LOGO_SHARE = 0.1  # of a page


def may_be_turned(picture: Picture) -> bool:
    """A page whose words are in a text layer, apart from those of a logo or a stamp, is already drawn upright."""
    if not isinstance(picture, Page) or picture.needs_whole_reading:
        return True
    return sum(area(region.box) for region in picture.regions) > MAX_LOGO_SHARE


def find_quarter_turns(picture: Picture) -> int:
    """The turns anticlockwise that reading gave the picture. Raises `ModelError` if there is no PP-OCR reader."""
    if (load_reader := open_reader("auto", _refuse_model)) is None:
        raise ModelError("TREADLE_READER is none")
    return read_pages(picture.content.name, [picture], load_reader).pages[0].quarter_turns


def _refuse_model(*args: Any, **options: Any) -> NoReturn:
    raise ModelError("review loads no vision model")
