"""The shapes that one schema's own keywords allow, and those that they shut out. Applicators are `logic`'s."""

import math
from collections.abc import Iterator
from typing import Any

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.expr import ANY_TEXT, Expr
from treadle_engine.grammar.schema.document import ANY, NONE, Schema
from treadle_engine.grammar.schema.formats import FORMATS
from treadle_engine.grammar.schema.shapes.shape import (
    ANY_OF_KIND,
    Clause,
    HasMember,
    LacksMember,
    MemberRules,
    Shape,
    Term,
    exact,
    terms,
)

_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_KINDS |= {list: "array", dict: "object"}


def allowed(schema: Schema) -> list[Shape]:
    """By every keyword but `enum`."""
    shapes = (_own(schema, kind) for kind in _kinds(schema))
    return [ANY_OF_KIND[shape.kind] if shape == ANY_OF_KIND[shape.kind] else shape for shape in shapes]


def _kinds(schema: Schema) -> list[str]:
    return list(dict.fromkeys("number" if name == "integer" else name for name in schema.get("type", ANY_OF_KIND)))


def _own(schema: Schema, kind: str) -> Shape:
    get = schema.get
    if kind == "number":
        low = max(
            (get("minimum", -math.inf), False), (get("exclusiveMinimum", -math.inf), "exclusiveMinimum" in schema)
        )
        strict = get("exclusiveMaximum", math.inf) <= get("maximum", math.inf) and "exclusiveMaximum" in schema
        high = schema["exclusiveMaximum"] if strict else get("maximum", math.inf), strict
        step = exact(schema["multipleOf"]) if "multipleOf" in schema else None
        return Shape(kind, low=low, high=high, step=step, integer="number" not in get("type", ANY_OF_KIND))
    if kind not in _COUNTED:
        return ANY_OF_KIND[kind]
    minimum, maximum = get("min" + _COUNTED[kind], 0), get("max" + _COUNTED[kind])
    if kind == "string":
        languages = {
            keyword: _language(keyword, get(keyword)) for keyword in ("pattern", "format") if keyword in schema
        }
        language = x.both(filter(None, languages.values())) if languages else ANY_TEXT
        unenforced = frozenset(keyword for keyword, found in languages.items() if found is None)
        return Shape(kind, language=language, minimum=minimum, maximum=maximum, unenforced=unenforced)
    return (_array if kind == "array" else _object)(schema, Shape(kind, minimum=minimum, maximum=maximum))


def _language(keyword: str, value: Any) -> Expr | None:
    if keyword == "format":
        return patterns.whole(FORMATS[value]) if value in FORMATS else None
    try:
        return patterns.anywhere(value)
    except patterns.NotRegularError:
        return None


def _array(schema: Schema, shape: Shape) -> Shape:
    if "contains" in schema:
        wanted = schema.get("minContains", 1)
        clause = Clause((HasMember(0, Term(schema["contains"])),), "contains")
        unenforced = {"minContains"} if wanted > 1 else set()
        unenforced |= schema.keys() & {"maxContains"}
        shape = shape._replace(clauses=(clause,) if wanted else (), unenforced=frozenset(unenforced))
    prefix = tuple(map(terms, schema.get("prefixItems", ())))
    return shape._replace(prefix=prefix, items=terms(schema.get("items", ANY)), unique="uniqueItems" in schema)


def _object(schema: Schema, shape: Shape) -> Shape:
    found = [(_language("pattern", pattern), value) for pattern, value in schema.get("patternProperties", {}).items()]
    known = tuple((language, value) for language, value in found if language is not None)
    members = MemberRules(schema.get("properties", {}), known, schema.get("additionalProperties", ANY))
    unenforced: frozenset[str] = frozenset()
    if len(known) < len(found):  # no telling which keys are additional
        members = members._replace(other=ANY)
        unenforced = frozenset(schema.keys() & {"patternProperties", "additionalProperties"})
    needs = [(key, name) for key, names in schema.get("dependentRequired", {}).items() for name in names]
    return shape._replace(
        members=() if members == MemberRules({}) else (members,),
        required=tuple(dict.fromkeys(schema.get("required", ()))),
        keys=terms(schema.get("propertyNames", ANY)),
        clauses=tuple(Clause((LacksMember(key), HasMember(name)), "dependentRequired") for key, name in needs),
        unenforced=unenforced,
    )


def denied(schema: Schema, keyword: str) -> Iterator[Shape]:
    """The values that break some keyword other than `enum`. Where that cannot be said, more, with `keyword` loose."""
    kinds = _kinds(schema)
    yield from (ANY_OF_KIND[kind] for kind in ANY_OF_KIND if kind not in kinds)
    for kind in kinds:
        shape = _own(schema, kind)
        if shape.unenforced or shape.step or shape.unique or shape.keys:
            yield Shape(kind, unenforced=frozenset({keyword}))
            continue
        if shape.minimum:
            yield Shape(kind, maximum=shape.minimum - 1)
        if shape.maximum is not None:
            yield Shape(kind, minimum=shape.maximum + 1)
        if shape.language is not ANY_TEXT:
            yield Shape(kind, language=x.both([], [shape.language]))
        if shape.integer:
            yield Shape(kind, fractional=True)
        if shape.low[0] > -math.inf:
            yield Shape(kind, high=(shape.low[0], not shape.low[1]))
        if shape.high[0] < math.inf:
            yield Shape(kind, low=(shape.high[0], not shape.high[1]))
        if kind == "array":
            yield from _denied_array(schema, keyword)
        if kind == "object":
            yield from _denied_object(schema, shape, keyword)


def _denied_array(schema: Schema, keyword: str) -> Iterator[Shape]:
    prefix = schema.get("prefixItems", ())
    for index, item in enumerate(prefix):
        if item is not ANY:
            yield Shape("array", minimum=index + 1, prefix=((),) * index + ((Term(item, keyword),),))
    if schema.get("items", ANY) is not ANY:
        clause = Clause((HasMember(len(prefix), Term(schema["items"], keyword)),), keyword)
        yield Shape("array", prefix=((),) * len(prefix), clauses=(clause,))
    if "contains" in schema and schema.get("minContains", 1):
        yield Shape("array", items=(Term(schema["contains"], keyword),))


def _denied_object(schema: Schema, shape: Shape, keyword: str) -> Iterator[Shape]:
    alternatives: list[HasMember | LacksMember] = [LacksMember(key) for key in shape.required]
    for members in shape.members:
        all_terms: list[tuple[str | Expr, Schema]] = [*members.named.items(), *members.patterns]
        if members.other is not ANY:
            covered = x.alt(*map(x.literal, members.named), *(pattern for pattern, _ in members.patterns))
            all_terms.append((x.both([], [covered]), members.other))
        alternatives += [
            HasMember(key, Term(ANY) if v is NONE else Term(v, keyword)) for key, v in all_terms if v is not ANY
        ]
    if alternatives:
        yield Shape("object", clauses=(Clause(tuple(alternatives), keyword),))
    for key, names in schema.get("dependentRequired", {}).items():
        if names:
            yield Shape("object", required=(key,), clauses=(Clause(tuple(map(LacksMember, names)), keyword),))


def split_enum(values: list[Any]) -> tuple[dict[str, tuple[Any, ...]], list[Schema]]:
    """The scalars by kind, and a schema for each array and object."""
    by_kind: dict[str, list[Any]] = {}
    for value in values:
        by_kind.setdefault(_KINDS[type(value)], []).append(value)
    compound = []
    for items in by_kind.pop("array", ()):
        prefix = [Schema(enum=[item]) for item in items]
        compound.append(Schema(type=["array"], prefixItems=prefix, minItems=len(items), maxItems=len(items)))
    for members in by_kind.pop("object", ()):
        named = {key: Schema(enum=[value]) for key, value in members.items()}
        compound.append(Schema(type=["object"], properties=named, required=list(named), additionalProperties=NONE))
    return {kind: tuple(dict.fromkeys(found)) for kind, found in by_kind.items()}, compound


def other_scalars(scalars: dict[str, tuple[Any, ...]]) -> Iterator[Shape]:
    """Every value but these."""
    for kind, any_value in ANY_OF_KIND.items():
        values = scalars.get(kind)
        if not values:
            yield any_value
        elif kind == "string":
            yield Shape(kind, language=x.both([], [x.literals(values)]))
        elif kind == "number":
            edges = [any_value.low, *((value, True) for value in sorted(values)), any_value.high]
            yield from (Shape(kind, low=edges[i], high=edges[i + 1]) for i in range(len(values) + 1))
        elif rest := tuple(value for value in any_value.values or () if value not in values):
            yield Shape(kind, rest)
