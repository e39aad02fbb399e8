"""Resolve `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into a plain list of shapes.

Negation is pushed down to single keywords before anything is given up, so giving up only ever allows more, and the
shape that allows more names the keyword. What is claimed to be enforced therefore is.
"""

from collections.abc import Iterable, Iterator

from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.schema.document import ANY, NONE, Schema, SchemaDocument
from treadle_engine.grammar.schema.shapes import keywords
from treadle_engine.grammar.schema.shapes.shape import (
    EVERYTHING,
    MemberRules,
    Shape,
    Term,
    Terms,
    intersect,
    named_terms,
    terms,
    union,
    with_unenforced,
)

_MAX_SHAPES = 64  # of a product; a longer list that the author wrote out is kept
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


class _InProgressError(Exception):
    """A look inside a property came back to the schema being expanded."""


class ShapeBuilder:
    """Expands the schemas of one document into shapes."""

    def __init__(self, document: SchemaDocument, derivatives: Derivatives) -> None:
        self._targets, self._derivatives = document.targets, derivatives
        self._known: dict[Term, list[Shape] | None] = {Term(ANY): EVERYTHING, Term(NONE): []}

    def shapes(self, all_terms: Terms) -> list[Shape]:
        if any(term.denied_by and term.opposite() in all_terms for term in all_terms):
            return []
        return self._all((term.denied_by or "allOf", self._expand(term)) for term in all_terms)

    def _expand(self, term: Term) -> list[Shape]:
        if term not in self._known:
            self._known[term] = None
            try:
                self._known[term] = self._denied_shapes(*term) if term.denied_by else self._allowed_shapes(term.schema)
            except _InProgressError:
                del self._known[term]
                raise
        if (shapes := self._known[term]) is None:
            raise _InProgressError
        return shapes

    def _all(self, parts: Iterable[tuple[str, list[Shape]]]) -> list[Shape]:
        shapes = EVERYTHING
        for keyword, part in parts:
            maximum = _MAX_SHAPES + len(shapes) + len(part)
            common = intersect(shapes, part, self._derivatives) if len(shapes) * len(part) < 64 * maximum else None
            if common is not None and len(common) > max(len(shapes), len(part), 8):
                common = [shape for shape in common if not self._is_empty(shape)]
            if common is None or len(common) > max(maximum - len(shapes), len(shapes)):
                common = with_unenforced(shapes, keyword)
            shapes = common
        return shapes

    def _allowed_shapes(self, schema: Schema) -> list[Shape]:
        parts = []
        allowed = keywords.allowed(schema)
        if "properties" not in schema:
            parts.append(("type", allowed))
        for keyword, value in schema.items():  # in the author's order, which becomes that of the properties
            if keyword == "properties":
                parts.append((keyword, allowed))
            elif keyword == "$ref":
                parts.append((keyword, self._expand(Term(self._targets[value]))))
            elif keyword == "allOf":
                parts += [(keyword, self._expand(Term(part))) for part in value]
            elif keyword == "anyOf":
                parts.append((keyword, union((s for part in value for s in self._expand(Term(part))), keyword)))
            elif keyword == "oneOf":
                parts.append((keyword, self._exactly_one(value, allowed)))
            elif keyword == "enum":
                scalars, compound = keywords.split_enum(value)
                listed = [Shape(kind, values) for kind, values in scalars.items()]
                parts.append((keyword, listed + [s for part in compound for s in keywords.allowed(part)]))
        if "not" in schema:
            parts.append(("not", self._expand(Term(schema["not"], "not"))))
        for keyword, condition, then, otherwise in _conditionals(schema):
            parts.append((keyword, self._choose(keyword, condition, Term(then), Term(otherwise))))
        shapes = self._all(parts)
        return [self._unevaluated(schema, shape) for shape in shapes] if schema.keys() & _UNEVALUATED else shapes

    def _denied_shapes(self, schema: Schema, denied_by: str) -> list[Shape]:
        if schema.keys() & _UNEVALUATED:
            return with_unenforced(EVERYTHING, denied_by)
        found = list(keywords.denied(schema, denied_by))
        if "$ref" in schema:
            found += self._expand(Term(self._targets[schema["$ref"]], denied_by))
        for part in schema.get("allOf", ()):
            found += self._expand(Term(part, denied_by))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                found += self.shapes(tuple(Term(part, denied_by) for part in schema[keyword]))
        for index, part in enumerate(schema.get("oneOf", ())):
            for other in schema["oneOf"][:index]:
                found += [s for s in self.shapes((Term(other), Term(part))) if not self._is_empty(s)]
        if "not" in schema:
            found += self._expand(Term(schema["not"]))
        if "enum" in schema:
            scalars, compound = keywords.split_enum(schema["enum"])
            others = [list(keywords.other_scalars(scalars))]
            others += [self._expand(Term(part, denied_by)) for part in compound]
            found += self._all((denied_by, shapes) for shapes in others)
        for _, condition, then, otherwise in _conditionals(schema):
            found += self._choose(denied_by, condition, Term(then, denied_by), Term(otherwise, denied_by))
        return union(found, denied_by)

    def _choose(self, keyword: str, condition: Schema, then: Term, otherwise: Term) -> list[Shape]:
        # A condition only looks at properties: it has no say in their order.
        if_true = [_unordered(shape) for shape in self.shapes((Term(condition), then))]
        return union(
            if_true + [_unordered(shape) for shape in self.shapes((Term(condition, keyword), otherwise))], keyword
        )

    def _exactly_one(self, branches: list[Schema], context: list[Shape]) -> list[Shape]:
        """Each branch, less whichever others it may overlap."""
        expanded = [self._expand(Term(branch)) for branch in branches]
        overlapping: list[list[Schema]] = [[] for _ in branches]
        for i, shapes in enumerate(expanded):
            within = intersect(context, shapes, self._derivatives)
            for j in range(i):
                if not all(map(self._is_empty, intersect(within, expanded[j], self._derivatives))):
                    overlapping[i].append(branches[j])
                    overlapping[j].append(branches[i])
        alone = (
            (Term(b), *(Term(other, "oneOf") for other in others))
            for b, others in zip(branches, overlapping, strict=True)
        )
        return union((shape for all_terms in alone for shape in self.shapes(all_terms)), "oneOf")

    def _is_empty(self, shape: Shape, depth: int = 2) -> bool:
        """True if some required property plainly has no possible value, as when two tags of a union meet."""
        for key in shape.required if depth else ():
            all_terms = named_terms(shape, key, self._derivatives)
            try:
                if (len(all_terms) > 1 or all_terms == terms(NONE)) and all(
                    self._is_empty(s, depth - 1) for s in self.shapes(all_terms)
                ):
                    return True
            except _InProgressError:
                continue
        return False

    def _unevaluated(self, schema: Schema, shape: Shape) -> Shape:
        """Exact for a schema with no applicators. Otherwise it holds for what this shape leaves unevaluated."""
        keyword = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}.get(shape.kind, "")
        if schema.get(keyword, ANY) is ANY or ("additionalProperties" if shape.kind == "object" else "items") in schema:
            return shape
        if schema.keys() & (_APPLICATORS | {"contains", "enum", "not"}):
            shape = with_unenforced([shape], keyword)[0]
        if shape.kind == "array":
            return shape if shape.items or shape.clauses else shape._replace(items=terms(schema[keyword]))
        if any(members.other is not ANY for members in shape.members) or "patternProperties" in shape.unenforced:
            return with_unenforced([shape], keyword)[0]
        named = {key: ANY for members in shape.members for key in members.named}
        patterns = tuple((pattern, ANY) for members in shape.members for pattern, _ in members.patterns)
        return shape._replace(members=(*shape.members, MemberRules(named, patterns, schema[keyword], False)))


def _conditionals(schema: Schema) -> Iterator[tuple[str, Schema, Schema, Schema]]:
    if "if" in schema and ("then" in schema or "else" in schema):
        yield "if", schema["if"], schema.get("then", ANY), schema.get("else", ANY)
    for key, then in schema.get("dependentSchemas", {}).items():
        yield "dependentSchemas", Schema(type=["object"], required=[key]), then, ANY


def _unordered(shape: Shape) -> Shape:
    return (
        shape._replace(members=tuple(m._replace(sets_order=False) for m in shape.members)) if shape.members else shape
    )
