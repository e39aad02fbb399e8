"""The likeliest tokens before the mask: at which tokens they are taken, and that every way of running agrees."""

import json

import numpy as np
import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, together
from tests.engine.generation.test_overlap import load_overlapping
from tests.tiny import tiny_checkpoint
from treadle_engine.backends import probabilities
from treadle_engine.generation.tokens import candidates
from treadle_engine.grammar.json_values import value_token_indices
from treadle_types.grammar import Json, Regex

PROMPT = "Please fill in the form that follows:"
FIELDS = {
    "the first day": {"type": "string", "format": "date"},
    "count": {"enum": [1, 2]},
    "way of paying": {"enum": ["by card at the counter", "with cash at the door"]},
}
FORM = Json(json.dumps({"properties": FIELDS, "required": [*FIELDS], "type": "object", "additionalProperties": False}))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)


@torch.no_grad()
def check(tiny, engine, answer):
    """Every token of a value has the candidates that transformers gives, and no token of a key has any."""
    assert answer.last.finish_reason == "stop"
    prompt = engine.tokenizer.encode(PROMPT)
    rows = tiny[1](torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 :].softmax(-1)
    found = dict(answer.candidates)
    assert len(found) == len(answer.candidates)
    for index, listed in found.items():
        probabilities = [each.probability for each in listed]
        assert probabilities == pytest.approx(rows[index, [each.token_id for each in listed]].tolist(), rel=0.01)
        assert probabilities == pytest.approx(rows[index].topk(16).values.tolist(), rel=0.01)

    def tokens_of(text):
        start, ends = answer.text.index(text), [end for end, _ in answer.certainty]
        return {at for at, end in enumerate(ends) if start < end <= start + len(text)}

    data = json.loads(answer.text)
    assert tokens_of(data["the first day"]) | tokens_of(data["way of paying"]) <= found.keys()
    assert not (tokens_of("the first day") | tokens_of("way of paying")) & found.keys()


@pytest.mark.parametrize(
    ("start", "options", "sampling"),
    [
        (load, {}, {}),
        (load, {"backend": "reference"}, {}),
        (load, {"fallback": True}, {}),
        (load, {"max_sequences": 2, "step_tokens": 3}, {}),
        (load, {}, {"logprobs": 1}),
        (load, {}, {"beam_width": 2}),
        (load_overlapping, {}, {}),
    ],
)
def test_candidates_are_the_models_own_however_it_runs(tiny, start, options, sampling):
    with start(tiny[0], **options) as engine:
        for _ in range(2):  # the second finds the forced tokens in the prefix cache
            check(tiny, engine, ask(engine, PROMPT, grammar=FORM, max_tokens=150, **sampling))
        assert_idle(engine)


def test_forced_tokens_among_accepted_guesses_have_candidates(tiny):
    with load(tiny[0], speculation="lookup") as engine:
        expected = ask(engine, PROMPT, grammar=FORM, max_tokens=150).token_ids
        known = len(engine.tokenizer.encode(PROMPT))

        def right_guesses(choices, *_):
            return [(choice, expected[len(choice.tokens) - known :][:6]) for choice in choices]

        engine._runner.speculator.proposer.draft = right_guesses
        before = engine.stats.accepted_tokens
        check(tiny, engine, ask(engine, PROMPT, grammar=FORM, max_tokens=150))
        assert engine.stats.accepted_tokens - before > 6
        assert_idle(engine)


def test_candidates_survive_preemption(tiny):
    with load(tiny[0]) as engine:
        page_bytes = engine.model.page_bytes
    with load(tiny[0], kv_cache_size=9 * page_bytes) as engine:
        with together():
            call = Call(engine, PROMPT, grammar=FORM, max_tokens=150, n=6, temperature=1, seed=0)
        call.wait()
        for answer in call.answers:
            check(tiny, engine, answer)
        assert engine.stats.preemptions


def test_only_a_last_values_forced_tail_costs_a_pass(tiny):
    with load(tiny[0], speculation="off") as engine:

        def extra_passes(grammar, **options):
            ask(engine, PROMPT, grammar=grammar)  # compiles it
            before = engine.stats.forward_passes
            answer = ask(engine, PROMPT, grammar=grammar, **{"max_tokens": 150} | options)
            return engine.stats.forward_passes - before - sum(p is not None for _, p in answer.certainty)

        assert extra_passes(FORM) == 1
        assert extra_passes(Json('{"const": {"a": "nothing to choose"}}')) == 0
        assert extra_passes(Json(json.dumps(FIELDS["way of paying"])), max_tokens=4) == 0
        assert not ask(engine, PROMPT, grammar=Regex("[0-9]-[0-9]")).candidates


@pytest.mark.parametrize(
    ("before", "forced", "wanted"),
    [
        ("", '{"|shop|":| "', ' "'),
        ("18", "-", "-"),
        ("pos", 'it|ive|",| "|total|":', 'it|ive|",'),
        ('",', ' "|a\\"|b|":| {"|c|":', ""),
        (' "', 'tot|al|":', ""),
        ("1", ',| "|next|":', ',| "'),
        ("1,", ' "|next|":', ' "'),
        ('a"', "}|]|}|\n|</tool_call>", ""),
    ],
)
def test_keys_and_punctuation_need_no_logits(before, forced, wanted):
    tokens = forced.split("|")
    assert (
        "|".join(tokens[at] for at in value_token_indices(before.encode(), [token.encode() for token in tokens]))
        == wanted
    )


def test_the_host_and_an_accelerator_find_the_same_tokens():
    logits = torch.randn(5, 5000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [1], [4], [9], [30]])
    logits[1, 7] = torch.nan
    rows = [1, 2, 4]
    host, device = probabilities.top_tokens(logits, rows), probabilities._on_device(logits, rows, wait=True)
    logits.zero_()
    for ours, theirs in zip(host, device, strict=True):
        assert dict(ours()) == pytest.approx(dict(theirs()), rel=1e-3)
    assert [len(found()) for found in host[:2]] == [0, 16]


def test_a_candidate_says_whether_the_mask_allowed_it():
    mask = np.array([1 | -(1 << 31), 2], np.int32)
    found = [(token, 0.1) for token in (0, 1, 31, 32, 33)]
    assert [each.allowed for each in candidates.candidates(found, mask)] == [True, False, True, False, True]
