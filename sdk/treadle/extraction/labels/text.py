"""The text of a file of labels."""

from pathlib import Path

from treadle_multimodal.document.text import decode_text
from treadle_types.errors import MediaError, RequestError


def read_text(path: Path) -> str:
    """Decodes the file, and raises `RequestError` if that cannot be done."""
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except MediaError:
        raise RequestError(f"{path} is not text; save it as UTF-8") from None
