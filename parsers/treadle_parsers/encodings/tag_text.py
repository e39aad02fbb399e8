"""Finds the end of unescaped text in a tag. The text may itself hold the tag's closer."""

from collections.abc import Collection

from treadle_parsers.syntax import template
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner, Sink, template_set


class TagText:
    """Reads a string argument. A closer ends it only if another argument or the call's `tail` follows.

    Even then, the closer is text if it closes a tag that the text opened and a later closer can end the argument.
    `awaited` are the keys that the tool declares and the call has not yet given.
    """

    def __init__(self, opener: str, closer: str, tail: str, awaited: Collection[str]) -> None:
        self._opener, self._closer = template_set(opener), template_set(closer)
        self._tags = template_set(closer, opener)
        self._tail = tail_markers(tail)
        self._awaited = awaited

    def read(self, source: Scanner, out: Sink) -> Reader[None]:
        """Send the text to `out`, and move past its closer."""
        open_keys: list[str] = []
        has_stray_closer = False
        while found := (yield from source.until(self._tags, out, consume=False)):
            if found.which:
                open_keys.append(found.fields.get("key", ""))
                out(source.advance(1))
                continue
            follows, _ = yield from source.look_ahead(self._what_follows)
            length = 1 if follows == "text" else 0
            if follows == "call" and open_keys:
                is_nested, text = yield from source.look_ahead(self._reach_spare_closer)
                length = len(text) if is_nested else 0
            if not length:
                if has_stray_closer and any(key in self._awaited for key in open_keys):
                    raise Malformed  # two arguments with something between them, which must not pass for one
                yield from source.match(self._closer)
                return
            has_stray_closer |= not open_keys
            del open_keys[-1:]
            out(source.advance(length))
        raise Malformed

    def _what_follows(self, source: Scanner) -> Reader[str]:
        """Classifies what follows this closer: an awaited "argument", another part of a "call", or "text"."""
        yield from source.match(self._closer)
        if not (yield from source.after_space()):
            return "call"
        if found := (yield from source.match(self._opener)):
            return "argument" if found.fields.get("key") in self._awaited else "call"
        if not (found := (yield from source.match(template_set(*self._tail)))):
            return "text"
        if found.which == 0 and len(self._tail) > 1 and (yield from source.after_space()) not in ("", self._tail[1][0]):
            return "text"
        return "call"

    def _reach_spare_closer(self, source: Scanner) -> Reader[bool]:
        """Move from this closer up to a later one that closes no tag. False if there is none."""
        depth = 1
        while found := (yield from source.until(self._tags, lambda text: None, consume=False)):
            depth += 1 if found.which else -1
            if depth < 0:
                return True
            source.advance(1)
        return False


def tail_markers(tail: str) -> list[str]:
    """The markers that end a call, the first of which ends its arguments."""
    plain = template.plain_text(tail).strip()
    first = template.leading_literal(plain)
    return [first, *template.pieces(plain.removeprefix(first))] if first else []
