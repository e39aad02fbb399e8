"""Fit a grammar to llguidance's lexer, which takes the longest match and never goes back.

All the text between two atoms becomes one lexeme, so that free text gives way to the marker after it. But a lexeme
ends at the fixed text that closes a turn of a wide loop, such as a call to one of many tools: otherwise each pair of
tools would need its own.
"""

from __future__ import annotations

from collections import deque
from functools import cache

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Alt, Expr, Lark, Rep, Rule, Seq, TokenSet
from treadle_engine.grammar.limits import tick

_CHECKED_STATES = 2000
_WIDE_LOOP = 24
_ANY_VALUE = -(1 << 40)  # the symbol that stands for a whole JSON value or Lark grammar
_Paths = dict[tuple[Expr, Expr], Expr]  # (an atom, what follows it) -> the text before it


def with_lexemes(root: Expr) -> Expr:
    """The same language, as left-recursive rules, which an Earley parser follows in constant time a step."""

    @cache
    def split(expr: Expr) -> tuple[Expr, _Paths]:
        """The texts of `expr` that hold no atom, and the ways to its first atom."""
        tick()
        if expr.regular:
            return expr, {}
        paths: _Paths = {}

        def add(before: Expr, part: Expr, after: Expr) -> Expr:
            plain, inner = split(part)
            for (atom, rest), text in inner.items():
                key = atom, x.seq(rest, after)
                paths[key] = x.alt(paths.get(key, NOTHING), x.seq(before, text))
            return x.seq(before, plain)

        if isinstance(expr, Alt):
            return x.alt(*[add(EMPTY, option, EMPTY) for option in expr.options]), paths
        if isinstance(expr, Seq):
            plain = EMPTY
            while isinstance(expr, Seq) and not expr.regular and plain is not NOTHING:
                head, plain, expr = expr.head, add(plain, expr.head, expr.tail), expr.tail
                if isinstance(head, x.Literal) and plain is not NOTHING and opens_wide_loop(expr):
                    paths[EMPTY, expr] = x.alt(paths.get((EMPTY, expr), NOTHING), plain)
                    return NOTHING, paths
            return (plain if plain is NOTHING else add(plain, expr, EMPTY)), paths
        if isinstance(expr, Rep):
            plain = split(expr.part)[0]
            for done in range((expr.maximum or max(expr.minimum, 1)) if plain is not NOTHING else 1):
                after = x.rep(expr.part, max(expr.minimum - done - 1, 0), expr.maximum and expr.maximum - done - 1)
                add(x.rep(plain, done, done if expr.maximum else None), expr.part, after)
            return x.rep(plain, expr.minimum, expr.maximum), paths
        return NOTHING, {(expr, EMPTY): EMPTY}

    @cache
    def opens_wide_loop(expr: Expr) -> bool:
        while isinstance(expr, Seq) and expr.head.regular and expr.head.nullable:
            expr = expr.tail
        loop = expr.head if isinstance(expr, Seq) else expr
        return isinstance(loop, Rep) and len({rest for _, rest in split(loop)[1]}) > _WIDE_LOOP

    reached = {root: Rule(False, False, EMPTY)}  # what is left -> the texts that leave it
    arrivals: dict[Expr, list[Expr]] = {root: [EMPTY]}
    todo, endings = [root], []
    while todo:
        state = todo.pop()
        plain, paths = split(state)
        endings.append(x.seq(reached[state], x.lexeme(plain)))
        for (atom, rest), text in paths.items():
            if rest not in reached:
                reached[rest] = Rule(False, False, EMPTY)
                todo.append(rest)
            arrivals.setdefault(rest, []).append(x.seq(reached[state], x.lexeme(text), atom))
    for state, rule in reached.items():
        rule.body = x.alt(*arrivals[state])
    return x.alt(*endings)


class _OpaqueValueDerivatives(Derivatives):
    """Steps over JSON values, not into them."""

    def cuts(self, expr: Expr) -> tuple[int, ...]:
        return () if isinstance(expr, (Rule, Lark)) else super().cuts(expr)

    def _derive(self, expr: Expr, symbol: int) -> Expr:
        if isinstance(expr, (Rule, Lark)):
            return EMPTY if symbol == _ANY_VALUE else NOTHING
        return super()._derive(expr, symbol)


def is_ambiguous_for_lexer(root: Expr) -> bool:
    """Whether a character could belong either to a JSON value or to the text beside it, which the lexer misreads.

    A misreading only ever blocks text, so a grammar too large to search to the end counts as unambiguous.
    """
    if next(x.find(root, Rule), None) is None:
        return False
    outside, inside = _OpaqueValueDerivatives(), Derivatives()

    @cache
    def first_atoms(expr: Expr) -> frozenset[Expr]:
        if expr.regular or isinstance(expr, (Rule, Lark, TokenSet)):
            return frozenset(() if expr.regular else (expr,))
        parts = (expr.head,) if isinstance(expr, Seq) and not expr.head.nullable else x.children(expr)
        return frozenset().union(*map(first_atoms, parts))

    @cache
    def openers(value: Expr) -> set[int]:
        return {ord(c) for c in '{["-0123456789tfn' if inside.after(value, ord(c)) is not NOTHING}

    seen, todo = {root}, deque([root])
    while todo and len(seen) < _CHECKED_STATES:
        state = todo.popleft()
        atoms = first_atoms(state)
        onward = [rest for _, _, rest in outside.moves(state)]
        if atoms:
            starts = {code for atom in atoms if isinstance(atom, Rule) for code in openers(atom)}
            after = outside.after(state, _ANY_VALUE)
            if any(outside.after(state, code) is not NOTHING for code in starts):
                return True
            is_number = not starts.isdisjoint(b"-0123456789")
            if is_number and any(outside.after(after, code) is not NOTHING for code in b"0123456789.eE"):
                return True
            onward += [after, *(outside.after(state, ~atom.ids[0]) for atom in atoms if isinstance(atom, TokenSet))]
        for rest in onward:
            if not rest.regular and rest not in seen:
                seen.add(rest)
                todo.append(rest)
    return False
