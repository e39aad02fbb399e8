import gc
import json
import subprocess
import sys
import threading
import weakref

import pytest

from tests.engine.grammar.test_tokens import SMALL, load
from tests.engine.grammar.walking import program_of, takes
from treadle import Grammar
from treadle_engine.grammar import compiler as module
from treadle_engine.grammar.compiler import GrammarCompiler
from treadle_engine.grammar.limits import GrammarLimits
from treadle_engine.grammar.program import compile_grammar
from treadle_engine.grammar.vocabulary import byte_vocabulary
from treadle_types.errors import RequestError, SchemaError
from treadle_types.grammar import GrammarText, Json, OneOf, Regex, Series, Text


@pytest.fixture
def built(monkeypatch):
    nodes = []
    monkeypatch.setattr(
        module, "compile_grammar", lambda node, *rest: nodes.append(node) or compile_grammar(node, *rest)
    )
    return nodes


def test_a_grammar_compiles_once_and_each_constraint_is_fresh(built):
    tokenizer, vocabulary = load(SMALL)
    compiler = GrammarCompiler(tokenizer, vocabulary.size, [2])
    cancelled, failed = compiler.compile(Regex("yes")), compiler.compile(Json("{"))
    cancelled.cancel()
    first, second = (future.result() for future in [compiler.compile(Regex("yes")) for _ in range(2)])
    assert first.accept(*tokenizer.encode("yes"))
    assert (first.is_finished(), second.is_finished()) == (True, False)
    assert built.count(Regex("yes")) == 1
    assert isinstance(failed.exception(), SchemaError)
    compiler.close()


def test_the_cache_drops_what_was_used_longest_ago(built, monkeypatch):
    monkeypatch.setattr(module, "_MAX_PROGRAMS", 2)
    tokenizer, vocabulary = load(SMALL)
    compiler = GrammarCompiler(tokenizer, vocabulary.size, [2])
    for text in "abacab":
        compiler.compile(Text(text)).result()
    assert "".join(node.text for node in built) == "abcb"
    compiler.close()


def test_the_cache_keeps_nothing_of_the_request_that_waited(monkeypatch):
    asked = threading.Event()
    monkeypatch.setattr(module, "compile_grammar", lambda *arguments: asked.wait() and compile_grammar(*arguments))
    tokenizer, vocabulary = load(SMALL)
    compiler = GrammarCompiler(tokenizer, vocabulary.size, [2])
    waiting = weakref.ref(compiler.compile(Text("a")))
    asked.set()
    compiler._threads.shutdown()
    gc.collect()
    assert waiting() is None and compiler.compile(Text("a")).done()


def test_a_shared_subtree_is_keyed_once():
    node = Text("a")
    for _ in range(60):
        node = OneOf((node, node))
    assert module._digest(node, {}) != module._digest(Series((node,)), {})


def test_our_own_compiling_stops_at_the_time_limit():
    schema = {"oneOf": [{"properties": {f"k{i}": {"const": i}}} for i in range(3000)]}
    with pytest.raises(SchemaError, match=r"limit of 0\.2 s"):
        compile_grammar(Json(json.dumps(schema)), byte_vocabulary(), GrammarLimits(seconds=0.2))


def test_a_late_worker_is_killed_and_replaced():
    slow = Regex("(?=.*a.{20}x)(?=.*b.{20}y)(?!.*c.{20})[a-z]{40}a")
    with pytest.raises(SchemaError, match=r"limit of 0\.3 s"):
        compile_grammar(slow, byte_vocabulary(), GrammarLimits(seconds=0.3))
    assert takes(program_of(GrammarText('start: "a"+', "lark")), "aa")


def test_the_usual_path_imports_nothing_heavy_and_the_worker_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys\n"
        "from treadle.structured.grammar import Grammar\n"
        "from treadle_types.grammar import GrammarText\n"
        "print(Grammar.from_schema({'type': 'null'}).accepts('null'))\n"
        "print(Grammar(GrammarText('start: /a/', 'lark')).accepts('a'))\n"
        "print(sorted({'torch', 'transformers', 'xgrammar', 'jsonschema', 'pydantic'} & set(sys.modules)))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "True\nTrue\n[]\n"


def test_the_limits_are_set_by_the_environment(monkeypatch):
    deep, large = {"type": "null"}, {"type": "null", "description": "x" * (1 << 20)}
    for _ in range(70):
        deep = {"type": "array", "items": deep}
    for schema, variable, value in [(deep, "DEPTH", "80"), (large, "BYTES", "2000000")]:
        with pytest.raises(SchemaError, match="limit"):
            Grammar.from_schema(schema)
        monkeypatch.setenv(f"TREADLE_GRAMMAR_{variable}", value)
        assert Grammar.from_schema(schema).accepts("[[]]" if schema is deep else "null")
    monkeypatch.setenv("TREADLE_GRAMMAR_SECONDS", "0.5")
    assert GrammarLimits().seconds == 0.5


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_limit_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv("TREADLE_GRAMMAR_SECONDS", value)
    with pytest.raises(RequestError, match="TREADLE_GRAMMAR_SECONDS"):
        GrammarLimits()
