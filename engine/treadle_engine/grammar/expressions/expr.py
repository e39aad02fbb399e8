"""The one form that every notation is brought to: expressions over characters and tokens.

Build them only through the functions here. These simplify and share equal expressions, so `is` tells two places in a
grammar alike, and an impossible expression is usually `NOTHING` itself.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import TypeVar
from weakref import WeakValueDictionary

from treadle_engine.grammar.limits import tick

Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted, not touching
LAST_CHAR = 0x10FFFF
_PIECE = 256
_UNREACHABLE = 1 << 24  # no context holds this many of anything


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Expr:
    """A node of an expression. Nodes are compared by identity."""

    nullable: bool  # matches the empty text
    regular: bool  # holds no Lexeme, Rule, TokenSet or Lark, so it can be (part of) one lexeme


@dataclass(eq=False, repr=False, slots=True)
class Literal(Expr):
    """Exactly this text."""

    text: str


@dataclass(eq=False, repr=False, slots=True)
class Chars(Expr):
    """One character in these ranges of code points."""

    ranges: Ranges


@dataclass(eq=False, repr=False, slots=True)
class Seq(Expr):
    """`head` and then `tail`."""

    head: Expr  # never a Seq
    tail: Expr


@dataclass(eq=False, repr=False, slots=True)
class Alt(Expr):
    """Any one of the options."""

    options: tuple[Expr, ...]


@dataclass(eq=False, repr=False, slots=True)
class Rep(Expr):
    """`part`, repeated from `minimum` to `maximum` times."""

    part: Expr
    minimum: int
    maximum: int | None


@dataclass(eq=False, repr=False, slots=True)
class Intersection(Expr):
    """Texts that match all of `wanted` and none of `unwanted`, which are regular."""

    wanted: tuple[Expr, ...]
    unwanted: tuple[Expr, ...]


@dataclass(eq=False, repr=False, slots=True)
class Lexeme(Expr):
    """A regular expression that a lexer must not join to its neighbours."""

    part: Expr


@dataclass(eq=False, repr=False, slots=True)
class TokenSet(Expr):
    """One token out of these."""

    ids: tuple[int, ...]


@dataclass(eq=False, repr=False, slots=True)
class Rule(Expr):
    """A name for `body`, which may refer back to it. `unenforced` lists the keywords that the body does not enforce."""

    body: Expr
    unenforced: frozenset[str] = frozenset()


@dataclass(eq=False, repr=False, slots=True)
class ObjectMembers(Rule):
    """The inside of an object, and its end. Required `members` come in order, and before each, any of the optional
    ones listed since the last. After them may come any optional one not yet written, and `extra` any number of times.

    That takes a state for each subset. `body` has everything in strict order, for a matcher that cannot keep one.
    """

    members: tuple[Expr, ...] = ()
    required: int = 0  # a bit for each member
    extra: Expr | None = None
    punctuation: tuple[Expr, ...] = ()  # the comma and the closer


@dataclass(eq=False, repr=False, slots=True)
class PartialObject(Expr):
    """An object in which some members have been written. `written` has a bit for each."""

    record: ObjectMembers
    written: int


@dataclass(eq=False, repr=False, slots=True)
class Lark(Expr):
    """A grammar that the matcher reads for itself."""

    text: str


EMPTY: Expr = Literal(True, True, "")
NOTHING: Expr = Chars(False, True, ())

_E = TypeVar("_E", bound=Expr)
# Keys hold ids, not expressions: a key that held a recursive rule would keep its own value alive.
_shared: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def _share(key: object, fresh: Expr) -> Expr:
    """Interns an expression, so that equal ones are the same object."""
    tick()
    return _shared.setdefault(key, fresh)


def literal(text: str) -> Expr:
    if len(text) > _PIECE:  # each step through a literal copies the rest of it
        return seq(*(literal(text[start : start + _PIECE]) for start in range(0, len(text), _PIECE)))
    return _share(text, Literal(False, True, text)) if text else EMPTY


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts ranges, and joins those that overlap or touch."""
    joined: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(high, joined[-1][1])
        else:
            joined.append((low, high))
    return tuple(joined)


def inverse(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The other characters. Surrogates are not characters."""
    edges = [(-1, -1), *merged([*ranges, (0xD800, 0xDFFF)]), (LAST_CHAR + 1, 0)]
    return tuple((a[1] + 1, b[0] - 1) for a, b in pairwise(edges) if a[1] + 1 < b[0])


def chars(ranges: Iterable[tuple[int, int]]) -> Expr:
    tidy = merged(ranges)
    if tidy and tidy[-1][1] >= 0xD800:
        tidy = inverse(inverse(tidy))
    return _share(tidy, Chars(False, True, tidy)) if tidy else NOTHING


def one_of(characters: str) -> Expr:
    return chars((ord(c), ord(c)) for c in characters)


def seq(*parts: Expr) -> Expr:
    if NOTHING in parts:
        return NOTHING
    tail = EMPTY
    for part in reversed(parts):
        if tail is EMPTY:
            tail = part
        elif part is not EMPTY:
            for head in reversed(steps(part)):
                fresh = Seq(head.nullable and tail.nullable, head.regular and tail.regular, head, tail)
                tail = _share(("seq", id(head), id(tail)), fresh)
    return tail


def steps(expr: Expr) -> list[Expr]:
    """The parts of a sequence, in order."""
    parts = []
    while type(expr) is Seq:
        parts.append(expr.head)
        expr = expr.tail
    return [*parts, expr]


def alt(*options: Expr) -> Expr:
    flat = dict.fromkeys(o for option in options for o in (option.options if type(option) is Alt else (option,)))
    flat.pop(NOTHING, None)
    if ANY_TEXT in flat and all(option.regular for option in flat):
        return ANY_TEXT
    if len(flat) < 2:
        return next(iter(flat), NOTHING)
    fresh = Alt(any(o.nullable for o in flat), all(o.regular for o in flat), tuple(flat))
    return _share(frozenset(map(id, flat)), fresh)


def literals(texts: Iterable[str], depth: int = 8) -> Expr:
    """Any one of these texts. Many are arranged by their beginnings, so that a character rules out most at once."""
    distinct = list(dict.fromkeys(texts))
    if len(distinct) < 16 or depth == 0:
        return alt(*map(literal, distinct))
    shared = len(commonprefix(distinct))  # noqa: RUF071
    by_start: dict[str, list[str]] = {}
    for text in distinct:
        by_start.setdefault(text[shared : shared + 1], []).append(text[shared:])
    return seq(literal(distinct[0][:shared]), alt(*(literals(group, depth - 1) for group in by_start.values())))


def rep(part: Expr, minimum: int = 0, maximum: int | None = None) -> Expr:
    if maximum is not None and maximum < minimum:
        return NOTHING
    if part.nullable:
        minimum = 0
    if minimum > _UNREACHABLE:
        return NOTHING
    if maximum is not None and maximum > _UNREACHABLE:
        maximum = None
    if maximum == 0 or part is EMPTY or part is NOTHING:
        return NOTHING if minimum else EMPTY
    if minimum == maximum == 1:
        return part
    return _share(("rep", id(part), minimum, maximum), Rep(minimum == 0, part.regular, part, minimum, maximum))


def optional(*parts: Expr) -> Expr:
    return rep(seq(*parts), 0, 1)


ANY_CHAR = chars([(0, LAST_CHAR)])
ANY_TEXT = rep(ANY_CHAR)


def both(wanted: Iterable[Expr], unwanted: Iterable[Expr] = ()) -> Expr:
    """The texts that match all of `wanted` and none of `unwanted`."""
    required: dict[Expr, None] = {}
    excluded = {part: None for part in unwanted if part is not NOTHING}
    for part in wanted:
        if type(part) is Intersection:
            excluded.update(dict.fromkeys(part.unwanted))
        required.update(dict.fromkeys(part.wanted if type(part) is Intersection else (part,)))
    required.pop(ANY_TEXT, None)
    required = required or {ANY_TEXT: None}
    if NOTHING in required or ANY_TEXT in excluded or not excluded.keys().isdisjoint(required):
        return NOTHING
    nullable = all(part.nullable for part in required) and not any(part.nullable for part in excluded)
    if EMPTY in required:
        return EMPTY if nullable else NOTHING
    if len(required) == 1 and not excluded:
        return next(iter(required))
    key = "both", frozenset(map(id, required)), frozenset(map(id, excluded))
    return _share(key, Intersection(nullable, True, tuple(required), tuple(excluded)))


def lexeme(*parts: Expr) -> Expr:
    part = seq(*parts)
    return part if part in (EMPTY, NOTHING) else _share(("lexeme", id(part)), Lexeme(part.nullable, False, part))


def tokens(ids: Iterable[int]) -> Expr:
    ordered = tuple(sorted(ids))
    return _share(("tokens", ordered), TokenSet(False, False, ordered)) if ordered else NOTHING


def rule(body: Expr, unenforced: Iterable[str] = ()) -> Expr:
    """Wraps `body` in a rule, to be written once and to record the keywords that it does not enforce."""
    return body if body is NOTHING else Rule(body.nullable, False, body, frozenset(unenforced))


def unfold(record: ObjectMembers, written: int | None = None) -> Expr:
    """Expands an object by one step: its next member and what may follow that, or its end."""
    (comma, closer), done = record.punctuation, written or 0

    def then(member: Expr, bits: int) -> Expr:
        rest = _share(("begun", id(record), bits), PartialObject(False, False, record, bits))
        return seq(EMPTY if written is None else comma, member, rest)

    missing = record.required & ~done
    start, stop = ((done & record.required).bit_length(), (missing & -missing).bit_length()) if missing else (0, None)
    alternatives = [then(m, done | 1 << i) for i, m in list(enumerate(record.members))[start:stop] if not done >> i & 1]
    return alt(*alternatives) if missing else alt(closer, then(record.extra or NOTHING, done), *alternatives)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Seq():
            return expr.head, expr.tail
        case Alt():
            return expr.options
        case Rep() | Lexeme():
            return (expr.part,)
        case Intersection():
            return expr.wanted + expr.unwanted
        case Rule():
            return (expr.body,)
    return ()


def find(root: Expr, kind: type[_E]) -> Iterator[_E]:
    """Each reachable expression of a kind that is not regular, once."""
    seen, todo = {root}, [root]
    while todo:
        tick()
        expr = todo.pop()
        if isinstance(expr, kind):
            yield expr
        for child in children(expr):
            if not child.regular and child not in seen:
                seen.add(child)
                todo.append(child)


def endless(root: Expr) -> set[Rule]:
    """The rules that no finite text matches, because each way through them needs another such rule."""

    def ends(expr: Expr) -> bool:
        if expr.regular or expr.nullable:
            return expr is not NOTHING
        if isinstance(expr, Rule):
            return expr not in non_terminating
        if isinstance(expr, Seq):
            return all(map(ends, steps(expr)))
        return any(map(ends, children(expr))) or not children(expr)

    inner_first = list(find(root, Rule))[::-1]
    non_terminating, before = set(inner_first), -1
    while len(non_terminating) != before:
        before = len(non_terminating)
        for candidate in inner_first:
            tick()
            if candidate in non_terminating and ends(candidate.body):
                non_terminating.remove(candidate)
    return non_terminating
