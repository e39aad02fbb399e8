"""Every kind of node, under both matchers, with no tokenizer."""

import itertools
import json
import random
import re

import pytest

from tests.engine.grammar.walking import program_of, takes, wander
from treadle.structured.grammar import Grammar
from treadle_types.errors import SchemaError
from treadle_types.grammar import Free, GrammarText, Json, Marker, OneOf, Regex, Repeat, Series, Text

NUMBER, OBJECT = Json('{"type": "integer"}'), Json('{"type": "object"}')
SUMS = 'root ::= sum  # left-recursive\nsum ::= sum "+" term\n  | term\nterm ::= [0-9]{1,2} | "(" sum ")"'
LARK = GrammarText('start: item ("," item)*\nitem: WORD | "[" start "]"\nWORD: /[a-z]+/', "lark")
CALL = {"begin": "<f=a>", "end": "</f>"}


def tag(inner=None, **fields):
    return GrammarText(
        json.dumps({"type": "structural_tag", **({"format": inner} if inner else fields)}), "structural_tag"
    )


def after_thought(node):
    return Series((Free(("</think>",)), Marker("</think>"), node))


CASES = {
    "text": (Text('a"\\\0\x7fé\n/'), ['a"\\\0\x7fé\n/'], ["a"]),
    "choices": (OneOf((Text("no"), Text("none"), Text(""))), ["no", "none", ""], ["non"]),
    "regex": (Regex(r"^(?i:ab)\d{2,3}[^/]$"), ["aB12é", "AB1234"], ["ab1x", "ab12/"]),
    "neighbours share characters": (Series((Regex("[a-z]+"), Text("ing"))), ["singing"], ["ing"]),
    "free": (after_thought(NUMBER), ["a</th</think>1", "</think>2"], ["a</think>b</think>1", "a"]),
    "free with patterns": (Free(("x",), ("(?s:.){2,3}",), r"\s*\["), ["a[", " é\n"], [" [", "ax", "a", "abcd"]),
    "free with a format": (Free(format="ipv4"), ["10.0.0.1"], ["10.0.0.256"]),
    "calls amid text": (
        Series((Free(("<c>",)), Repeat(Series((Marker("<c>"), OBJECT, Marker("</c>"), Free(("<c>",)))), 0, 2))),
        ["<c", 'a<c>{"<c>": 1}</c>b<c>{}</c>'],
        ["<c>", "<c>{}</c>" * 3],
    ),
    "counted mix": (
        Repeat(OneOf((Text("x"), Json('{"const": []}'))), 2, 3),
        ["xx", "[]x", "x[][]"],
        ["x", "[]", "xx[]x"],
    ),
    "endless mix": (Repeat(OneOf((Text("x"), Json('{"const": []}'))), 2), ["xxx[]", "x[]", "[][]x"], ["x", "[]"]),
    "ebnf": (
        after_thought(GrammarText('root ::= w+ "g." [\\]\\n]\nw ::= [a-z]', "ebnf")),
        ["</think>gg.]"],
        ["</think>g.\n"],
    ),
    "lark": (after_thought(LARK), ["</think>a,[b,c]"], ["</think>a,"]),
    "old structural tag": (
        tag(structures=[CALL | {"schema": {"type": "integer"}}], triggers=["<f="]),
        ["", "a<f=a>1</f>b<f=a>2</f>"],
        ["<f=b>1</f>", "<f=a>x</f>"],
    ),
    "structural tag": (
        tag(
            {
                "type": "tags_with_separator",
                "separator": ";",
                "at_least_one": True,
                "tags": [CALL | {"content": {"type": "any_text"}}],
            }
        ),
        ["<f=a>x</f>;<f=a></f>"],
        ["", "<f=a></f></f>"],
    ),
}


@pytest.mark.parametrize("matcher", [None, "xgrammar"])
@pytest.mark.parametrize("name", CASES)
def test_both_matchers_read_a_tree_alike(name, matcher):
    node, good, bad = CASES[name]
    program = program_of(node, matcher)
    assert program.matcher == (matcher or "llguidance")
    assert [text for text in good + bad if takes(program, text)] == good
    wander(program, random.Random(0), 40)


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        (after_thought(GrammarText(SUMS, "ebnf")), ["</think>(1+22)+3"], ["</think>(1"]),
        (OneOf((Series((Text('{"name": '), NUMBER, Text("};"))), OBJECT)), ['{"name": 1};', '{"nap": 1}'], ["{};"]),
        (Series((NUMBER, Text("0."))), ["10."], ["1."]),
    ],
)
def test_xgrammar_is_chosen_where_a_lexer_would_lose_a_reading(node, good, bad):
    program = program_of(node)
    assert program.matcher == "xgrammar"
    assert [text for text in good + bad if takes(program, text)] == good


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", "[^a]", ".", r"\d", "1"])
    a, b = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    return rng.choice([a + b, a + b, f"({a}|{b})", f"({a})*", f"(?:{a})+?", f"({a}){{1,2}}", f"({a})?"])


@pytest.mark.parametrize("seed", range(40))
def test_patterns_search_as_re_does(seed):
    rng = random.Random(seed)
    starts = ["", "^", "(^|1)", f"^(?!{random_pattern(rng, 1)})", f"(?={random_pattern(rng, 1)})"]
    pattern = "1a1|" + rng.choice(starts) + random_pattern(rng) + rng.choice(["", "$", "(b|$)"])
    grammar = Grammar.from_schema({"type": "string", "pattern": pattern})
    for text in ("".join(letters) for n in range(5) for letters in itertools.product("ab1", repeat=n)):
        assert grammar.accepts(f'"{text}"') == bool(re.search(pattern, text)), (pattern, text)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (Regex(r"(a)\1"), "backreference"),
        (Regex("[a"), "early end"),
        (Regex("(" * 5000), "nested too deeply"),
        (Regex("(?=a)b"), "no text"),
        (OneOf(()), "no text"),
        (GrammarText("root ::= other", "ebnf"), "no rule 'other'"),
        (GrammarText('root ::= "a" root', "ebnf"), "no text"),
        (GrammarText('root ::= "a', "ebnf"), "unexpected"),
        (GrammarText("start: other", "lark"), "other"),
        (tag({"type": "any_text", "max_tokens": 0}), "'max_tokens' is not supported"),
        (tag({"type": "sequence", "elements": [1]}), "must be an object"),
    ],
)
def test_an_unusable_grammar_gets_one_line(node, cause):
    with pytest.raises(SchemaError, match=cause) as caught:
        Grammar(node)
    assert "\n" not in str(caught.value)
