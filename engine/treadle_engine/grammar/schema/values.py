"""From a schema to the expression of its values, laid out as json.dumps does, with one lexeme for each JSON token."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import ANY_TEXT, EMPTY, NOTHING, Expr, Rule
from treadle_engine.grammar.limits import GrammarLimits, compiling
from treadle_engine.grammar.schema import strings
from treadle_engine.grammar.schema.containers import COMMA, Container, Slot, TooManyAlternativesError
from treadle_engine.grammar.schema.document import SchemaDocument
from treadle_engine.grammar.schema.numbers import number_texts
from treadle_engine.grammar.schema.shapes.logic import ShapeBuilder
from treadle_engine.grammar.schema.shapes.shape import (
    HasMember,
    LacksMember,
    Shape,
    Terms,
    item_terms,
    member_terms,
    named_terms,
    terms,
)
from treadle_types.errors import SchemaError

_MAX_NARROWINGS = 1500  # values made only to follow clauses; later clauses are left to validation
_MAX_KEY_CLASSES = 32
_MAX_UNIQUE = 7  # a rule for each subset
_MAX_UNROLLED = 32
_COLON = x.literal(": ")


class SchemaAnalysis(NamedTuple):
    """A checked schema, its expression, and the keywords that the expression does not enforce."""

    document: SchemaDocument
    expr: Expr
    unenforced: tuple[str, ...]


@lru_cache(32)
def analyse(text: str, limits: GrammarLimits) -> SchemaAnalysis:
    """A schema's expression and unenforced keywords. It needs no tokenizer, so all models share the result."""
    with compiling(limits):
        document = SchemaDocument(text, limits)
        root, endless = terms(document.root), set[Terms]()
        while True:
            values = _Values(document, endless)
            expr = values.of(root)
            non_terminating = x.endless(expr) if values.recursive else ()
            if not non_terminating:
                break
            endless |= {all_terms for all_terms, value in values.known.items() if value in non_terminating}
        if expr is NOTHING:
            raise SchemaError(f"no value can satisfy the schema: {values.explain_empty(root, '')}")
        unenforced = {keyword for rule in x.find(expr, Rule) for keyword in rule.unenforced}
        if '"dependencies"' in text:  # as the author spelled it
            unenforced = {"dependencies" if keyword.startswith("dependent") else keyword for keyword in unenforced}
        return SchemaAnalysis(document, expr, tuple(sorted(unenforced)))


class _Values:
    """Builds and caches the expression for each combination of schemas."""

    def __init__(self, document: SchemaDocument, endless: set[Terms]) -> None:
        self._derivatives = Derivatives()
        self._logic = ShapeBuilder(document, self._derivatives)
        self._endless = endless
        self._unfinished: set[Expr] = set()
        self._narrowings = 0
        self.known: dict[Terms, Expr] = dict.fromkeys(endless, NOTHING)
        self.recursive: set[Terms] = set()

    def of(self, all_terms: Terms) -> Expr:
        """The expression of the values that satisfy the terms. NOTHING must mean that there are none at all."""
        known = self.known.get(all_terms)
        if known is not None:
            if known in self._unfinished and all_terms:
                self.recursive.add(all_terms)
            return known
        rule = self.known[all_terms] = Rule(False, False, NOTHING)
        self._unfinished.add(rule)
        self._narrowings += len(all_terms) > 1 and any(term.denied_by for term in all_terms)
        alternatives = []
        for shape in self._logic.shapes(all_terms):
            alternative = self._object(shape) if shape.kind == "object" else self._non_object(shape)
            alternatives.append(x.rule(alternative, shape.unenforced) if shape.unenforced else alternative)
        rule.body = x.alt(*alternatives)
        self._unfinished.remove(rule)
        if all_terms not in self.recursive and (rule.body is NOTHING or isinstance(rule.body, x.Lexeme)):
            self.known[all_terms] = rule.body
        return self.known[all_terms]

    def explain_empty(self, all_terms: Terms, path: str) -> str:
        """Explains why no value satisfies the terms."""
        shapes = self._logic.shapes(all_terms)
        for shape in shapes if len(shapes) == 1 and path.count("/") < 8 else ():
            inner = {key: named_terms(shape, key, self._derivatives) for key in shape.required}
            inner |= {"0": item_terms(shape, 0)} if shape.kind == "array" and shape.minimum else {}
            for key, needed in inner.items():
                if needed in self._endless:
                    return f"{path + '/' + key!r} is required, and must contain itself without end"
                if self.of(needed) is NOTHING:
                    return self.explain_empty(needed, f"{path}/{key}")
        keywords = ", ".join(dict.fromkeys(keyword for term in all_terms for keyword in term.schema))
        where = f"{path!r} is required, but" if path else "its top level"
        return f"{where} allows nothing" + ("" if keywords == "not" else f" under {keywords}")

    def _non_object(self, shape: Shape) -> Expr:
        if shape.values is not None:
            return _scalars(shape.values)
        if shape.kind == "array":
            return self._array(shape)
        if shape.kind == "number":
            texts, exact = number_texts(shape)
            return x.lexeme(texts) if exact else x.rule(x.lexeme(texts), ["multipleOf" if shape.step else "type"])
        if shape.language is ANY_TEXT:
            return x.lexeme(strings.plain_string(shape.minimum, shape.maximum))
        return x.lexeme(strings.quoted(self._language(shape)))

    def _language(self, shape: Shape) -> Expr:
        if shape.values is not None:
            return x.literals(shape.values)
        language = strings.sized(shape.language, shape.minimum, shape.maximum)
        return NOTHING if self._derivatives.is_empty(language) else language

    def _container(self, shape: Shape, slots: list[Slot], rest: list[Slot]) -> Expr:
        def value(all_terms: Terms) -> Expr:
            if self._narrowings > _MAX_NARROWINGS and all_terms not in self.known:
                raise TooManyAlternativesError
            return self.of(all_terms)

        for slot in slots + rest:  # here, where the stack is shallowest
            self.of(slot.value)
        try:
            return Container(shape, slots, rest, value).build()
        except TooManyAlternativesError:
            slots, rest = ([Slot(*slot[:3]) for slot in group] for group in (slots, rest))
            plain = Container(shape._replace(clauses=()), slots, rest, self.of).build()
            return x.rule(plain, (clause.keyword for clause in shape.clauses))

    def _array(self, shape: Shape) -> Expr:
        unique = shape.unique and (shape.maximum is None or shape.maximum > 1)
        if unique and not shape.prefix and not shape.clauses:
            options = self._logic.shapes(shape.items)
            values = {(option.kind, value): value for option in options for value in option.values or ()}
            if len(values) <= _MAX_UNIQUE and all(option.values and not option.unenforced for option in options):
                return _distinct(list(values.values()), shape.minimum, shape.maximum)

        def slot(index: int) -> Slot:
            closes = [
                (number, alternative.value)
                for number, clause in enumerate(shape.clauses)
                for alternative in clause.alternatives
                if isinstance(alternative, HasMember) and isinstance(alternative.key, int) and alternative.key <= index
            ]
            return Slot(EMPTY, item_terms(shape, index), index < shape.minimum, closes)

        counts = [n for n in (shape.minimum, shape.maximum or 0) if shape.clauses and n <= _MAX_UNROLLED]
        length = max([len(shape.prefix), *counts])
        array = self._container(shape, [slot(index) for index in range(length)], [slot(length)])
        return x.rule(array, ["uniqueItems"]) if unique else array

    def _object(self, shape: Shape) -> Expr:
        by_key: dict[object, list[tuple[int, HasMember | LacksMember]]] = {}
        for number, clause in enumerate(shape.clauses):
            for alternative in clause.alternatives:
                by_key.setdefault(alternative.key, []).append((number, alternative))
        sought = [key for key in by_key if isinstance(key, Expr)]
        names = dict.fromkeys(key for members in shape.members if members.sets_order for key in members.named)
        names |= dict.fromkeys(key for members in shape.members for key in members.named)
        names |= dict.fromkeys([*shape.required, *(key for key in by_key if isinstance(key, str))])
        key_shapes = [s for s in self._logic.shapes(shape.keys) if s.kind == "string"] if shape.keys else None
        keys = ANY_TEXT if key_shapes is None else x.alt(*map(self._language, key_shapes))
        unenforced = {"propertyNames"} if any(s.unenforced for s in key_shapes or ()) else set()

        def slot(key: Expr, value: Terms, required: bool, matched: list[Any]) -> Slot:
            found = [pair for name in matched for pair in by_key.get(name, ())]
            closes = [(c, alternative.value) for c, alternative in found if isinstance(alternative, HasMember)]
            absence_closes = frozenset(c for c, alternative in found if isinstance(alternative, LacksMember))
            return Slot(x.lexeme(key), value, required, closes, absence_closes)

        slots, required = [], set(shape.required)
        for name in names:
            allowed = keys is ANY_TEXT or self._derivatives.matches(keys, name)
            key = x.literal(json.dumps(name, ensure_ascii=False) + ": ") if allowed else NOTHING
            matched = [name, *(language for language in sought if self._derivatives.matches(language, name))]
            slots.append(slot(key, named_terms(shape, name, self._derivatives), name in required, matched))
        rest = []
        patterns = [pattern for members in shape.members for pattern, _ in members.patterns]
        if patterns or self.of(member_terms(shape, None, set())) is not NOTHING:
            unnamed = x.both([keys], [x.literals(names)])
            classes = self._key_classes(unnamed, patterns + sought)
            if classes is None:
                unenforced |= {"patternProperties", "additionalProperties", *(c.keyword for c in shape.clauses)}
                classes, shape = [(unnamed, [])], shape._replace(members=(), clauses=())
                slots = [Slot(*slot[:3]) for slot in slots]
            for language, inside in classes:
                value = member_terms(shape, None, set(inside))
                rest.append(slot(x.seq(strings.quoted(language), _COLON), value, False, inside))
        body = self._container(shape, slots, rest)
        reordered = [name for name in names if name in required] != list(shape.required)
        if reordered and all(list(members.named) == sorted(members.named) for members in shape.members):
            # Some tool has probably sorted the properties, and `required` is what is left of the author's order.
            by_name = dict(zip(names, slots, strict=True))
            slots = [by_name[name] for name in dict.fromkeys([*shape.required, *names])]
            body = x.alt(body, self._container(shape, slots, rest))
        return x.rule(body, unenforced) if unenforced else body

    def _key_classes(self, keys: Expr, languages: list[Expr]) -> list[tuple[Expr, list[Any]]] | None:
        """The keys divided by which of the languages they are in; None if that makes too many classes."""
        classes: list[tuple[Expr, list[Any]]] = [] if self._derivatives.is_empty(keys) else [(keys, [])]
        for language in dict.fromkeys(languages):
            inside = [(x.both([part, language]), [*matched, language]) for part, matched in classes]
            outside = [(x.both([part], [language]), matched) for part, matched in classes]
            classes = [(part, matched) for part, matched in inside + outside if not self._derivatives.is_empty(part)]
            if len(classes) > _MAX_KEY_CLASSES:
                return None
        return classes


def _scalars(values: Sequence[Any]) -> Expr:
    integers = [int(value) for value in values if isinstance(value, float) and value.is_integer()]
    return x.lexeme(x.literals(json.dumps(value, ensure_ascii=False) for value in [*values, *integers]))


def _distinct(values: list[Any], minimum: int, maximum: int | None) -> Expr:
    """An array that takes each of a few values at most once."""

    @cache
    def rest(left: frozenset[int]) -> Expr:
        count = len(values) - len(left)
        alternatives = [x.lexeme(x.literal("]"))] if count >= minimum else []
        for index in left if count != maximum else ():
            alternatives.append(x.seq(COMMA if count else EMPTY, _scalars([values[index]]), rest(left - {index})))
        return x.rule(x.alt(*alternatives))

    return x.seq(x.lexeme(x.literal("[")), rest(frozenset(range(len(values)))))
