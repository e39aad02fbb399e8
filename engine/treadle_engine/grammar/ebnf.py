"""EBNF as llama.cpp (GBNF) and xgrammar write it: `name ::= ...`, starting from `root`."""

import re
from itertools import groupby

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.expr import NOTHING, Expr, Rule
from treadle_engine.grammar.limits import tick
from treadle_types.errors import SchemaError

_WORD = re.compile(
    r"""\s+|\#.*|(::=|[\w-]+|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\[(?:[^\]\\]|\\.)*+\]|\{[\d\s,]*+\}|\S)"""
)
_COUNT = re.compile(r"\{\s*(\d{1,9})\s*(?:(,)\s*(\d{0,9})\s*)?\}")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(text: str) -> Expr:
    """Rules that are not recursive are inlined, so a grammar with no recursion is one regular expression."""
    words = [word for word in _WORD.findall(text) if word]
    starts = [index - 1 for index, word in enumerate(words) if word == "::="]
    if starts[:1] != [0]:
        raise SchemaError("an EBNF grammar must start with a rule, as in: root ::= ...")
    bodies: dict[str, list[str]] = {}
    for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
        if words[start] in bodies:
            raise SchemaError(f"the EBNF rule {words[start][:60]!r} is defined twice")
        bodies[words[start]] = words[start + 2 : end][::-1]
    rules = _Rules(bodies, set())
    root = rules.named("root")
    while not root.regular and (non_terminating := x.endless(root)):
        rules = _Rules(bodies, rules.endless | {name for name, rule in rules.known.items() if rule in non_terminating})
        root = rules.named("root")
    return root


class _Rules:
    """Parses rules as they are first named. The `endless` ones, which no finite text matches, become `NOTHING`."""

    def __init__(self, bodies: dict[str, list[str]], endless: set[str]) -> None:
        self._bodies, self.endless = bodies, endless
        self.known: dict[str, Expr] = dict.fromkeys(endless, NOTHING)

    def named(self, name: str) -> Expr:
        if name not in self.known:
            if name not in self._bodies:
                raise SchemaError(f"the EBNF grammar has no rule {name[:60]!r}")
            rule = self.known[name] = Rule(False, False, NOTHING)
            words = self._bodies[name][:]
            rule.body = self._options(words, name)
            if words:
                raise SchemaError(f"the EBNF rule {name[:60]!r} has an unmatched )")
            self.known[name] = rule.body if rule.body.regular and rule.body is not NOTHING else rule
        return self.known[name]

    def _options(self, words: list[str], name: str) -> Expr:
        """Takes its words from the end of the list."""
        options: list[list[Expr]] = [[]]
        while words and words[-1] != ")":
            tick()
            word, parts = words.pop(), options[-1]
            if word == "|":
                options.append([])
            elif parts and word in _SIGNS:
                parts[-1] = x.rep(parts[-1], *_SIGNS[word])
            elif parts and (count := _COUNT.fullmatch(word)):
                maximum = count[3] if count[2] else count[1]
                parts[-1] = x.rep(parts[-1], int(count[1]), int(maximum) if maximum else None)
            elif word == "(":
                parts.append(self._options(words, name))
                if not words:
                    raise SchemaError(f"the EBNF rule {name[:60]!r} has an unclosed (")
                words.pop()
            elif word[0] in "\"'" and len(word) > 1:
                parts.append(patterns.whole(re.sub(r"(\\.)|(\W)", lambda m: m[1] or "\\" + m[2], word[1:-1])))
            elif word[0] == "[" and len(word) > 1:
                parts.append(patterns.whole(word))
            elif word == ".":
                parts.append(x.ANY_CHAR)
            elif word[0].isalnum() or word[0] == "_":
                parts.append(self.named(word))
            else:
                raise SchemaError(f"the EBNF rule {name[:60]!r} has an unexpected {word[:20]!r}")
        return x.alt(*map(_joined, options))


def _joined(parts: list[Expr]) -> Expr:
    """Beside recursive rules, each run of regular parts is kept whole, which makes its masks quick."""
    runs = [x.seq(*run) for _, run in groupby(parts, lambda part: part.regular)]
    return x.seq(*(x.lexeme(run) if run.regular and len(runs) > 1 else run for run in runs))
