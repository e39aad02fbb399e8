"""Reads a run of calls in any format."""

from collections.abc import Mapping
from copy import copy

from treadle_parsers.spec import Calls, Format
from treadle_parsers.syntax import template
from treadle_parsers.syntax.output import OpenCall, OutputCollector
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner, template_set
from treadle_parsers.syntax.schema import SchemaView


class CallReader:
    """Reads calls from a scanner into an `OutputCollector`. Without tools, it recognizes none."""

    def __init__(
        self,
        format: Format,
        tools: Mapping[str, SchemaView],
        source: Scanner,
        output: OutputCollector,
        *,
        structured: bool,
    ) -> None:
        styles = (*format.also_reads, *format.calls) if tools else ()
        self._marked = [style for style in styles if not style.bare]
        self._bare = next((style for style in styles if style.bare), None)
        self.openers = tuple(style.opener for style in self._marked)
        self._tools, self._source, self._output, self._structured = tools, source, output, structured
        self._is_trial = False
        self._ends = tuple(dict.fromkeys(filter(None, map(_end_of_arguments, self._marked))))

    def read(self, *, at_start: bool = True) -> Reader[str | None]:
        """Reads the calls that start here. Returns None on success, or else the text consumed, which is content.

        After a failure, reading continues without backtracking, which keeps it linear.
        """
        if found := (yield from self._source.match(template_set(*self.openers), consume=False)):
            opener = self.openers[found.which]
            return (yield from self._read_marked([style for style in self._marked if style.opener == opener]))
        if at_start and self._bare and not self._output.content.parts:
            return (yield from self._read_bare(self._bare))
        return ""

    def try_calls(self, source: Scanner) -> Reader[bool]:
        """Whether a whole call of an offered tool starts where `source` is. Nothing goes to the output."""
        trial = copy(self)
        trial._source, trial._output, trial._is_trial = source, OutputCollector(lambda name, index: ""), True
        yield from trial.read(at_start=False)
        return any(call.name in self._tools for call in trial._output.calls)

    def _read_marked(self, styles: list[Calls]) -> Reader[str | None]:
        """Read calls of styles that share an opener. Each counts as soon as its arguments are known to be whole."""
        source, output, outer = self._source, self._output, styles[0]
        calls_before, call = len(output.calls), None
        source.start_recording()
        try:
            yield from self._take(outer.before)
            while True:
                call = OpenCall(output, self._tools, len(output.calls), bare=False, quiet=False)
                style = yield from self._read_call(styles, call)
                output.add_call(call.close(), is_certain=not _end_of_arguments(style))
                output.content.interrupt()
                yield from _skip(source, style.tail)
                has_next_call = yield from self._next_call_follows(outer)
                call = None
                self._keep_recording()
                if not has_next_call:
                    break
            yield from _skip(source, outer.after)
        except Malformed:
            text = source.stop_recording()
            # A call that began an argument may have an end of its own.
            if not (call and call.has_arguments) and (cut := (yield from self._withdraw_cut_calls(text))):
                return cut
            if text.strip() or len(output.calls) == calls_before:
                output.malformed.append(text)
                return text
            return None
        self._keep_recording()
        source.stop_recording()
        return (yield from self._withdraw_cut_calls(""))

    def _keep_recording(self) -> None:
        """Set aside the text of the calls just read, in case they are withdrawn, and begin a new recording."""
        text = self._source.stop_recording()
        if self._output.uncertain_calls:
            self._output.uncertain_text.append(text)
        self._source.start_recording()

    def _withdraw_cut_calls(self, read_since: str) -> Reader[str | None]:
        """Withdraws the uncertain calls if arguments end again before another call opens, and returns their text.

        Such an end belongs to no call, so an earlier one was inside a string, which has been cut there.
        """
        if self._is_trial or not self._output.uncertain_calls:
            return None
        markers = template_set(*self._ends, *self.openers)
        found, text = yield from self._source.look_ahead(lambda scanner: scanner.until(markers, lambda text: None))
        if not found:
            self._output.confirm_calls()
        if not found or found.which >= len(self._ends):
            return None
        return self._output.withdraw_calls(read_since + self._source.advance(len(text)))

    def _read_bare(self, style: Calls) -> Reader[str | None]:
        """Read calls that no marker opens. They count only if they are all that the answer holds."""
        source, output = self._source, self._output
        calls: list[OpenCall] = []
        source.start_recording()
        try:
            yield from self._take(style.before)
            while not calls or (yield from self._next_call_follows(style)):
                call = OpenCall(output, self._tools, len(output.calls) + len(calls), bare=True, quiet=self._structured)
                calls.append(call)
                yield from self._read_call([style], call)
                yield from self._take(style.tail)
                if self._structured and not call.is_offered:
                    raise Malformed
            yield from self._take(style.after)
            if (yield from source.after_space()):
                raise Malformed
        except Malformed:
            text = source.stop_recording()
            if not self._structured and any(call.is_offered for call in calls):
                output.malformed.append(text)
            return text
        source.stop_recording()
        for call in calls:
            output.add_call(call.close())
        return None

    def _read_call(self, styles: list[Calls], call: OpenCall) -> Reader[Calls]:
        style = styles[0]
        if style.head.strip():
            head = yield from self._source.expect_match(template_set(*(style.head for style in styles)))
            style = styles[head.which]
            if not style.arguments.holds_name:
                call.set_name(head.fields.get("name"))
        yield from style.arguments.read(self._source, call, style.tail)
        return style

    def _next_call_follows(self, style: Calls) -> Reader[bool]:
        """Move past a separator, and say whether a call must follow. A call with an opener of its own need not."""
        source = self._source
        if not (style.before.strip() or style.bare):
            return False
        separator, closer = style.between.strip(), template.leading_literal(style.after)
        yield from source.after_space()
        separated = bool(separator) and (yield from source.take(separator))
        if not (yield from source.after_space()):
            return False
        if not closer:
            return separated
        return not ((yield from source.match(template_set(closer), consume=False)) or source.ends_within(closer))

    def _take(self, marker: str) -> Reader[None]:
        if marker.strip():
            yield from self._source.expect_match(template_set(marker))


def _end_of_arguments(style: Calls) -> str:
    """A template for the end of a call's arguments, if a string may hold it unescaped. Otherwise empty."""
    closer, tail = style.arguments.last_closer(), template.leading_literal(template.plain_text(style.tail))
    return f"{closer} {tail}" if closer and tail else ""


def _skip(source: Scanner, closer: str) -> Reader[None]:
    """Move past as much of a closer as the model wrote, even if the output ends partway through it."""
    for piece in template.pieces(template.plain_text(closer)):
        yield from source.after_space()
        if not (yield from source.take(piece)) and source.ends_within(piece):
            source.at = len(source.text)
