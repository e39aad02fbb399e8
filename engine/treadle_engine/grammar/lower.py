"""Lowers a grammar tree to an expression, for one vocabulary."""

from treadle_engine.grammar import ebnf, tags
from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.expr import ANY_TEXT, EMPTY, NOTHING, Expr
from treadle_engine.grammar.limits import GrammarLimits, tick
from treadle_engine.grammar.schema.document import load_json
from treadle_engine.grammar.schema.formats import FORMATS
from treadle_engine.grammar.schema.values import analyse
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError
from treadle_types.grammar import Free, GrammarText, Json, Marker, Node, OneOf, Regex, Repeat, Series, Text


class Lowering:
    """A grammar as `expr`: regular text and atoms (`TokenSet`, `Lark`, and a `Rule` for JSON or recursive EBNF)."""

    def __init__(self, node: Node, vocabulary: Vocabulary, limits: GrammarLimits) -> None:
        self._vocabulary, self._limits = vocabulary, limits
        self._known: dict[int, tuple[Node, Expr]] = {}
        self._json: dict[str, Expr] = {}
        self.unenforced: set[str] = set()
        self.has_ebnf = self.has_lark = False
        self.expr = self._lower(node)
        if self.expr is NOTHING:
            raise SchemaError("no text can satisfy the grammar")

    def _lower(self, node: Node) -> Expr:
        if id(node) not in self._known:
            tick()
            self._known[id(node)] = node, self._lower_uncached(node)
        return self._known[id(node)][1]

    def _checked(self, text: str, subject: str) -> str:
        self._limits.check_size(text, subject)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SchemaError(f"the {subject} holds a lone surrogate") from None
        return text

    def _lower_uncached(self, node: Node) -> Expr:
        match node:
            case Text():
                return x.literal(self._checked(node.text, "text"))
            case Marker():
                return x.seq(*map(self._marker_part, self._vocabulary.split_marker(self._checked(node.text, "text"))))
            case Regex():
                return patterns.whole(self._checked(node.pattern, "regex"))
            case Json():
                if node.schema not in self._json:
                    analysis = analyse(node.schema, self._limits)
                    self.unenforced.update(analysis.unenforced)
                    self._json[node.schema] = x.rule(analysis.expr)
                return self._json[node.schema]
            case Free():
                stops = x.alt(*(x.literal(self._checked(stop, "text")) for stop in node.stops if stop))
                start = NOTHING if node.unless is None else patterns.whole(node.unless)
                wanted = [patterns.whole(self._checked(pattern, "regex")) for pattern in node.patterns]
                wanted += [patterns.whole(FORMATS[node.format])] if node.format in FORMATS else []
                return x.both(wanted, [x.seq(ANY_TEXT, stops, ANY_TEXT), x.seq(start, ANY_TEXT)])
            case GrammarText():
                return self._source(node.syntax, self._checked(node.text, "grammar"))
            case Series():
                return x.seq(*map(self._lower, node.parts))
            case OneOf():
                options = [self._lower(option) for option in node.options]
                texts = [option.text for option in options if isinstance(option, x.Literal)]
                return x.literals(texts) if len(texts) == len(options) else x.alt(*options)
            case Repeat():
                return x.rep(self._lower(node.part), max(node.minimum, 0), node.maximum)
        raise SchemaError(f"a {type(node).__name__} is not a grammar")

    def _marker_part(self, part: str | int) -> Expr:
        if isinstance(part, str):
            return x.literal(part)
        # A token that ends the sequence is never walked over: it is allowed wherever the grammar may end.
        return EMPTY if part in self._vocabulary.eos_ids else x.tokens([part])

    def _source(self, syntax: str, text: str) -> Expr:
        if syntax == "ebnf":
            expr = ebnf.parse(text)
            self.has_ebnf |= not expr.regular
            return expr
        if syntax == "lark":
            self.has_lark = True
            return x.Lark(False, False, text)
        return self._lower(tags.read(load_json(text, "structural tag", self._limits), self._token_text))

    def _token_text(self, token: int) -> str:
        if not 0 <= token < self._vocabulary.size:
            raise SchemaError(f"the structural tag names token {token}, which is not in the vocabulary")
        return self._vocabulary.spellings[token].removeprefix(SPECIAL).decode(errors="replace")
