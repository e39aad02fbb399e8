"""Gathers what the readers find, as events and as a result."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treadle_parsers.syntax.scanner import Malformed
from treadle_parsers.syntax.schema import SchemaView
from treadle_types.events import Event, ReasoningEvent, TextEvent, ToolCall, ToolCallDeltaEvent, ToolCallEvent


@dataclass(frozen=True, slots=True)
class Result:
    """A parsed output, built from the same events that a stream gives.

    A call that is malformed or cut off stays in `content`, and `malformed` has it as far as it could be read.
    """

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)


class TextStream:
    """Collects content or reasoning. Trailing line breaks are held back, and dropped if a marker follows."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self.parts: list[str] = []
        self._emit = emit
        self._breaks = 0
        self._interrupted = False

    def write(self, text: str) -> None:
        if body := text.rstrip("\n"):
            self.write_exactly(body)
        self._breaks += len(text) - len(body)

    def write_exactly(self, text: str) -> None:
        """Write text, and any line breaks that were waiting."""
        if text and self._interrupted and self.parts and not self.parts[-1][-1].isspace():
            self._breaks = 1  # text on the two sides of a call must not run together
        text = "\n" * self._breaks + text
        self._breaks, self._interrupted = 0, self._interrupted and not text
        if text:
            self.parts.append(text)
            self._emit(text)

    def interrupt(self) -> None:
        """Records that a marker came, which drops the line breaks that were held back."""
        self._breaks, self._interrupted = 0, True


class OutputCollector:
    """Queues events until they are drained, merging consecutive deltas of one call."""

    def __init__(self, new_id: Callable[[str, int], str]) -> None:
        self.content = TextStream(lambda text: self.emit(TextEvent(text)))
        self.reasoning = TextStream(lambda text: self.emit(ReasoningEvent(text)))
        self.calls: list[ToolCall] = []
        self.malformed: list[str] = []
        self.uncertain_calls = 0  # how many of the last calls may yet turn out to be cut short
        self.uncertain_text: list[str] = []  # those calls, as they were written
        self.new_id = new_id
        self._events: list[Event] = []
        self._delta: list[str] = []
        self._delta_of = ("", "")

    def emit(self, event: Event) -> None:
        self._close_delta()
        self._events.append(event)

    def delta(self, id: str, name: str, text: str) -> None:
        if self._delta_of != (id, name):
            self._close_delta()
            self._delta_of = (id, name)
        self._delta.append(text)

    def add_call(self, call: ToolCall, is_certain: bool = True) -> None:
        """Add a call. The event of one that is not certain waits until it is confirmed."""
        self.calls.append(call)
        self.uncertain_calls += 1
        if is_certain:
            self.confirm_calls()

    def confirm_calls(self) -> None:
        for call in self.calls[len(self.calls) - self.uncertain_calls :]:
            self.emit(ToolCallEvent(call))
        self.uncertain_calls, self.uncertain_text = 0, []

    def withdraw_calls(self, rest: str) -> str:
        """Record the uncertain calls, with the `rest` of their text, as one malformed call. Returns its text."""
        del self.calls[len(self.calls) - self.uncertain_calls :]
        self.malformed.append("".join([*self.uncertain_text, rest]))
        self.uncertain_calls, self.uncertain_text = 0, []
        return self.malformed[-1]

    def drain(self) -> list[Event]:
        self._close_delta()
        events, self._events = self._events, []
        return events

    def result(self) -> Result:
        return Result("".join(self.reasoning.parts), "".join(self.content.parts), [*self.calls], [*self.malformed])

    def _close_delta(self) -> None:
        if self._delta:
            self._events.append(ToolCallDeltaEvent(*self._delta_of, "".join(self._delta)))
            self._delta = []


class OpenCall:
    """A call that is being read. An encoding names it and writes its arguments as JSON text, in either order."""

    def __init__(
        self, output: OutputCollector, tools: Mapping[str, SchemaView], index: int, *, bare: bool, quiet: bool
    ) -> None:
        self.name = ""
        self.id = ""
        self.schema = SchemaView()
        self.bare = bare  # no marker opened it, so it may yet turn out to be text
        self._output, self._tools, self._index, self._quiet = output, tools, index, quiet
        self._parts: list[str] = []
        self._sent = 0

    def set_name(self, name: object) -> None:
        if not isinstance(name, str) or not name or self.name not in ("", name):
            raise Malformed
        if not self.name:
            self.name, self.id = name, self._output.new_id(name, self._index)
            self.schema = self._tools.get(name, self.schema)
            self._quiet = self._quiet or (self.bare and not self.is_offered)

    @property
    def is_offered(self) -> bool:
        return self.name in self._tools

    @property
    def has_arguments(self) -> bool:
        return any(part.strip("{}") for part in self._parts)

    def write(self, text: str) -> None:
        if text:
            self._parts.append(text)
            if self.name and not self._quiet:
                self._send()

    def close(self) -> ToolCall:
        if not self.name:
            raise Malformed
        self._send()
        return ToolCall(self.name, json.loads("".join(self._parts)), self.id)

    def _send(self) -> None:
        for text in self._parts[self._sent :]:
            self._output.delta(self.id, self.name, text)
        self._sent = len(self._parts)
