"""A value found in a text."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Printed(Generic[T]):
    """The characters `text` at `document[start:end]`, and their likeliest reading."""

    start: int
    end: int
    text: str
    value: T
    doubt: str = ""
    """Why a person should look, if another reading is possible."""
    alternatives: tuple[T, ...] = ()
    """The other readings, likeliest first."""
