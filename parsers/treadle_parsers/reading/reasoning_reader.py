"""Reads a reasoning block, which a model may leave for a call without closing it."""

from treadle_parsers.reading.call_reader import CallReader
from treadle_parsers.spec import Format
from treadle_parsers.syntax import template
from treadle_parsers.syntax.output import TextStream
from treadle_parsers.syntax.scanner import Reader, Scanner, template_set

_REREAD = 64  # characters at the end of a failed call, in which a marker may have begun


class ReasoningReader:
    """Reads reasoning. A call inside a closed block is reasoning; in an unclosed block, the first call ends it."""

    def __init__(
        self, format: Format, closers: tuple[str, ...], calls: CallReader, source: Scanner, out: TextStream
    ) -> None:
        self._has_messages = bool(format.after_reasoning)
        # The markers that may come before a call: those that start a message, or open an answer.
        wrappers = (
            template.split_at(turn, "text")[0] for turn in format.turns if "{text}" in turn and "{calls}" in turn
        )
        headers = (
            format.ignored
            if self._has_messages
            else tuple(wrapper for wrapper in wrappers if template.leading_literal(wrapper))
        )
        self.cut_off = False  # the output was ended by a limit, so the block might yet have been closed
        openers = tuple(opener for opener in calls.openers if template.leading_literal(opener))
        self._closers, self._openers = template_set(*closers), template_set(*openers)
        self._headers = template_set(*headers)
        self._stops = template_set(*closers, *openers, *(headers if openers else ()))
        self._calls, self._source, self._out = calls, source, out

    def read(self) -> Reader[None]:
        source = self._source
        withheld: list[str] = []  # from the first whole call on

        def write(text: str) -> None:
            (withheld.append if withheld else self._out.write)(text)

        yield from source.space()
        closed = None
        while (yield from source.until(self._stops, write, consume=False)):
            if closed := (yield from source.match(self._closers)):
                break
            is_call, text = yield from source.look_ahead(self._try_calls)
            if is_call and self._has_messages and self._headers.at_end.match(text):
                break  # a message of its own is no draft
            closer = self._closers.at_end.search(text)
            if is_call and not (closer and self._has_call(text[closer.end() :])):
                withheld.append(source.advance(len(text)))
            else:
                write(source.advance(max(1, min(len(text) - _REREAD, closer.start() if closer else len(text)))))
        if closed or self.cut_off:
            self._out.write("".join(withheld))
        elif withheld:
            source.put_back("".join(withheld))
        self._out.interrupt()

    def _try_calls(self, source: Scanner) -> Reader[bool]:
        while (yield from source.match(self._headers)):
            yield from source.space()
        return (yield from self._calls.try_calls(source))

    def _has_call(self, text: str) -> bool:
        """Whether the text holds a whole call. After a closer, that shows the closer was not inside an argument."""
        if not (opener := self._openers.at_end.search(text)):
            return False
        try:
            next(self._calls.try_calls(Scanner(text, opener.start(), ended=True)))
        except StopIteration as stop:
            return bool(stop.value)
        return False
