"""A format as data. The parser, the grammar and the writers are all derived from it."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Protocol

from treadle_parsers.encodings.base import Encoding
from treadle_parsers.syntax import template
from treadle_parsers.syntax.template import Segment, fill, merge_segments, split_at
from treadle_types.errors import RequestError
from treadle_types.events import ToolCall

_MARKER = re.compile(r"\]<\]\w+\[>\[|<[^<>\s{}]+>|\[/?[A-Z_]+\]|｜\w+｜")


class HistoryCall(Protocol):
    """A tool call from earlier in the conversation."""

    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> Mapping[str, Any] | str: ...


@dataclass(frozen=True)
class Calls:
    """One way to write a run of calls: `block` holds them all, and each is a `call` around its `arguments`."""

    call: str
    arguments: Encoding
    _: KW_ONLY
    block: str = "{calls}"
    between: str = ""
    parallel: bool = True  # False where a turn holds one call at most
    bare: bool = False  # no marker opens the calls, so they count only when they are the whole answer

    def __post_init__(self) -> None:
        if "{arguments}" not in self.call or "{calls}" not in self.block:
            raise RequestError("a format's call must hold {arguments}, and its block {calls}")
        if not self.bare and not self.opener.strip():
            raise RequestError("a format's calls must start with a marker, or be declared bare")

    @cached_property
    def before(self) -> str:
        return split_at(self.block, "calls")[0]

    @cached_property
    def after(self) -> str:
        return split_at(self.block, "calls")[1]

    @cached_property
    def head(self) -> str:
        return split_at(self.call, "arguments")[0]

    @cached_property
    def tail(self) -> str:
        return split_at(self.call, "arguments")[1]

    @cached_property
    def opener(self) -> str:
        """The template that marks the start of the calls."""
        return self.before if self.before.strip() else self.head


@dataclass(frozen=True)
class Format:
    """How a family of models writes reasoning, content and calls. docs/formats.md describes the notation.

    Where a field lists several templates, all are read, and the first that fits is written.
    """

    name: str
    calls: tuple[Calls, ...] = ()
    _: KW_ONLY
    reasoning: tuple[str, ...] = ()  # each holds {text}
    after_reasoning: str = ""
    turns: tuple[str, ...] = ("{text}", "{text}{calls}", "{calls}")  # what may follow the reasoning
    ignored: tuple[str, ...] = ()  # markers that end a piece of content and say nothing more
    also_reads: tuple[Calls, ...] = ()  # understood, but neither written nor allowed by the grammar
    result: str = "<tool_response>\n{text}\n</tool_response>"
    call_id: str = ""  # the shape that the chat template demands, from {name}, {index} and {nine} random characters
    aliases: tuple[str, ...] = ()
    hints: tuple[tuple[str, ...], ...] = ()  # a chat template has all the texts of one hint, and none marked "!"

    def __post_init__(self) -> None:
        if not all(
            split_at(block, "text")[0].strip() and split_at(block, "text")[1].strip() for block in self.reasoning
        ):
            raise RequestError(f"format {self.name!r}: reasoning must be {{text}} between two markers")
        if not any("{text}" in turn and "{calls}" not in turn for turn in self.turns):
            raise RequestError(f"format {self.name!r}: one of the turns must hold {{text}} and no {{calls}}")

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The tags in the format's own text, any of which a tokenizer may hold as one token."""
        texts = [*self.reasoning, self.after_reasoning, *self.turns, *self.ignored, self.result]
        for calls in (*self.calls, *self.also_reads):
            texts += [calls.block, calls.call, calls.between, *calls.arguments.templates()]
        return tuple(dict.fromkeys(marker for text in texts for marker in _MARKER.findall(text)))

    @property
    def reasoning_opener(self) -> str:
        """The text that opens reasoning. It is empty if the format has none."""
        return template.plain_text(split_at(self.reasoning[0], "text")[0]).strip() if self.reasoning else ""

    @property
    def reasoning_closer(self) -> str:
        """The text that ends reasoning, which is what a thinking budget forces."""
        return template.plain_text(split_at(self.reasoning[0], "text")[1]).strip() if self.reasoning else ""

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a prompt ends by opening a reasoning block."""
        openers = tuple(template.plain_text(split_at(block, "text")[0]).strip() for block in self.reasoning)
        return prompt.rstrip().endswith(openers)

    def new_call_id(self, name: str, index: int) -> str:
        """An id for the conversation's call number `index`, counted from 0."""
        if not self.call_id:
            return "call_" + secrets.token_hex(12)
        return self.call_id.format(name=name, index=index, nine=secrets.token_hex(5)[:9])

    def fit_call_id(self, id: str, name: str, index: int) -> str:
        """A client's id in the shape that the chat template demands. The same arguments give the same id."""
        shape = re.escape(self.call_id).replace(r"\{nine\}", "[A-Za-z0-9]{9}").replace(r"\{index\}", "[0-9]+")
        if not self.call_id or re.fullmatch(shape.replace(r"\{name\}", re.escape(name)), id):
            return id
        digest = hashlib.sha256(id.encode(errors="replace")).hexdigest()
        return self.call_id.format(name=name, index=index, nine=digest[:9])

    def write_turn(self, text: str = "", calls: Sequence[HistoryCall] = (), reasoning: str = "") -> list[Segment]:
        """Writes an assistant's message as the model would have written it."""
        wanted = (bool(text) or not calls, bool(calls))
        layout = next(
            (layout for layout in self.turns if ("{text}" in layout, "{calls}" in layout) == wanted),
            next((layout for layout in self.turns if "{text}" in layout and "{calls}" in layout), "{text}\n{calls}"),
        )
        body = fill(layout, {"text": [Segment(text)], "calls": self.write_calls(calls)})
        return merge_segments((self.write_reasoning(reasoning) if reasoning else []) + body)

    def write_calls(self, calls: Sequence[HistoryCall]) -> list[Segment]:
        """Writes past calls. Arguments that are a string, not an object, are written unchanged."""
        if not calls:
            return []
        if not self.calls:
            raise RequestError(f"format {self.name!r} has no tool calls")
        style = self.calls[0]
        segments = template.write(style.before)
        for index, call in enumerate(calls):
            arguments = style.arguments.write(call.name, call.arguments, index)
            segments += template.write(style.between if index else "")
            numbered = self.call_id.endswith(":{index}") and re.search(r":([0-9]+)$", call.id)
            fields = {
                "name": call.name,
                "id": call.id,
                "index": numbered[1] if numbered else index,
                "ordinal": index + 1,
            }
            segments += fill(style.call, {"arguments": arguments}, **fields)
        return merge_segments(segments + template.write(style.after))

    def write_reasoning(self, text: str) -> list[Segment]:
        """Writes a reasoning block, or a plain paragraph if the format has none."""
        if not self.reasoning:
            return [Segment(text + "\n\n")]
        return fill(self.reasoning[0] + self.after_reasoning, {"text": [Segment(text)]})

    def write_result(self, text: str, name: str = "", call_id: str = "") -> list[Segment]:
        """Writes a tool's result."""
        return fill(self.result, {"text": [Segment(text)]}, name=name, id=call_id)

    def write_tools(self, tools: Iterable[Mapping[str, Any]]) -> list[Segment]:
        """Writes system-prompt text that lists the tools and shows how to call one."""
        listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.write_calls([ToolCall("tool_name", {"argument_name": "value"})])
        return merge_segments(
            [
                Segment(f"You can call these tools, whose arguments follow a JSON Schema:\n\n{listing}\n\n"),
                Segment("To call a tool, reply in this form:\n"),
                *example,
            ]
        )
