"""A shape is a set of JSON values of one kind. A schema allows a list of them; this is the algebra of such lists.

What a shape asks of its items and members stays unexpanded, as terms, so recursive schemas need no special care.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import ANY_TEXT, Expr
from treadle_engine.grammar.limits import tick
from treadle_engine.grammar.schema.document import ANY, Schema


class Term(NamedTuple):
    """A schema, or its opposite if `denied_by` names the keyword that asks for that."""

    schema: Schema
    denied_by: str = ""

    def opposite(self) -> Term:
        return Term(self.schema, "" if self.denied_by else "not")


Terms = tuple[Term, ...]  # all of them hold


def terms(schema: Schema) -> Terms:
    return () if schema is ANY else (Term(schema),)


def joined(first: Terms, second: Terms) -> Terms:
    """The conjunction of two sets of terms."""
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


class MemberRules(NamedTuple):
    """One schema's `properties`, `patternProperties` and `additionalProperties`."""

    named: dict[str, Schema]
    patterns: tuple[tuple[Expr, Schema], ...] = ()
    other: Schema = ANY
    sets_order: bool = True


class HasMember(NamedTuple):
    """There is a member with this key or a key in this language (or an item from this index on), under `value`."""

    key: str | Expr | int
    value: Term = Term(ANY)


class LacksMember(NamedTuple):
    """There is no member with this key."""

    key: str


class Clause(NamedTuple):
    """At least one of `alternatives` holds. `keyword` is what goes unenforced if the clause is given up."""

    alternatives: tuple[HasMember | LacksMember, ...]
    keyword: str


Bound = tuple[float, bool]  # a number, and whether the bound is exclusive


class Shape(NamedTuple):
    """Constraints on JSON values of one kind. Each field applies only to the kinds noted beside it."""

    kind: str
    values: tuple[Any, ...] | None = None  # scalars: only these
    language: Expr = ANY_TEXT  # strings
    low: Bound = (-math.inf, False)  # numbers
    high: Bound = (math.inf, False)
    step: Fraction | None = None
    integer: bool = False
    fractional: bool = False
    minimum: int = 0  # characters, items or members
    maximum: int | None = None
    prefix: tuple[Terms, ...] = ()  # arrays
    items: Terms = ()
    unique: bool = False
    members: tuple[MemberRules, ...] = ()  # objects
    required: tuple[str, ...] = ()
    keys: Terms = ()
    clauses: tuple[Clause, ...] = ()  # arrays and objects
    unenforced: frozenset[str] = frozenset()  # keywords that this shape does not fully enforce


ANY_OF_KIND = {
    "object": Shape("object"),
    "array": Shape("array"),
    "string": Shape("string"),
    "number": Shape("number"),
    "boolean": Shape("boolean", (True, False)),
    "null": Shape("null", (None,)),
}
EVERYTHING = list(ANY_OF_KIND.values())


def exact(number: float) -> Fraction:
    """The decimal that the author wrote, not the binary fraction nearest to it."""
    return Fraction(repr(number))


def with_unenforced(shapes: Iterable[Shape], keyword: str) -> list[Shape]:
    """The shapes, each marked as not enforcing `keyword`."""
    return [shape._replace(unenforced=shape.unenforced | {keyword}) for shape in shapes]


def intersect(first: list[Shape], second: list[Shape], derivatives: Derivatives) -> list[Shape]:
    """The values in both lists. The first list's properties come first."""
    if first is EVERYTHING or second is EVERYTHING:
        return second if first is EVERYTHING else first
    pairs = (_intersect(a, b, derivatives) for a in first for b in second if a.kind == b.kind)
    return [shape for shape in pairs if shape is not None]


def _intersect(a: Shape, b: Shape, derivatives: Derivatives) -> Shape | None:
    tick()
    if a is ANY_OF_KIND[a.kind] or b is ANY_OF_KIND[a.kind]:
        return b if a is ANY_OF_KIND[a.kind] else a
    values = b.values if a.values is None else a.values
    if a.values is not None and b.values is not None:
        allowed = set(b.values)
        values = tuple(value for value in a.values if value in allowed)
    step = a.step or b.step
    if a.step and b.step:
        step = Fraction(math.lcm(a.step.numerator, b.step.numerator), math.gcd(a.step.denominator, b.step.denominator))
    shape = Shape(
        a.kind,
        values,
        language=x.both([a.language, b.language]) if a.kind == "string" else ANY_TEXT,
        low=max(a.low, b.low),
        high=min(a.high, b.high, key=lambda bound: (bound[0], not bound[1])),
        step=step,
        integer=a.integer or b.integer,
        fractional=a.fractional or b.fractional,
        minimum=max(a.minimum, b.minimum),
        maximum=min((maximum for maximum in (a.maximum, b.maximum) if maximum is not None), default=None),
        prefix=tuple(joined(item_terms(a, i), item_terms(b, i)) for i in range(max(len(a.prefix), len(b.prefix)))),
        items=joined(a.items, b.items),
        unique=a.unique or b.unique,
        members=a.members + b.members,
        required=tuple(dict.fromkeys(a.required + b.required)),
        keys=joined(a.keys, b.keys),
        clauses=tuple(dict.fromkeys(a.clauses + b.clauses)),
        unenforced=a.unenforced | b.unenforced,
    )
    if values is not None:
        kept = tuple(value for value in values if _holds(shape, value, derivatives))
        return Shape(a.kind, kept, unenforced=shape.unenforced) if kept else None
    crossed = shape.low[0] > shape.high[0] or (shape.maximum is not None and shape.minimum > shape.maximum)
    return None if crossed or (shape.integer and shape.fractional) or shape.language is x.NOTHING else shape


def _holds(shape: Shape, value: Any, derivatives: Derivatives) -> bool:
    if shape.kind == "string":
        fits = shape.minimum <= len(value) and (shape.maximum is None or len(value) <= shape.maximum)
        return fits and (shape.language is ANY_TEXT or derivatives.matches(shape.language, value))
    if shape.kind != "number":
        return True
    (low, above), (high, below) = shape.low, shape.high
    if value < low or value > high or (above and value == low) or (below and value == high):
        return False
    is_wrong_type = shape.fractional if value % 1 == 0 else shape.integer
    return not is_wrong_type and not (shape.step and exact(value) % shape.step)


def union(shapes: Iterable[Shape], keyword: str) -> list[Shape]:
    """The same values in fewer shapes. Objects that each ask for one thing become one object that asks for any."""
    listed = list(shapes)
    unconstrained = {shape.kind for shape in listed if shape == ANY_OF_KIND[shape.kind]}
    kept = [ANY_OF_KIND[kind] for kind in ANY_OF_KIND if kind in unconstrained]
    alternatives: list[HasMember | LacksMember] = []
    for shape in listed:
        if shape.kind in unconstrained:
            continue
        if len(shape.clauses) == 1 and shape == Shape("object", clauses=shape.clauses):
            alternatives += shape.clauses[0].alternatives
        elif len(shape.required) == 1 and shape == Shape("object", required=shape.required):
            alternatives.append(HasMember(shape.required[0]))
        else:
            kept.append(shape)
    if alternatives:
        kept.append(Shape("object", clauses=(Clause(tuple(dict.fromkeys(alternatives)), keyword),)))
    return kept


def item_terms(shape: Shape, index: int) -> Terms:
    """What holds for an array's item at this index."""
    return shape.prefix[index] if index < len(shape.prefix) else shape.items


def member_terms(shape: Shape, key: str | None, matched: set[Expr]) -> Terms:
    """What holds for the value of a key (None for one that is not named) that matches exactly these patterns."""
    found: Terms = ()
    for members in shape.members:
        schemas = [members.named[key]] if key in members.named else []
        schemas += [schema for pattern, schema in members.patterns if pattern in matched]
        for schema in schemas or [members.other]:
            found = joined(found, terms(schema))
    return found


def named_terms(shape: Shape, key: str, derivatives: Derivatives) -> Terms:
    """What holds for the value of this key."""
    matched = {
        pattern for members in shape.members for pattern, _ in members.patterns if derivatives.matches(pattern, key)
    }
    return member_terms(shape, key, matched)
