"""Finds a format by its name."""

from functools import cache
from importlib.metadata import entry_points

from treadle_parsers.formats import FORMATS, VARIANTS
from treadle_parsers.spec import Format
from treadle_types.errors import RequestError

ENTRY_POINTS = "treadle.formats"


@cache
def all_formats() -> tuple[Format, ...]:
    """Returns the formats of installed plugins, which take precedence, and then the built-in ones."""
    added = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            format = entry.load()
        except Exception as error:
            raise RequestError(f"the {ENTRY_POINTS} entry point {entry.name!r} failed to load: {error}") from error
        if not isinstance(format, Format):
            raise RequestError(f"the {ENTRY_POINTS} entry point {entry.name!r} is not a treadle_parsers.Format")
        added.append(format)
    return (*added, *FORMATS)


def get_format(name: str | Format) -> Format:
    """Returns the format with this name or alias. Raises `RequestError` if there is none."""
    if isinstance(name, Format):
        return name
    for format in (*all_formats(), *VARIANTS):
        if name == format.name or name in format.aliases:
            return format
    if name == "hf":
        raise RequestError("'hf' stands for a checkpoint's response_template: pass that to treadle_parsers.detect")
    known = ", ".join(sorted(f.name for f in all_formats()))
    raise RequestError(f"unknown format {name!r:.60}; the formats are {known}")
