"""Brzozowski derivatives: the expression that is left to match after a character."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr
from treadle_engine.grammar.limits import tick

_SEARCHED_STATES = 2000


class Derivatives:
    """Computes and caches derivatives. A symbol is a code point, or `~token` for a token matched by its id."""

    def __init__(self, strict_order: bool = True) -> None:
        self._strict_order = strict_order  # whether an object's members must come in the schema's order
        self._unfolded: dict[Expr, Expr] = {}
        self._cuts: dict[Expr, tuple[int, ...]] = {}
        self._after: dict[tuple[Expr, int], Expr] = {}

    def __len__(self) -> int:
        return len(self._after)

    def after(self, expr: Expr, symbol: int) -> Expr:
        key = expr, (bisect_right(self.cuts(expr), symbol) if symbol >= 0 else symbol)
        rest = self._after.get(key)
        if rest is None:
            rest = self._after[key] = self._derive(expr, symbol)
        return rest

    def _derive(self, expr: Expr, symbol: int) -> Expr:
        match expr:
            case x.Seq():
                rest = x.seq(self.after(expr.head, symbol), expr.tail)
                return x.alt(rest, self.after(expr.tail, symbol)) if expr.head.nullable else rest
            case x.Literal():
                return x.literal(expr.text[1:]) if expr.text and ord(expr.text[0]) == symbol else NOTHING
            case x.Chars():
                return EMPTY if bisect_right(self.cuts(expr), symbol) % 2 else NOTHING
            case x.Alt():
                return x.alt(*[self.after(option, symbol) for option in expr.options])
            case x.Rep():
                further = x.rep(expr.part, max(expr.minimum - 1, 0), None if expr.maximum is None else expr.maximum - 1)
                return x.seq(self.after(expr.part, symbol), further)
            case x.Intersection():
                wanted = [self.after(part, symbol) for part in expr.wanted]
                return x.both(wanted, [self.after(part, symbol) for part in expr.unwanted])
            case x.Lexeme():
                return self.after(expr.part, symbol)
            case x.Rule() | x.PartialObject():
                return self.after(self._body(expr), symbol)
            case x.TokenSet():
                return EMPTY if ~symbol in expr.ids else NOTHING
        raise TypeError(type(expr).__name__)

    def _body(self, expr: x.Rule | x.PartialObject) -> Expr:
        if isinstance(expr, x.Rule) and (self._strict_order or not isinstance(expr, x.ObjectMembers)):
            return expr.body
        if expr not in self._unfolded:
            self._unfolded[expr] = (
                x.unfold(expr.record, expr.written) if isinstance(expr, x.PartialObject) else x.unfold(expr)
            )
        return self._unfolded[expr]

    def cuts(self, expr: Expr) -> tuple[int, ...]:
        """Code points that divide the characters into ranges, within each of which the derivative is the same."""
        cuts = self._cuts.get(expr)
        if cuts is None:
            if isinstance(expr, x.Literal):
                cuts = (ord(expr.text[0]), ord(expr.text[0]) + 1) if expr.text else ()
            elif isinstance(expr, x.Chars):
                cuts = tuple(cut for low, high in expr.ranges for cut in (low, high + 1))
            elif isinstance(expr, x.Seq) and not expr.head.nullable:
                cuts = self.cuts(expr.head)
            elif isinstance(expr, (x.Rule, x.PartialObject)):
                cuts = self.cuts(self._body(expr))
            else:
                cuts = tuple(sorted(set[int]().union(*map(self.cuts, x.children(expr)))))
            self._cuts[expr] = cuts
        return cuts

    def moves(self, expr: Expr) -> Iterator[tuple[int, int, Expr]]:
        """Yields each range of characters that may come first, with its derivative."""
        tick()
        for low, end in pairwise(self.cuts(expr)):
            if low <= x.LAST_CHAR and (rest := self.after(expr, low)) is not NOTHING:
                yield low, end - 1, rest

    def matches(self, expr: Expr, text: str) -> bool:
        for character in text:
            tick()
            code = ord(character)
            expr = self.after(expr, 0xFFFD if 0xD800 <= code <= 0xDFFF else code)
            if expr is NOTHING:
                return False
        return expr.nullable

    def is_empty(self, expr: Expr) -> bool:
        """True if no text matches a regular expression; False if one does, or the search grew too long."""
        seen, todo = {expr}, [expr]
        while todo:
            state = todo.pop()
            if state.nullable or len(seen) > _SEARCHED_STATES:
                return False
            for _, _, rest in self.moves(state):
                if rest not in seen:
                    seen.add(rest)
                    todo.append(rest)
        return True
