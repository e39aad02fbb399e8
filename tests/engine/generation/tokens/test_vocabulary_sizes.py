"""A checkpoint whose tokenizer has fewer or more tokens than its model."""

import json

import pytest

from tests.engine.driving import Call, ask, load, together
from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle_types.errors import RequestError

SIZES = {"padded": 49152 + 77, "cut": 30001}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SIZES}
    for name, folder in folders.items():
        tiny_checkpoint(folder, tokenizer=True, vocab_size=SIZES[name], num_hidden_layers=1)
    return folders


def test_ids_that_only_pad_the_model_have_no_text(folders):
    with load(folders["padded"]) as engine:
        answer = ask(engine, "A", logit_bias={49200: 100}, max_tokens=3, stop=["."])
    assert (answer.token_ids, answer.text) == ([49200] * 3, "")


def test_ids_that_the_model_lacks_are_refused_in_a_prompt_and_harmless_in_bad_words(folders):
    with load(folders["cut"]) as engine:
        word = engine.tokenizer.decode([next(i for i in range(40000, 40100) if engine.tokenizer.decode([i])[0] == " ")])
        with pytest.raises(RequestError, match="not a token id from 0 to 30000"):
            ask(engine, word)
        with together():
            calls = [Call(engine, "A", bad_words=[word.strip()]), Call(engine, "B")]
        assert [call.wait().last.error for call in calls] == [None, None]


@pytest.mark.parametrize("name", SIZES)
def test_a_grammar_allows_only_tokens_that_both_have(folders, name):
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 12}}, "required": ["a"]}
    schema["additionalProperties"] = False
    with LLM(str(folders[name])) as llm:
        bias = {SIZES[name] - 1: 100} if name == "padded" else {}
        reply = llm.generate("A", schema=schema, temperature=1, seed=0, logit_bias=bias, max_tokens=200)
    assert reply.parsed == json.loads(reply.text)
    assert max(reply.token_ids) < min(SIZES[name], 49152)
