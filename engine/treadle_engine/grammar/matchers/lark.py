"""Write an expression in the Lark notation that both matchers read."""

import json
from typing import NamedTuple

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.automata import automaton, is_wide
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import Expr, Rule
from treadle_engine.grammar.limits import tick
from treadle_types.errors import SchemaError

_FAST_STATES, _MAX_STATES = 1000, 20_000


class LarkGrammar(NamedTuple):
    """A grammar as the matchers' compilers take it."""

    text: str
    named: dict[str, str]  # the Lark grammars that the text refers to as @name
    intersects: bool = False  # has patterns that must hold together, which even when short can take for ever to compile


def write(root: Expr, lexer: bool) -> LarkGrammar:
    """For llguidance's `lexer`, lexemes become terminals. xgrammar has no lexer, and no "and" or "not"."""
    return _Writer(lexer).write(root)


class _Writer:
    """Names each expression when it is first referred to, and writes its definition afterwards."""

    def __init__(self, lexer: bool) -> None:
        self._lexer = lexer
        self._names: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._todo: list[Expr] = []
        self._named: dict[str, str] = {}
        self._automata: dict[Expr, Expr | None] = {}
        self._intersects = False
        self._derivatives = Derivatives()

    def write(self, root: Expr) -> LarkGrammar:
        self._lines.append(f"start: {self._refer(root)}")
        while self._todo:
            tick()
            expr = self._todo.pop()
            self._lines.append(f"{self._names[expr]}: {self._define(expr)}")
        return LarkGrammar("\n".join(self._lines), self._named, self._intersects)

    def _refer(self, expr: Expr) -> str:
        """Each compound expression is named, so sharing is kept and the text does not nest."""
        if isinstance(expr, x.Lexeme):
            expr = expr.part
        if not self._lexer and expr.regular and not isinstance(expr, (x.Literal, x.Chars)):
            # xgrammar works out masks ahead only within a rule: a hundred times faster, in a string, than across them.
            if expr not in self._automata:
                self._automata[expr] = automaton(expr, self._derivatives, _FAST_STATES) if is_wide(expr) else None
            expr = self._automata[expr] or expr
        if isinstance(expr, x.Chars):
            return "/[" + "".join(_range(*pair) for pair in expr.ranges) + "]/"
        if isinstance(expr, x.Literal):
            return _literal(expr.text)
        if expr not in self._names:
            self._names[expr] = ("T" if expr.regular and self._lexer else "r") + str(len(self._names))
            self._todo.append(expr)
        return self._names[expr]

    def _series(self, expr: Expr) -> str:
        parts: list[str] = []
        while isinstance(expr, x.Seq) and (not parts or expr not in self._names):
            parts.append(self._refer(expr.head))
            expr = expr.tail
        return " ".join([*parts, self._refer(expr)])

    def _define(self, expr: Expr) -> str:
        match expr:
            case x.ObjectMembers() if self._lexer:
                return self._record(expr)
            case x.Rule():
                return self._series(expr.body) if isinstance(expr.body, Rule) else self._define(expr.body)
            case x.Alt():
                return " | ".join(map(self._series, expr.options))
            case x.Rep():
                counts = expr.minimum, expr.maximum
                sign = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get(counts)
                return self._refer(expr.part) + (sign or f"{{{expr.minimum},{expr.maximum or ''}}}")
            case x.Intersection() if self._lexer:
                self._intersects |= len(expr.wanted) > 1 or not all(map(_is_plain, expr.unwanted))
                return " & ".join([*map(self._refer, expr.wanted), *("~" + self._refer(e) for e in expr.unwanted)])
            case x.Intersection():
                if (rules := automaton(expr, self._derivatives, _MAX_STATES)) is None:
                    raise SchemaError("a pattern, with its length limits, is too complex for a grammar")
                return self._refer(rules)
            case x.TokenSet():
                return f"<[{','.join(map(str, expr.ids))}]>"
            case x.Lark():
                self._named[name := f"g{len(self._named)}"] = expr.text
                return "@" + name
        return self._series(expr)

    def _record(self, record: x.ObjectMembers) -> str:
        """llguidance's rules take a 64-bit parameter, which here has a bit for each optional member written."""
        name, (comma, closer) = self._names[record], map(self._refer, record.punctuation)
        runs: list[list[tuple[str, int]]] = [[]]  # the optional members before each required one, with their bits
        required: list[str] = []
        for index, member in enumerate(record.members):
            if record.required >> index & 1:
                required.append(self._series(member))
                runs.append([])
            else:
                runs[-1].append((self._series(member), index - len(required)))
        runs[-1] = [member for run in runs for member in run]
        for stage, run in enumerate(runs):  # rule `a` writes a member, and `b` is for just after one
            alternatives = [f"{member} {name}b{stage}::set_bit({bit}) %if bit_clear({bit})" for member, bit in run]
            after = f"{comma} {name}a{stage}::_"
            if stage < len(required):
                alternatives.append(f"{required[stage]} {name}b{stage + 1}::_")
            else:
                further_members = self._refer(x.rep(x.seq(record.punctuation[0], record.extra))) if record.extra else ""
                after = f"{further_members} {closer} | {further_members} {after} %if bit_count_le(_, {len(run) - 1})"
            self._lines += [f"{name}a{stage}::_ : {' | '.join(alternatives)}", f"{name}b{stage}::_ : {after}"]
        if required:
            return f"{name}a0::0"
        return f"{closer} | {name}a0::0" + (f" | {self._series(record.extra)} {name}b0::0" if record.extra else "")


def _is_plain(expr: Expr) -> bool:
    """Made of fixed texts and "anything", as stops and property names are."""
    if isinstance(expr, (x.Seq, x.Alt)):
        return all(map(_is_plain, x.children(expr)))
    return expr is x.ANY_TEXT or isinstance(expr, x.Literal)


def _literal(text: str) -> str:
    # xgrammar ends a string at a NUL, and llguidance refuses a bare DEL.
    if "\0" in text:
        return "(" + r" /[\x00]/ ".join(map(_literal, text.split("\0"))) + ")"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _range(low: int, high: int) -> str:
    def spelled(code: int) -> str:
        return rf"\x{code:02x}" if code < 0x80 else rf"\u{code:04x}" if code < 0x10000 else rf"\U{code:08x}"

    return spelled(low) if low == high else f"{spelled(low)}-{spelled(high)}"
