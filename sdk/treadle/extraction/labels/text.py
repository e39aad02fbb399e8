"""The text of a file of labels."""

import io
from pathlib import Path

from charset_normalizer import from_bytes

from treadle_types.errors import RequestError


def read_text(path: Path) -> str:
    """Decodes the file, with every kind of line end as "\\n"."""
    try:
        decoded = from_bytes(path.read_bytes()).best()
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    if decoded is None:
        raise RequestError(f"{path} is not text")
    return io.StringIO(str(decoded), newline=None).read()
