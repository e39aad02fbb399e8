"""How strings are spelled in JSON."""

import json
from functools import lru_cache

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.expr import ANY_CHAR, Expr

_QUOTE = x.literal('"')
_MUST_ESCAPE = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_HEX = "[0-9a-fA-F]"
_CODE = rf"([0-9a-cA-CeEfF]{_HEX}|[dD][0-7]){_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ANY_SPELLING = patterns.whole(rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u({_CODE}))')


def plain_string(minimum: int, maximum: int | None) -> Expr:
    """Any string of this many characters, each spelled in any way that JSON allows."""
    return x.seq(_QUOTE, x.rep(_ANY_SPELLING, minimum, maximum), _QUOTE)


def sized(language: Expr, minimum: int, maximum: int | None) -> Expr:
    """The texts of `language` whose length is within the bounds."""
    return x.both([language, x.rep(ANY_CHAR, minimum, maximum)])


@lru_cache(256)
def quoted(language: Expr) -> Expr:
    """The strings of a language in json.dumps' spelling. One spelling each keeps "and" and "not" exact."""
    return x.seq(_QUOTE, _spelled(language, {}), _QUOTE)


def _spelled(expr: Expr, known: dict[Expr, Expr]) -> Expr:
    if expr not in known:
        parts = [_spelled(part, known) for part in (x.steps(expr) if isinstance(expr, x.Seq) else x.children(expr))]
        match expr:
            case x.Literal():
                known[expr] = x.literal(json.dumps(expr.text, ensure_ascii=False)[1:-1])
            case x.Chars():
                known[expr] = _spelled_chars(expr.ranges)
            case x.Seq():
                known[expr] = x.seq(*parts)
            case x.Alt():
                known[expr] = x.alt(*parts)
            case x.Rep():
                known[expr] = x.rep(parts[0], expr.minimum, expr.maximum)
            case x.Intersection():
                known[expr] = x.both(parts[: len(expr.wanted)], parts[len(expr.wanted) :])
    return known[expr]


@lru_cache(1024)
def _spelled_chars(ranges: x.Ranges) -> Expr:
    endings: dict[str, str] = {}
    for code in (*range(0x20), 0x22, 0x5C):
        if any(low <= code <= high for low, high in ranges):
            escape = json.dumps(chr(code))[2:-1]
            endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    escapes = x.alt(*(x.seq(x.literal(start), x.one_of(ends)) for start, ends in endings.items()))
    return x.alt(x.chars(x.inverse(x.inverse(ranges) + _MUST_ESCAPE)), x.seq(x.literal("\\"), escapes))
