"""Detects a checkpoint's format from its templates."""

import warnings
from collections.abc import Mapping
from typing import Any

from treadle_parsers.reading.parser import parse
from treadle_parsers.registry import all_formats
from treadle_parsers.response_template import from_response_template
from treadle_parsers.spec import Format
from treadle_types.events import ToolCall

_PROBE_CALL = ToolCall("probe", {"text": "a b", "count": 2}, "0")
_PROBE_TOOLS = [
    {"name": "probe", "parameters": {"properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}}
]


def detect(template_text: str | None, response_template: Mapping[str, Any] | None = None) -> Format | None:
    """Detects the format from a chat template, or from transformers' `response_template`. Returns None if unknown.

    Where the two differ the response template wins. One that no format can express is passed over with a warning.
    """
    hinted = next((format for format in all_formats() if _matches_hints(format, template_text or "")), None)
    if not response_template:
        return hinted
    try:
        described = from_response_template(response_template)
        # A named format also knows the model's own whitespace and call ids, so it is better where it agrees.
        return hinted if hinted and _can_parse(hinted, described) else described
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        warnings.warn(f"the checkpoint's response_template is not used; it has {error}", stacklevel=2)
        return hinted


def _matches_hints(format: Format, template_text: str) -> bool:
    return any(
        all(text[1:] not in template_text if text.startswith("!") else text in template_text for text in hint)
        for hint in format.hints
    )


def _can_parse(format: Format, other: Format) -> bool:
    """Whether one format reads what another writes."""
    thought, calls = "hm" if other.reasoning else "", [_PROBE_CALL] if other.calls else []
    for text, written_calls in (("", calls), ("yes", [])):
        sample = "".join(segment.text for segment in other.write_turn(text, written_calls, thought))
        result = parse(format, sample, _PROBE_TOOLS)
        if (result.reasoning, result.content, result.tool_calls) != (thought, text, written_calls):
            return False
    return True
