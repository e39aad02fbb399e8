"""The files that a command is given, checked before any model is loaded."""

import hashlib
import json
import mimetypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import treadle_multimodal
from treadle.validation import read_json
from treadle_types.errors import SchemaError
from treadle_types.media import Image, Media

# Any JSON object is a valid schema, but one with none of these says nothing about the answer.
SHAPING = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "required"}


@dataclass(frozen=True, slots=True)
class InputFile:
    media: Media
    sha256: str

    @property
    def is_picture(self) -> bool:
        return isinstance(self.media, Image)


def inspect(name: str, detail: Literal["auto", "low", "high"]) -> InputFile:
    """Raises `MediaError` for a file that is neither a picture nor text."""
    path = Path(name)
    content = treadle_multimodal.fetch(path)
    # A failed download leaves an error page under a picture's name; a model would invent values for it.
    named_as_picture = (mimetypes.guess_type(path.name)[0] or "").startswith("image/") and path.suffix != ".svg"
    is_text = isinstance(treadle_multimodal.load(Image(content) if named_as_picture else Media(content)), str)
    source = path if path.is_file() else content  # a pipe can be read only once
    media = Media(source) if is_text else Image(source, detail=detail)
    return InputFile(media, hashlib.sha256(content.data).hexdigest())


def read_schema(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        schema = read_json(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SchemaError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SchemaError(f"cannot read {path}: it is not text in UTF-8") from None
    except ValueError as error:
        raise SchemaError(f"cannot read {path}: {error}") from None
    if not isinstance(schema, dict) or not SHAPING & schema.keys():
        raise SchemaError(f'{path} is not a JSON Schema, which looks like {{"type": "object", "properties": {{...}}}}')
    return schema
