"""`--schema`: a JSON Schema's file, or a Python type."""

import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from treadle.structured.validation import read_json
from treadle_types.errors import SchemaError

# Any JSON object is a valid schema, but one with none of these says nothing about the answer.
STRUCTURE_KEYWORDS = set("type properties items prefixItems enum const $ref allOf anyOf oneOf required".split())


def load_schema(name: str) -> Any:
    """Read a JSON Schema's file as a dict, or import the type that `module:Class` names."""
    if os.path.lexists(name) or not re.fullmatch(r"[\w.]+:[\w.]+", name):
        return _read_schema(Path(name))
    if (folder := str(Path.cwd())) not in sys.path:  # as `python -m` would have it
        sys.path.append(folder)
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":"))
    except Exception as error:  # importing runs the user's own code
        raise SchemaError(f"cannot import {name}: {type(error).__name__}: {error}") from None


def json_schema_of(schema: Any) -> Any:
    if isinstance(schema, dict):
        return schema
    from treadle.structured.typed import typed  # loads pydantic

    return typed(schema).schema


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        schema = read_json(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SchemaError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SchemaError(f"cannot read {path}: it is not text in UTF-8") from None
    except ValueError as error:
        raise SchemaError(f"cannot read {path}: {error}") from None
    if not isinstance(schema, dict) or not STRUCTURE_KEYWORDS & schema.keys():
        raise SchemaError(f'{path} is not a JSON Schema, which looks like {{"type": "object", "properties": {{...}}}}')
    return schema
