"""Speculation changes how many passes an answer takes, and nothing else."""

import json
import random
from collections import Counter
from itertools import product

import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.engine.generation.test_constrained import PROMPT, budget
from tests.engine.models.test_draft_head import with_draft_head
from tests.engine.models.test_families import load as load_model
from tests.engine.scheduling.test_caches import build
from tests.tiny import tiny_checkpoint
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.lookup import NgramMatcher
from treadle_engine.generation.speculation.speculator import ROW_COST, DraftBudget
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_types.errors import ModelError, RequestError
from treadle_types.grammar import Json, Regex

LONG = {"max_tokens": 60, "ignore_eos": True}


class Oracle:
    """A drafter that knows the answers, and spoils a fifth of its guesses."""

    def __init__(self, texts):
        self.texts, self.random = texts, random.Random(0)

    def draft(self, choices, budget, last):
        for choice in choices:
            known = len(choice.tokens)
            text = next(text for text in self.texts if text[:known] == choice.tokens)
            yield choice, [token + (self.random.random() < 0.2) for token in text[known : known + budget.max_tokens]]


def with_and_without(engine, prompts, requests):
    speculator, results = engine._runner.speculator, []
    for scope in ("without", "with"):
        engine._runner.speculator = speculator if results else None
        with together():
            calls = [Call(engine, p, cache_scope=scope, **each) for p, each in zip(prompts, requests, strict=True)]
        results.append([(call.wait().token_ids, call.wait().text, call.wait().last.finish_reason) for call in calls])
        speculator.proposer = Oracle([prompt + ids for prompt, (ids, *_) in zip(prompts, results[0], strict=True)])
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
    assert_idle(engine)
    return results


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder)


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3_next", "phi4-long"])
def test_greedy_and_seeded_answers_are_unchanged_in_each_kind_of_cache(tmp_path, case):
    build(tmp_path, case)
    prompts = [random_prompt(seed, 30) for seed in range(2)]
    with load(tmp_path, speculation="lookup", step_tokens=24) as engine:
        plain, guessed = with_and_without(engine, prompts, [LONG, LONG | {"temperature": 1, "seed": 5}])
    assert guessed == plain


def test_answers_are_unchanged_under_grammars_penalties_and_stops(worded):
    schema = {"type": "array", "items": {"type": "object", "required": ["name of it"]}, "minItems": 3}
    seeded = {"temperature": 1, "seed": 2, "max_tokens": 60}
    with load(worded) as engine:
        requests = [
            seeded | {"grammar": Json(json.dumps(schema))},
            seeded | {"grammar": Regex("([a-z]{9,20} and then ){4}")},
            seeded | {"logit_bias": dict.fromkeys(range(50, 60), 20), "frequency_penalty": 2, "bad_words": ["B"]},
            seeded | {"thinking_budget": budget(engine, 9), "stop": ["e"], "min_tokens": 25},
        ]
        prompts = [engine.tokenizer.encode(f"{number}. {PROMPT}") for number in range(4)]
        plain, guessed = with_and_without(engine, prompts, requests)
    assert guessed == plain


def test_lookup_saves_passes_on_repetition_and_guesses_little_in_noise(tiny):
    with load(tiny[0]) as engine:
        ask(engine, random_prompt(0, 200), temperature=5, seed=0, max_tokens=200, ignore_eos=True)
        assert engine.stats.drafted_tokens * ROW_COST < 0.01 * 200
        before = engine.stats.forward_passes
        assert ask(engine, [9], logit_bias={7: 100}, **LONG).token_ids == [7] * 60
        assert engine.stats.forward_passes - before < 20


def guesses_along(tokens, start):
    """How many tokens lookup would guess at each place, and whether the first would be right."""
    matcher, made = NgramMatcher(), []
    for known in range(start, len(tokens)):
        matcher.follow(tokens[:known])
        count = matcher.length and DraftBudget(15, ROW_COST).best_length(matcher.acceptance())
        made.append((count, tokens[matcher.source] == tokens[known]))
    return made


def test_lookup_takes_up_a_copy_again_after_an_edit_and_backs_off_from_false_friends():
    text = random_prompt(0, 100)
    made = guesses_along(text + text[:50] + [1] + text[51:], 100)
    assert all(count >= 4 and right for count, right in made[20:50] + made[56:])
    noise = random.Random(0).choices(range(12), k=600)  # every pair has come before, and means nothing
    assert sum(count for count, _ in guesses_along(noise, 300)[100:]) < 20


def test_a_draft_model_saves_passes_and_is_given_up_when_it_is_wrong(tiny, tmp_path):
    prompt = random_prompt(0, 100)
    with load(tiny[0], speculation="off") as engine:
        expected = ask(engine, prompt, **LONG).token_ids
    tiny_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=320)
    for draft, helps in ((tiny[0], True), (tmp_path, False)):
        with load(tiny[0], draft_model=draft, step_tokens=40) as engine:
            engine._runner.speculator.proposer.cost = 0.1
            assert ask(engine, prompt, **LONG).token_ids == expected
            stats = engine.stats
        assert stats.forward_passes < 30 if helps else 0 < stats.drafted_tokens < 40


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_next"])
def test_a_draft_head_guesses_what_it_would_from_the_whole_text(tmp_path, case, monkeypatch):
    with_draft_head(tmp_path, case)
    prompt, guessed = random_prompt(0, 50), {}
    options = {"max_tokens": 30, "temperature": 1, "seed": 0, "logit_bias": dict.fromkeys(range(30, 34), 50)}
    with load(tmp_path, speculation="off") as engine:
        expected = ask(engine, prompt, **options).token_ids
    with load(tmp_path, speculation="head", step_tokens=24) as engine:
        draft, speculator = engine.model.draft, engine._runner.speculator
        allowed = torch.full((301,), -torch.inf).index_fill(0, torch.arange(30, 34), 0)
        monkeypatch.setattr(engine.model, "draft", lambda *arguments: draft(*arguments) + allowed)
        monkeypatch.setattr(Choice, "allowed", lambda choice, ids: guessed.setdefault(len(choice.tokens), ids))
        speculator.row_cost = 0
        assert ask(engine, prompt, **options).token_ids == expected
        assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
    model, tokens = load_model(tmp_path, speculation="head"), prompt + expected
    model.forward(StepPlan([Chunk(tokens[:-1], 0, range(8))]))
    whole = (model.draft(tokens[1:], range(len(tokens) - 1)) + allowed).argmax(-1).tolist()
    assert all(ids in ([], [whole[known - 2]]) for known, ids in guessed.items())


def test_sampled_answers_keep_the_distribution_of_transformers(tiny):
    """A chi-squared test over the 27 answers of three tokens, each of three kinds."""
    prompt, tokens, counts, samples = random_prompt(0, 10), (30, 31, 32), Counter(), 1200
    options = {"temperature": 1, "max_tokens": 3, "logit_bias": dict.fromkeys(tokens, 60)}

    class Stubborn:
        def draft(self, choices, budget, last):
            return [(choice, [tokens[0]]) for choice in choices]

    with load(tiny[0]) as engine:
        engine._runner.speculator.proposer = Stubborn()
        for seed in range(samples // 8):
            call = Call(engine, prompt, n=8, seed=seed, **options)
            call.wait()
            counts.update(tuple(answer.token_ids) for answer in call.answers)
        assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens == samples
    answers = list(product(tokens, repeat=3))
    with torch.no_grad():
        rows = tiny[1](torch.tensor([[*prompt, *answer] for answer in answers])).logits[:, 9:12, tokens].softmax(-1)
    expected = samples * rows.gather(2, torch.tensor(answers)[..., None] - tokens[0]).prod(1)[:, 0]
    observed = torch.tensor([counts[answer] for answer in answers])
    assert ((observed - expected) ** 2 / expected).sum() < 54  # passed once in a thousand, with 26 degrees of freedom


def test_a_draft_model_with_other_tokens_is_refused(worded, tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=True, num_hidden_layers=1)
    described = json.loads((tmp_path / "tokenizer.json").read_text())
    words = described["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(ModelError, match="another tokenizer"):
        load(worded, draft_model=tmp_path)


@pytest.mark.parametrize("options", [{"speculation": "on"}, {"speculation": "off", "draft_model": "a"}])
def test_bad_options_are_refused(options):
    with pytest.raises(RequestError, match="speculation"):
        EngineOptions(**options)
