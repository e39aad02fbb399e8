"""Media as callers name it. Nothing here does I/O."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from treadle_types.errors import RequestError


@dataclass(frozen=True, eq=False)
class Media:
    """A path, URL, bytes, file object or in-memory object, typed by its content when it is used."""

    source: Any


@dataclass(frozen=True, eq=False)
class Image(Media):
    """A picture. `detail` trades prompt tokens for legibility."""

    _: KW_ONLY
    detail: Literal["auto", "low", "high"] = "auto"

    def __post_init__(self) -> None:
        if self.detail not in ("auto", "low", "high"):
            raise RequestError(f"detail must be 'auto', 'low' or 'high', not {self.detail!r}")
