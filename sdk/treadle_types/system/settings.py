"""Limits that the environment may change. Each is read when it is used."""

import math
import os
from contextlib import suppress
from typing import TypeVar

from treadle_types.errors import RequestError

Number = TypeVar("Number", int, float)


def setting(variable: str, default: Number) -> Number:
    """Read a positive number from a variable. Raises `RequestError` if it holds anything else."""
    text = os.environ.get(variable)
    with suppress(ValueError):
        if 0 < (value := type(default)(text or default)) < math.inf:
            return value
    kind = "whole number" if isinstance(default, int) else "number"
    raise RequestError(f"{variable} must be a {kind} above 0, not {text!r}")


def max_choices() -> int:
    return setting("TREADLE_MAX_CHOICES", 128)


def max_stops() -> int:
    return setting("TREADLE_MAX_STOPS", 64)


def max_tools() -> int:
    return setting("TREADLE_MAX_TOOLS", 512)
