"""Reading a request's JSON member by member, so that whatever nobody reads is refused by name."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from treadle.concurrency.pacing import pace
from treadle.intake.messages import check_text
from treadle.intake.sampling import check_int
from treadle.server.http.errors import HttpError

T = TypeVar("T")

MAX_METADATA = 64 << 10  # characters

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """One object of a request. A null member is absent. `where` is the object's path, for errors."""

    def __init__(self, value: Any, where: str = "") -> None:
        pace()
        if not isinstance(value, dict):
            raise HttpError(400, f"{where} must be an object, not {value!r:.60}", param=where)
        self.where = where
        self.given: dict[str, Any] = {name: member for name, member in value.items() if member is not None}
        self._unread = dict.fromkeys(self.given)

    def raw(self, name: str) -> Any:
        """For a value that `treadle.intake` checks, or that may be of several types."""
        self._unread.pop(name, None)
        return self.given.get(name)

    def among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: self.raw(name) for name in self.given if name in names}

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is not None and not isinstance(value, kind):
            raise self.wrong(name, f"must be {_KINDS[kind]}, not {value!r:.60}")
        if isinstance(value, str):
            check_text(value, self.path(name))
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.wrong(name, "is required", "missing_required_parameter")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, bool)
        return default if value is None else value

    def count(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        value = self.raw(name)
        return None if value is None else check_int(self.path(name), value, least, most)

    def word(self, name: str, words: Collection[str], default: str | None = None) -> str:
        """One of `words`. It is required unless there is a default."""
        value = self.need(name, str) if default is None else self.get(name, str)
        if value is not None and value not in words:
            raise self.wrong(name, f"must be one of {', '.join(words)}, not {value!r:.60}", "unsupported_value")
        return value or default or ""

    def inner(self, name: str) -> Fields:
        """An object, which is empty if it is absent."""
        return Fields(self.get(name, dict) or {}, self.path(name))

    def each(self, name: str) -> Iterator[Fields]:
        """The objects of a list, which is empty if it is absent."""
        return (Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(self.get(name, list) or ()))

    def only(self, name: str, *usual: Any) -> None:
        """Accept a member only with a value that says what happens anyway."""
        if (value := self.raw(name)) is not None and value not in usual:
            raise self.unsupported(name)

    def finish(self, without_effect: Collection[str] = ()) -> None:
        for name in self._unread:
            if name not in without_effect:
                raise self.unsupported(name)

    def path(self, name: str) -> str:
        return f"{self.where}.{name:.100}".removeprefix(".")

    def wrong(self, name: str, complaint: str, code: str | None = None) -> HttpError:
        return HttpError(400, f"{self.path(name)} {complaint}", code, self.path(name))

    def unsupported(self, name: str) -> HttpError:
        shown = name if name.isprintable() else ascii(name)
        return self.wrong(shown, "is not supported; leave it out", "unsupported_parameter")


def read_metadata(fields: Fields) -> dict[str, str]:
    """OpenAI's `metadata`, where it is stored and given back."""
    members = fields.inner("metadata")
    metadata = {name: members.need(name, str) for name in members.given}
    if sum(len(name) + len(text) for name, text in metadata.items()) > MAX_METADATA:
        raise fields.wrong("metadata", f"is longer than the limit of {MAX_METADATA:,} characters")
    return metadata
