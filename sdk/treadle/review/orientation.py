"""Finds which way is up in a scan. A source's box is on the upright page, and a record does not say how that lies."""

from dataclasses import dataclass
from typing import Any, NoReturn

import PIL.Image

from treadle.cores.reading.readers import open_reader
from treadle_multimodal import Page, PageReader, Picture, Recognition, read_pages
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
    recognitions: list[Recognition] = []
    [page] = read_pages(picture.content.name, [picture], lambda: _Recorder(load_reader(), recognitions)).pages
    # As in `read_pages`, the reader says which way is up if it found more words than the text layer has.
    layer_count = len(picture.words().words) if isinstance(picture, Page) else 0
    if not recognitions or len(page.words) <= 2 * layer_count:
        return 0
    return max(recognitions, key=lambda recognition: len(recognition.words)).quarter_turns % 4


def _refuse_model(*args: Any, **options: Any) -> NoReturn:
    raise ModelError("review loads no vision model")


@dataclass(frozen=True)
class _Recorder:
    """A reader that keeps what another one recognizes."""

    reader: PageReader
    recognitions: list[Recognition]
    identity: str = ""

    def recognize(self, picture: PIL.Image.Image) -> Recognition:
        self.recognitions.append(self.reader.recognize(picture))
        return self.recognitions[-1]

    def close(self) -> None:
        """The reader is shared by the whole process."""
