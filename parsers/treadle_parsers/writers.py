"""Writes history in a format, for chat templates that leave it out."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

from treadle_parsers.syntax import template
from treadle_parsers.syntax.template import Segment
from treadle_types.errors import RequestError
from treadle_types.events import ToolCall

if TYPE_CHECKING:
    from treadle_parsers.spec import Format


class HistoryCall(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> Mapping[str, Any] | str: ...


def filled(text: str, holes: Mapping[str, list[Segment]], **fields: object) -> list[Segment]:
    """A template with segments in its holes."""
    segments = []
    for at, part in enumerate(re.split(r"\{(" + "|".join(holes) + r")\}", text)):
        segments += holes[part] if at % 2 else template.write(part, **fields)
    return _joined(segments)


def turn(format: Format, text: str, calls: Sequence[HistoryCall], thought: str) -> list[Segment]:
    wanted = (bool(text) or not calls, bool(calls))
    layout = next(
        (layout for layout in format.turns if ("{text}" in layout, "{calls}" in layout) == wanted),
        next((layout for layout in format.turns if "{text}" in layout and "{calls}" in layout), "{text}\n{calls}"),
    )
    body = filled(layout, {"text": [Segment(text)], "calls": run_of_calls(format, calls)})
    return _joined((reasoning(format, thought) if thought else []) + body)


def reasoning(format: Format, text: str) -> list[Segment]:
    if not format.reasoning:
        return [Segment(text + "\n\n")]
    return filled(format.reasoning[0] + format.after_reasoning, {"text": [Segment(text)]})


def run_of_calls(format: Format, calls: Sequence[HistoryCall]) -> list[Segment]:
    if not calls:
        return []
    if not format.calls:
        raise RequestError(f"format {format.name!r} has no tool calls")
    style = format.calls[0]
    segments = template.write(style.before)
    for index, call in enumerate(calls):
        arguments = style.arguments.write(call.name, call.arguments, index)
        segments += template.write(style.between if index else "")
        numbered = format.call_id.endswith(":{index}") and re.search(r":([0-9]+)$", call.id)
        fields = {"name": call.name, "id": call.id, "index": numbered[1] if numbered else index, "ordinal": index + 1}
        segments += filled(style.call, {"arguments": arguments}, **fields)
    return _joined(segments + template.write(style.after))


def tool_list(format: Format, tools: Iterable[Mapping[str, Any]]) -> list[Segment]:
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = run_of_calls(format, [ToolCall("tool_name", {"argument_name": "value"})])
    return _joined(
        [
            Segment(f"You can call these tools, whose arguments follow a JSON Schema:\n\n{listing}\n\n"),
            Segment("To call a tool, reply in this form:\n"),
            *example,
        ]
    )


def _joined(segments: list[Segment]) -> list[Segment]:
    runs = groupby((segment for segment in segments if segment.text), lambda segment: segment.is_marker)
    return [Segment("".join(segment.text for segment in run), is_marker) for is_marker, run in runs]
