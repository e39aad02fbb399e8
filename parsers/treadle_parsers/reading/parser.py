"""The incremental parser, which serves every format."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle_parsers.reading.call_reader import CallReader
from treadle_parsers.reading.reasoning_reader import ReasoningReader
from treadle_parsers.registry import get_format
from treadle_parsers.spec import Format
from treadle_parsers.syntax import template
from treadle_parsers.syntax.output import OutputCollector, Result
from treadle_parsers.syntax.scanner import Reader, Scanner, template_set
from treadle_parsers.syntax.schema import tool_schemas
from treadle_parsers.syntax.template import split_at
from treadle_types.events import Event


class Parser:
    """Splits a model's output, special tokens left in, into reasoning, content and tool calls. No text makes it raise.

    With no `tools`, text that looks like a call is content. With `structured`, the answer follows a grammar of the
    caller's, so it is given back exactly, whatever markers it holds. `thinking=False` makes a reasoning block content.
    `first_call_index` is the number of calls so far in the conversation, which some formats' ids count.
    """

    def __init__(
        self,
        format: str | Format,
        tools: Iterable[Mapping[str, Any]] | None = None,
        starts_in_reasoning: bool = False,
        *,
        structured: bool = False,
        thinking: bool = True,
        first_call_index: int = 0,
    ) -> None:
        spec = get_format(format)
        self._source = Scanner()
        self._output = OutputCollector(lambda name, index: spec.new_call_id(name, first_call_index + index))
        self._calls = CallReader(spec, tool_schemas(tools), self._source, self._output, structured=structured)
        self._structured = structured

        # Where reasoning is a message of its own, its header can never be content.
        blocks = spec.reasoning if thinking or starts_in_reasoning or spec.after_reasoning else ()
        self._reasoning_openers = tuple(split_at(block, "text")[0] for block in blocks)
        self._reasoning_closers = tuple(dict.fromkeys(split_at(block, "text")[1] for block in blocks))
        wrappers = (split_at(turn, "text")[0] for turn in spec.turns if "{text}" in turn)
        self._content_openers = tuple(dict.fromkeys(opener for opener in wrappers if not template.is_blank(opener)))
        self._ignored = spec.ignored
        self._reasoning = ReasoningReader(
            spec, self._reasoning_closers, self._calls, self._source, self._output.reasoning
        )
        self._reader = self._read_turn(starts_in_reasoning and bool(blocks))

    def feed(self, piece: str) -> list[Event]:
        """Read more of the output. Text that may still become a marker is held back."""
        self._source.add(piece)
        next(self._reader, None)
        return self._output.drain()

    def finish(self, *, cut_off: bool = False) -> list[Event]:
        """Ends the output and returns the last events. `cut_off` says that a token limit ended it.

        A call inside reasoning that was cut off stays reasoning.
        """
        self._source.ended, self._reasoning.cut_off = True, cut_off
        return self.feed("")

    @property
    def result(self) -> Result:
        """All that has been parsed so far."""
        return self._output.result()

    def _read_turn(self, in_reasoning: bool) -> Reader[None]:
        """Reads the turn. Each pass starts at the beginning or after a marker, where alone a block may open."""
        source, content = self._source, self._output.content
        # A prompt that closed its own reasoning can make the model repeat the closer. Plain phrases are content.
        stray = tuple(closer for closer in self._reasoning_closers if closer.lstrip().startswith(("<", "[")))
        openers = template_set(*self._reasoning_openers, *self._content_openers, *self._ignored, *stray)
        after_marker = in_reasoning
        if in_reasoning:
            yield from source.space()
            yield from source.match(template_set(*self._reasoning_openers))
            yield from self._reasoning.read()
        while True:
            space = yield from source.space()
            if after_marker:
                space = self._indentation(space)
            after_marker = True
            if found := (yield from source.match(openers)):
                content.interrupt()
                if found.which < len(self._reasoning_openers):
                    yield from self._reasoning.read()
                continue
            unread = yield from self._calls.read()
            if unread is None:
                continue
            if unread or (yield from source.peek()) or self._structured or not self._output.calls:
                content.write(space + unread)
            if not (yield from (self._read_answer() if self._structured else self._read_content())):
                self._output.confirm_calls()
                content.write_exactly("")
                return

    def _indentation(self, space: str) -> str:
        """The part of the whitespace after a marker that belongs to the content."""
        if self._structured:
            return space.lstrip("\n")
        return space.rpartition("\n")[2] if "\n" in space else ""

    def _read_content(self) -> Reader[bool]:
        """Read content up to a marker that ends it. False at the end of the output."""
        content = self._output.content
        # An opener that starts with a space or a name is a message's header, and cannot interrupt text.
        openers = tuple(
            opener for opener in self._calls.openers if template.leading_literal(opener) and opener[0] != " "
        )
        stops = template_set(*self._ignored, *openers)
        write = content.write if self._ignored or openers else content.write_exactly
        while found := (yield from self._source.until(stops, write, consume=False)):
            if found.which < len(self._ignored):
                return True
            unread = yield from self._calls.read(at_start=False)
            if unread is None:
                return True
            write(unread)
        return False

    def _read_answer(self) -> Reader[bool]:
        """Read a structured answer, in which only the markers at the very end are the format's."""
        source, content, closers = self._source, self._output.content, template_set(*self._ignored)
        write = content.write if self._ignored else content.write_exactly
        while (yield from source.until(closers, write, consume=False)):
            source.start_recording()
            while (yield from source.match(closers)):
                yield from source.space()
            text = source.stop_recording()
            if (yield from source.peek()):
                write(text)
            else:
                content.interrupt()
        return False


def parse(
    format: str | Format,
    text: str,
    tools: Iterable[Mapping[str, Any]] | None = None,
    starts_in_reasoning: bool = False,
    *,
    structured: bool = False,
    thinking: bool = True,
    first_call_index: int = 0,
) -> Result:
    """Parse a whole output. The options are `Parser`'s."""
    parser = Parser(
        format, tools, starts_in_reasoning, structured=structured, thinking=thinking, first_call_index=first_call_index
    )
    parser.feed(text)
    parser.finish()
    return parser.result
