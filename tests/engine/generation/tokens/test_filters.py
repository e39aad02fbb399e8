"""Filters that run on the host, against transformers' and beside a grammar."""

import pytest
import torch
import transformers

from tests.engine.driving import ask, load
from tests.tiny import tiny_checkpoint
from treadle_engine.generation.tokens.filters import FILTERS
from treadle_engine.request import SamplingParams
from treadle_types.grammar import Regex
from treadle_types.options import SAMPLING_OPTIONS

WORDS = {"grammar": Regex("[a-z ]{40}"), "max_tokens": 40, "temperature": 1}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    with load(folder) as engine:
        yield engine


@pytest.mark.parametrize("mass", [1e-9, 0.2, 0.9])
def test_typical_p_drops_the_tokens_that_transformers_drops(mass):
    logits = 3 * torch.randn(20, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    logits[::2, ::3] = -torch.inf
    for row, theirs in zip(logits, transformers.TypicalLogitsWarper(mass)(None, logits), strict=True):
        assert torch.equal(FILTERS["typical_p"](row.softmax(0), mass), theirs.isinf())


@pytest.mark.parametrize("mass", [0, 0.05])
def test_a_filter_chooses_among_the_tokens_that_the_grammar_allows(engine, mass):
    text = ask(engine, "Hi", typical_p=mass, seed=0, **WORDS).text
    assert len(text) == 40 and set(text) <= set("abcdefghijklmnopqrstuvwxyz ")
    assert text != ask(engine, "Hi", seed=0, **WORDS).text


def test_a_filter_leaves_certainty_and_logprobs_as_they_are(engine):
    plain, filtered = (ask(engine, "Hi", top_k=1, typical_p=mass, logprobs=1, **WORDS) for mass in (1, 0.5))
    assert filtered.token_ids == plain.token_ids and filtered.logprobs == plain.logprobs
    assert [chance for _, chance in filtered.certainty] == pytest.approx([c for _, c in plain.certainty], rel=1e-3)
    assert plain.certainty[0][1] < 0.5


def test_greedy_decoding_has_no_filter(engine):
    assert ask(engine, "Hi", typical_p=0.05).token_ids == ask(engine, "Hi").token_ids


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_is_off_by_default(name):
    assert getattr(SamplingParams(), name) == SAMPLING_OPTIONS[name].off
