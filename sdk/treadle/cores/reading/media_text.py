"""A request to read one media item, and its result. Both pass between the remote SDK and the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from treadle.cores.speech import Segment
from treadle_multimodal.document.contents import Contents
from treadle_types.media import Media


@dataclass(frozen=True, slots=True)
class ReadRequest:
    item: Media
    cache_scope: str = ""  # requests share remembered results only within one scope


@dataclass(frozen=True)
class MediaText:
    """The words in one media item."""

    name: str
    # "picture" is a file of a single picture, and "pages" any other document with pages or pictures to look at.
    kind: Literal["text", "pages", "picture", "audio", "video"]
    contents: Contents | None = None  # of text, pages or a picture
    segments: Sequence[Segment] | None = None  # of a recording or soundtrack; None without a transcriber or sound
    notices: Sequence[str] = ()  # all of them, with those of `contents`
