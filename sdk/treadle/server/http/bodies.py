"""Parses JSON bodies under the server's limits."""

import asyncio
import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from treadle.concurrency.pacing import pace
from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings

# A parsed value costs some 30 times its text, so a body of `[],[],...` under the size limit could fill the memory.
MAX_PUNCTUATION = 4_000_000
SCAN_BYTES = 1 << 20

# `json.loads` holds the GIL to the end, and every stream with it. So in a body of more values than this, it gets only
# the lists and objects that fit in a window, and Python walks through the larger ones.
QUICK_VALUES = 100_000
WINDOW = 2048  # characters

# A full garbage collection holds the GIL while it walks every list of such a body. So while one is held, they come only
# after this many collections of the middle generation, which is more than the largest body causes.
RARE_FULL_COLLECTIONS = 1000

_usual_thresholds: list[tuple[int, int, int]] = []  # an entry for each such body
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\n\r]")


def count_punctuation(data: bytearray) -> int:
    """The commas and opening brackets, which bound the number of values. Other threads run in between the pieces."""
    pieces = (data[start : start + SCAN_BYTES] for start in range(0, len(data), SCAN_BYTES))
    return sum(len(piece) - len(piece.translate(None, b",[{")) for piece in pieces)


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """For as long as a body of more than `QUICK_VALUES` is held. Only the event loop's thread may use it."""
    _usual_thresholds.append(_usual_thresholds[0] if _usual_thresholds else gc.get_threshold())
    gc.set_threshold(*_usual_thresholds[0][:2], RARE_FULL_COLLECTIONS)
    try:
        yield
    finally:
        asyncio.get_running_loop().call_soon(_resume_full_collections)  # an error's traceback still holds the body


def _resume_full_collections() -> None:
    usual = _usual_thresholds.pop()
    if not _usual_thresholds:
        gc.set_threshold(*usual)


def parse_json(data: bytearray, settings: ServerSettings, punctuation: int | None = None) -> dict[str, Any]:
    """Parse a body as a JSON object, or raise `HttpError`. Empties `data`, so that a large body is not held twice."""
    punctuation = count_punctuation(data) if punctuation is None else punctuation
    if punctuation > MAX_PUNCTUATION:
        raise HttpError(413, f"the body has more than the limit of {MAX_PUNCTUATION:,} values", "request_too_large")
    too_deep = f"the body is nested deeper than the limit of {settings.max_nesting} levels"
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        data.clear()
        body = (_parse_by_windows if punctuation > QUICK_VALUES else json.loads)(text)
    except RecursionError:
        raise HttpError(400, too_deep) from None
    except ValueError as error:
        raise HttpError(400, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "the body must be a JSON object")
    if punctuation > settings.max_nesting and _is_deeper_than(body, settings.max_nesting):
        raise HttpError(400, too_deep)
    return body


def _parse_by_windows(text: str) -> Any:
    """Parse as `json.loads` does, in small steps that let other threads run."""
    value, end = _parse_value(text, _skip_space(text, 0))
    if (end := _skip_space(text, end)) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _parse_value(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    pace()
    if not text.startswith(("[", "{"), start):
        return _DECODER.raw_decode(text, start)
    with suppress(ValueError):
        value, size = _DECODER.raw_decode(text[start : start + WINDOW])
        return value, start + size
    is_list, position = text[start] == "[", _skip_space(text, start + 1)
    members: Any = [] if is_list else {}
    next_window = position
    while not text.startswith("]" if is_list else "}", position):
        position = _skip_delimiter(",", text, position) if members else position
        items: list[Any] = []
        if is_list and position >= next_window:  # a window that fails is not tried again for each of its members
            next_window = position + WINDOW
            items, position = _parse_list_window(text, position)
        if items:
            members += items
            next_window = position
        elif is_list:
            value, position = _parse_value(text, position)
            members.append(value)
        elif text.startswith('"', position):
            name, position = _DECODER.raw_decode(text, position)
            members[name], position = _parse_value(text, _skip_delimiter(":", text, _skip_space(text, position)))
        else:
            raise json.JSONDecodeError("Expecting property name enclosed in double quotes", text, position)
        position = _skip_space(text, position)
    return members, position + 1


def _parse_list_window(text: str, start: int) -> tuple[list[Any], int]:
    """The members of a list that fit in a window, and where they end. There are none if the cut falls inside one."""
    pace(check_now=True)
    closer = {"{": "}", "[": "]", '"': '"'}.get(text[start : start + 1], "")
    if (cut := text.rfind(f"{closer},", start, start + WINDOW)) > start:
        with suppress(ValueError):
            return json.loads(f"[{text[start : cut + len(closer)]}]"), cut + len(closer)
    return [], start


def _skip_delimiter(delimiter: str, text: str, position: int) -> int:
    if not text.startswith(delimiter, position):
        raise json.JSONDecodeError(f"Expecting {delimiter!r} delimiter", text, position)
    return _skip_space(text, position + 1)


def _skip_space(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else len(text)


def _is_deeper_than(body: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        children: list[Any] = []
        for node in level:
            pace()
            for child in node.values() if type(node) is dict else node:
                pace()
                if type(child) is dict or type(child) is list:
                    children.append(child)
        if not (level := children):
            return False
    return True
