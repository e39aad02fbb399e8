"""The final validation of a model's JSON. Each ValueError is worded so that the model can correct its answer."""

import json
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from treadle_engine import GrammarLimits
from treadle_types.errors import SchemaError


def schema_text(schema: Mapping[str, Any] | bool) -> str:
    """A schema as JSON text. Raises `SchemaError` if it is not JSON data."""
    try:
        text = json.dumps(schema if isinstance(schema, bool) else dict(schema), ensure_ascii=False, allow_nan=False)
        text.encode()
    except RecursionError:
        raise SchemaError("the schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the schema is not JSON data: {error}") from None
    return text


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_json(text: str) -> Any:
    """Stricter than `json.loads`, which would keep the last of two equal keys and make 1e999 infinite."""
    try:
        return json.loads(
            text, object_pairs_hook=_object_without_duplicates, parse_float=_finite, parse_constant=_finite
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


@lru_cache(maxsize=640)  # more than one request's tools, or each turn would compile them all again
def json_reader(schema: str) -> Callable[[str], Any]:
    """A function that parses JSON text and validates it against the schema, raising ValueError."""
    from treadle_engine import schema_validator

    find_error = schema_validator(schema, GrammarLimits())

    def read(text: str) -> Any:
        value = read_json(text)
        if message := find_error(value):
            raise ValueError(message)
        return value

    return read


def _object_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key!r} appears twice")
        value[key] = item
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number
