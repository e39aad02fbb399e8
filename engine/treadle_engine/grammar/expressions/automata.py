"""Regular expressions as rules, one for each state, for a matcher that has no lexer."""

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr, Rule
from treadle_types.errors import SchemaError


def is_wide(expr: Expr) -> bool:
    """Whether it has a class of characters as large as an alphabet, so that much of a vocabulary may match."""
    seen, todo = {expr}, [expr]
    while todo:
        part = todo.pop()
        if isinstance(part, x.Chars) and sum(high - low + 1 for low, high in part.ranges) >= 26:
            return True
        todo += (fresh := set(x.children(part)) - seen)
        seen |= fresh
    return False


def automaton(start: Expr, derivatives: Derivatives, maximum: int) -> Rule | None:
    """A rule for each state from which the text can still be finished; None if there are more than `maximum`."""
    moves: dict[Expr, dict[Expr, list[tuple[int, int]]]] = {}
    sources: dict[Expr, list[Expr]] = {start: []}
    todo = [start]
    while todo:
        state = todo.pop()
        moves[state] = {}
        for low, high, rest in derivatives.moves(state):
            moves[state].setdefault(rest, []).append((low, high))
            if rest not in sources:
                todo.append(rest)
            sources.setdefault(rest, []).append(state)
        if len(moves) > maximum:
            return None
    todo, rules = [state for state in moves if state.nullable], dict[Expr, Rule]()
    while todo:
        if (state := todo.pop()) not in rules:
            rules[state] = Rule(state.nullable, False, NOTHING)
            todo += sources[state]
    if start not in rules:
        raise SchemaError("no text can satisfy a pattern in the grammar")
    for state, rule in rules.items():
        onward = {rest: ranges for rest, ranges in moves[state].items() if rest in rules}
        alternatives = [
            x.seq(x.chars(ranges), rest if rest is EMPTY else rules[rest]) for rest, ranges in onward.items()
        ]
        rule.body = x.alt(EMPTY if state.nullable else NOTHING, *alternatives)
    return rules[start]
