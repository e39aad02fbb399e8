"""The media items that callers put in a prompt. Nothing here does I/O."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from treadle_types.errors import RequestError

Detail = Literal["auto", "low", "high"]


class UntrustedSource(str):
    """A URL or path from a message dictionary, which may be anyone's JSON.

    It reaches local files and private addresses only where a `MediaPolicy` allows them explicitly.
    """


class TrustedSource(str):
    """The URL of one of the program's own `Media`, as written into `Reply.messages`. JSON makes it a plain string."""


@dataclass(frozen=True, eq=False)
class Media:
    """A file whose type is detected from its content when a call reads it.

    Args:
        source: A path; an http(s), file or data URL; bytes; a file object, read from its start; or an object in memory.
        id: Your own name for the content. While the model remembers it, `source` may be None.
        max_tokens: The most that the item may take of the prompt. Pictures shrink to fit, and words are never cut.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    source: Any
    _: KW_ONLY
    id: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.id is not None and not (isinstance(self.id, str) and self.id):
            raise RequestError(f"a media item's id must be a string that is not empty, not {self.id!r:.60}")
        _check_count("max_tokens", self.max_tokens)
        if (detail := getattr(self, "detail", "auto")) not in ("auto", "low", "high"):
            raise RequestError(f"detail must be 'auto', 'low' or 'high', not {detail!r:.60}")


@dataclass(frozen=True, eq=False)
class Image(Media):
    """A picture.

    Args:
        source: A path, URL, bytes, file object, PIL image or array.
        detail: "high" is the model's own layout, "auto" stretches a small picture less, and "low" takes the fewest
            tokens.
        id: As for `Media`.
        max_tokens: As for `Media`.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    _: KW_ONLY
    detail: Detail = "auto"


@dataclass(frozen=True, eq=False)
class Document(Media):
    """A PDF, a scan, an office file, a mail, a zip archive or a text file.

    Args:
        source: A path, URL, bytes or file object.
        pages: Those to read, counted from 1: a number, several, or text such as "1-3,7,10-". By default all.
            Of a mail or an archive, they are those of each file in it.
        detail: As for `Image`. At "auto", a long document is shown in less detail, or by its text alone.
        password: Opens a locked PDF, office file or archive, and any such file inside it.
        encoding: That of a text file, such as "cp1252". By default it is detected.
        attachment: The one file to read from a mail, an archive or a PDF, as `PageText.attachment` names it.
        id: As for `Media`.
        max_tokens: As for `Media`.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    _: KW_ONLY
    pages: int | str | Iterable[int] | None = None
    detail: Detail = "auto"
    password: str | None = field(default=None, repr=False)
    encoding: str | None = None
    attachment: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.password is not None and not (isinstance(self.password, str) and "\0" not in self.password):
            raise RequestError("password must be a string with no null character")
        if self.attachment is not None and not (isinstance(self.attachment, str) and self.attachment):
            raise RequestError(f"attachment must be the name of a file, not {self.attachment!r:.60}")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.pages is not None:
            object.__setattr__(self, "pages", _page_ranges(self.pages))


@dataclass(frozen=True, eq=False)
class Audio(Media):
    """A recording.

    Args:
        source: A path, URL, bytes or file object; or samples, as an array or an `(array, rate)` pair.
        channels: A name for each channel. The channels are then transcribed separately.
        language: The spoken language, as a code or a name. By default it is detected.
        rate: The sample rate of samples in memory. By default 16,000.
        id: As for `Media`.
        max_tokens: As for `Media`.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    _: KW_ONLY
    channels: Sequence[str] | None = None
    language: str | None = None
    rate: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("rate", self.rate)
        _check_audio_options(self)


@dataclass(frozen=True, eq=False)
class Video(Media):
    """A video or an animated picture.

    With neither `fps` nor `frames`, the model's own rate is used, thinned to fit the context.

    Args:
        source: A path, URL, bytes or file object; or frames, as a list of pictures or an array of `[frames, height,
            width, 3]`.
        fps: How many frames to take for each second.
        frames: How many frames to take, evenly from the first to the last. With `fps`, the most to take.
        detail: As for `Image`.
        distinct: Whether to drop each frame that looks like the last one kept.
        sound: Whether to use the soundtrack.
        channels: As for `Audio`, for the soundtrack.
        language: As for `Audio`, for the soundtrack.
        id: As for `Media`.
        max_tokens: As for `Media`.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    _: KW_ONLY
    fps: float | None = None
    frames: int | None = None
    detail: Detail = "auto"
    distinct: bool = False
    sound: bool = True
    channels: Sequence[str] | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("frames", self.frames)
        _check_audio_options(self)
        is_number = isinstance(self.fps, Real) and not isinstance(self.fps, bool)
        if self.fps is not None and not (is_number and 0 < self.fps < 2**31):
            raise RequestError(f"fps must be a number above 0, not {self.fps!r:.60}")
        for name in ("distinct", "sound"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.60}")


@dataclass(frozen=True, eq=False)
class Embedding(Media):
    """The output of the model's vision encoder for a picture, given in the picture's place.

    Args:
        source: An array or tensor of `[tokens, width]`, or a .npy file of one.
        size: The picture's width and height, for a model that lays out its tokens by the picture's shape.
        detail: As for `Image`.
        id: As for `Media`.
        max_tokens: As for `Media`.

    Raises:
        RequestError: A keyword's value is not valid.
    """

    _: KW_ONLY
    size: Sequence[int] | None = None
    detail: Detail = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (size := self.size) is not None:
            if not (isinstance(size, list | tuple) and len(size) == 2 and all(map(_is_count, size))):
                raise RequestError(f"size must be a width and a height, not {size!r:.60}")
            object.__setattr__(self, "size", tuple(map(int, size)))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) < 2**31


def _check_count(name: str, value: Any) -> None:
    if value is not None and not _is_count(value):
        raise RequestError(f"{name} must be a whole number above 0, not {value!r:.60}")


def check_encoding(encoding: Any) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError):
        raise RequestError(f"encoding must name a text encoding, such as cp1252, not {encoding!r:.60}") from None


def _check_audio_options(item: Audio | Video) -> None:
    if item.language is not None and not isinstance(item.language, str):
        raise RequestError(f"language must be a string such as 'en', not {item.language!r:.60}")
    if (names := item.channels) is not None:
        if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) and n for n in names)):
            raise RequestError(f"channels must be a list with a name for each channel, not {names!r:.60}")
        object.__setattr__(item, "channels", tuple(names))


def _page_ranges(pages: Any) -> str:
    """Any way of giving pages, as text."""
    if isinstance(pages, range) and pages.step == 1 and pages:
        text = f"{pages[0]}-{pages[-1]}"
    elif isinstance(pages, str):
        text = re.sub(r"\s*([,-])\s*", r"\1", pages.strip().replace("–", "-"))
    else:
        numbers = list(pages) if isinstance(pages, Iterable) else [pages]
        text = ",".join(map(str, numbers)) if all(map(_is_count, numbers)) else ""
    for piece in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,9})(?:-([1-9][0-9]{0,9})?)?", piece)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise RequestError(f"pages count from 1, as in 2, [1, 3] or '1-3,7,10-', and cannot be {pages!r:.60}")
    return text
