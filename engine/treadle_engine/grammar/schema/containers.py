"""The inside of an array or object, as an automaton that passes its slots in order.

A state is how many members have been written and which clauses are still open. This is what keeps `dependencies`,
`not` and overlapping `oneOf` from multiplying into one whole object for each way to satisfy them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr
from treadle_engine.grammar.limits import tick
from treadle_engine.grammar.schema.document import ANY
from treadle_engine.grammar.schema.shapes.shape import Shape, Term, Terms, joined

COMMA = x.lexeme(x.literal(", "))
_MAX_ALTERNATIVES = 48  # sets of open clauses at one slot
_MAX_OPTIONAL = 64  # bits in the parameter of a llguidance rule

Open = frozenset[int]  # indices into the shape's clauses
_State = tuple[int, Open]


class TooManyAlternativesError(Exception):
    """Enforcing the clauses would make the grammar too large, so they are left to validation."""


class Slot(NamedTuple):
    """A place for a member or an item."""

    key: Expr
    value: Terms
    required: bool = False
    closes: Sequence[tuple[int, Term]] = ()  # a clause, and a value here that satisfies it
    absence_closes: Open = frozenset()


class Container:
    """Builds the expression of an array or object.

    `slots` come at most once each and in order; then `rest` come in any order and number.
    """

    def __init__(self, shape: Shape, slots: list[Slot], rest: list[Slot], value: Callable[[Terms], Expr]) -> None:
        self._shape, self._slots, self._value = shape, slots, value
        self._rest = [slot for slot in rest if value(slot.value) is not NOTHING]
        self._is_object = shape.kind == "object"
        self._opener, self._closer = (x.lexeme(x.literal(c)) for c in ("{}" if self._is_object else "[]"))
        self._extra = x.alt(*(x.seq(slot.key, value(slot.value)) for slot in self._rest))
        # A maximum that cannot be exceeded is dropped, since counting adds states.
        self._maximum = None if not self._rest and (shape.maximum or 0) >= len(slots) else shape.maximum
        self._endings: dict[Open, Expr] = {}

    def build(self) -> Expr:
        """The whole container's expression. It finds the states slot by slot, and then joins them from the end."""
        clauses = frozenset(range(len(self._shape.clauses)))
        start = 0, clauses - self._always_closed() if clauses else clauses
        last_chance = {clause: i for i, slot in enumerate(self._slots) for clause in self._closable(slot)}
        last_chance |= {clause: len(self._slots) for slot in self._rest for clause in self._closable(slot)}
        layers: list[dict[_State, list[tuple[Expr, _State]]]] = []
        states = [start]
        for index, slot in enumerate(self._slots):
            expired = {clause for clause in start[1] if last_chance.get(clause, -1) <= index}
            layer = {s: [move for move in self._moves(slot, *s) if expired.isdisjoint(move[1][1])] for s in states}
            layers.append(layer)
            states = list(dict.fromkeys(state for moves in layer.values() for _, state in moves))
            if len({still_open for _, still_open in states}) > _MAX_ALTERNATIVES:
                raise TooManyAlternativesError
        onward = {state: self._tail(*state) for state in states}
        for index, layer in reversed(list(enumerate(layers))):
            following, onward = onward, {}
            for state, moves in layer.items():
                alternatives = [x.seq(text, following[target]) for text, target in moves]
                if not self._is_object and index >= self._shape.minimum and not state[1]:
                    alternatives.append(self._closer)
                onward[state] = alternatives[0] if len(alternatives) == 1 else x.rule(x.alt(*alternatives))
        plain = self._is_object and not clauses and not self._shape.minimum and self._maximum is None
        body = onward[start]
        return x.seq(self._opener, self._with_any_order(body) if plain and body is not NOTHING else body)

    def _with_any_order(self, ordered: Expr) -> Expr:
        """Lets optional properties come out of order.

        A model that skips one may come back to it. Its value would otherwise be lost, or be written under a misspelt
        key.
        """
        slots = [slot for slot in self._slots if slot.key is not NOTHING and self._value(slot.value) is not NOTHING]
        required = sum(slot.required << index for index, slot in enumerate(slots))
        if not 0 < len(slots) - required.bit_count() <= _MAX_OPTIONAL:
            return ordered
        members = tuple(x.seq(slot.key, self._value(slot.value)) for slot in slots)
        extra = self._extra if self._rest else None
        return x.ObjectMembers(
            False, False, ordered, members=members, required=required, extra=extra, punctuation=(COMMA, self._closer)
        )

    def _closable(self, slot: Slot) -> list[int]:
        """The clauses that this slot can satisfy, by its value or by its absence."""
        closable = [clause for clause, term in slot.closes if self._value(joined(slot.value, (term,))) is not NOTHING]
        return closable if slot.required else [*closable, *slot.absence_closes]

    def _implies(self, all_terms: Terms, term: Term) -> bool:
        """Whether every value that satisfies `all_terms` also satisfies `term`."""
        return term == Term(ANY) or self._value(joined(all_terms, (term.opposite(),))) is NOTHING

    def _always_closed(self) -> set[int]:
        """The clauses that hold whatever is written."""
        closed: set[int] = set()
        for slot in self._slots:
            if slot.absence_closes and self._value(slot.value) is NOTHING:
                closed |= slot.absence_closes
            for clause, term in slot.closes:
                if (slot.required or clause in slot.absence_closes) and self._implies(slot.value, term):
                    closed.add(clause)
        return closed

    def _value_options(self, slot: Slot, still_open: Open) -> list[tuple[Terms, Open]]:
        """Values for a slot, each with the clauses that it leaves open. They may overlap."""
        options = [(slot.value, still_open)] if self._value(slot.value) is not NOTHING else []
        for clause, term in slot.closes:
            for index, (all_terms, left) in enumerate(options[:]):
                if clause not in left:
                    continue
                if self._implies(all_terms, term):
                    options[index] = all_terms, left - {clause}
                elif self._value(narrower := joined(all_terms, (term,))) is not NOTHING:
                    options.append((narrower, left - {clause}))
            if len(options) > _MAX_ALTERNATIVES:
                raise TooManyAlternativesError
        return options

    def _moves(self, slot: Slot, count: int, still_open: Open) -> list[tuple[Expr, _State]]:
        """The transitions at a slot: each is the text written, and the next state."""
        tick()
        moves = []
        if slot.key is not NOTHING and (self._maximum is None or count < self._maximum):
            counted = count + 1 if self._maximum is not None else min(count + 1, max(self._shape.minimum, 1))
            for all_terms, left in self._value_options(slot, still_open):
                moves.append((x.seq(COMMA if count else EMPTY, slot.key, self._value(all_terms)), (counted, left)))
        if self._is_object and not slot.required:
            moves.append((EMPTY, (count, still_open - slot.absence_closes)))
        return moves

    def _tail(self, count: int, still_open: Open) -> Expr:
        """What may follow the last slot: any further members or items, and the closing bracket."""
        minimum, maximum = max(self._shape.minimum - count, 0), None if self._maximum is None else self._maximum - count
        counted = "Properties" if self._is_object else "Items"
        # A grammar cannot keep an unnamed key from coming twice, and the two would count as one.
        unenforced = ["min" + counted] if minimum > 1 and (self._is_object or still_open) else []
        if maximum == 0 or (maximum is not None and maximum < minimum):
            return NOTHING if minimum or still_open else self._closer
        if still_open:
            unenforced += [] if maximum is None else ["max" + counted]
            return x.rule(x.seq(COMMA if count else EMPTY, self._ending(still_open)), unenforced)
        further = x.rep(x.seq(COMMA, self._extra), max(minimum - 1, 0), None if maximum is None else maximum - 1)
        at_least_one = x.seq(COMMA if count else EMPTY, self._extra, further, self._closer)
        return x.rule(at_least_one if minimum else x.alt(at_least_one, self._closer), unenforced)

    def _ending(self, still_open: Open) -> Expr:
        """One or more of the rest, which close these clauses."""
        if still_open not in self._endings:
            if len(self._endings) > _MAX_ALTERNATIVES or len(still_open) > _MAX_ALTERNATIVES:
                raise TooManyAlternativesError
            alternatives = []
            for slot in self._rest:
                for all_terms, left in self._value_options(slot, still_open):
                    if left != still_open:
                        member = x.seq(slot.key, self._value(all_terms))
                        further = x.seq(x.rep(x.seq(COMMA, self._extra)), self._closer)
                        alternative = x.seq(member, x.seq(COMMA, self._ending(left)) if left else further)
                        # The same key could come again, and replace the value that closed the clause.
                        overridable = still_open - left if self._is_object and all_terms != slot.value else ()
                        alternatives.append(
                            x.rule(alternative, (self._shape.clauses[clause].keyword for clause in overridable))
                        )
            self._endings[still_open] = x.rule(x.seq(x.rep(x.seq(self._extra, COMMA)), x.alt(*alternatives)))
        return self._endings[still_open]
