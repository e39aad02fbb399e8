"""How a model is told to spell each `format` of JSON Schema."""

from typing import Any

_OFFSET = "followed by Z or an offset +hh:mm"
_EMAIL = "<name>@<domain>"
_HOSTNAME = "<label>.<label> with no scheme or path"
_URI = "<scheme>://<host>/<path> with no spaces"
_URI_REFERENCE = "<scheme>://<host>/<path> or a relative path with no spaces"

# Patterns and not samples, because small models copy a sample into their answer.
SPELLINGS = {
    "date": "YYYY-MM-DD",
    "time": f"hh:mm:ss (24-hour) {_OFFSET}",
    "date-time": f"YYYY-MM-DDThh:mm:ss {_OFFSET}",
    "time-local": "hh:mm:ss (24-hour)",
    "date-time-local": "YYYY-MM-DDThh:mm:ss",
    "duration": "P<n>Y<n>M<n>DT<n>H<n>M<n>S without the unused parts",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": "<n>.<n>.<n>.<n>",
    "ipv6": "groups of hex digits joined by colons",
    "uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri": _URI,
    "iri-reference": _URI_REFERENCE,
    "uri-template": "a URI with each {variable} in braces",
    "uuid": "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx in hex digits",
    "json-pointer": "/<key>/<key>",
    "relative-json-pointer": "<levels up>/<key>/<key>",
}

_DATA_KEYWORDS = {"const", "enum", "default", "examples"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}


def spelled(format: str) -> str:
    """A format's name, with its spelling if a grammar enforces one."""
    return f"{format} as {SPELLINGS[format]}" if format in SPELLINGS else format


def spellings_in(schema: Any) -> list[str]:
    """Each enforced format that a schema uses at any depth, once, with its spelling."""
    found, pending = set(), [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            for keyword, value in part.items():
                if keyword == "format" and isinstance(value, str):
                    found.add(value)
                elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                    pending += value.values()
                elif keyword not in _DATA_KEYWORDS:
                    pending.append(value)
    return [spelled(format) for format in SPELLINGS if format in found]
