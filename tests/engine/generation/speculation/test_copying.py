"""A JSON value that is copied from the prompt is drafted a line at a time."""

import pytest
import tokenizers

from tests.engine.driving import ask, load
from tests.tiny import TOKENIZER_SOURCE, tiny_checkpoint
from treadle_engine.generation.speculation.copying import CopyMatcher
from treadle_engine.generation.speculation.lookup import PromptLookup
from treadle_engine.generation.speculation.speculator import ROW_COST, DraftBudget
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.grammar import Json

PAGE = """{"shop": "Holloway", "total": "16.65"}
MÜLLER & SÖHNE GMBH
Unit 4, Ferry Road
Westmere WM3 8QT,
Kent
Twine | 2 | 3.20
TOTAL | 41.90 | EUR
CASH | 45.00
"""


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    if request.param == "byte-level":
        return Tokenizer.load(Checkpoint.open(TOKENIZER_SOURCE))
    raw = tokenizers.Tokenizer(tokenizers.models.BPE())
    raw.pre_tokenizer, raw.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    raw.train_from_iterator([PAGE], tokenizers.trainers.BpeTrainer(vocab_size=80, initial_alphabet=["\0", "x"]))
    return Tokenizer(raw)


def drafted(tokenizer, answer, vocab_size=10**6):
    prompt = tokenizer.encode(PAGE)
    rest = CopyMatcher(prompt, tokenizer, vocab_size).continuation(prompt + tokenizer.encode(answer))
    return rest if rest is None else b"".join(tokenizer.token_bytes(token) for token, _ in rest).decode()


@pytest.mark.parametrize(
    ("answer", "rest"),
    [
        ('{"shop": "MÜ', "LLER & SÖHNE GMBH"),
        ('{"shop": "MÜLLER &', " SÖHNE GMBH"),
        ('{"shop": "x", "total": "41', ".90"),  # and not the example's total, which follows the same key
        ('{"shop": "Unit 4, Ferry Road', ""),  # the model must say whether the value goes on
        ('{"shop": "Unit 4, Ferry Road,', " Westmere WM3 8QT,"),
        ('{"shop": "Unit 4, Ferry Road ', "Westmere WM3 8QT,"),
        ('{"shop": "Unit 4 Ferry Road, Westmere WM3 8QT,', " Kent"),
        ('{"shop": "Holl', 'oway", "total": "16.65"}'),
        ('{"shop": "', None),
        ('{"shop": "erry', None),  # no word begins so
        ('{"shop": "Kent Road', None),
    ],
)
def test_a_value_goes_on_to_the_end_of_its_line_or_cell(tokenizer, answer, rest):
    assert drafted(tokenizer, answer) == rest


def test_no_token_is_drafted_that_the_model_lacks(tokenizer):
    assert drafted(tokenizer, '{"shop": "MÜ', vocab_size=1) == ""


def test_a_tokenizer_that_cannot_spell_a_draft_gives_none():
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({"red": 0, "wine": 1, '"': 2})))
    assert CopyMatcher([0, 1], tokenizer, 3).continuation([0, 1, 2, 0]) == []


def test_fewer_tokens_are_drafted_where_the_prompt_has_rival_values(tokenizer):
    def count(page):
        prompt = tokenizer.encode(page)
        lookup = PromptLookup(CopyMatcher(prompt, tokenizer, 10**6))
        return len(lookup.draft(prompt + tokenizer.encode('{"total": "4'), DraftBudget(15, ROW_COST)))

    assert count("".join(f"TOTAL | 4{digit}.90.16.65.20\n" for digit in "01234568")) == 0
    assert count("TOTAL | 41.90.16.65.20\n") >= 6


def test_the_engine_drafts_copied_values_and_gives_the_same_answer(tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=True, num_hidden_layers=1)
    schema = Json('{"type": "string", "pattern": "^Unit [4-5] [Ff]erry [Rr]oad [Ww]estmere [Ww][Mm][3-4]$"}')
    answers = []
    for speculation in ("off", "auto"):
        with load(tmp_path, speculation=speculation) as engine:
            prompt = engine.tokenizer.encode("Unit 4 Ferry Road Westmere WM3\nUnit 5 ferry road westmere wm4\n")
            answers.append(ask(engine, prompt, grammar=schema, max_tokens=60).text)
            drafted_tokens = engine.stats.drafted_tokens
    assert answers[0] == answers[1] and drafted_tokens
