"""An EAGLE-3 head drafts what its definition says, whatever the caches did, and changes no answer."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.engine.generation.speculation.eagle_heads import IDS, LAYOUTS, Head
from tests.engine.scheduling.test_caches import build
from tests.tiny import tiny_checkpoint
from treadle_engine.generation.speculation.speculator import AcceptanceRate
from treadle_engine.models.eagle.model import ModelWithEagle
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError
from treadle_types.grammar import Json, Regex

ON_TRITON = ("authors", "triton") if os.environ.get("TRITON_INTERPRET") == "1" else ("authors", "reference")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, tiny_checkpoint(folder, num_hidden_layers=8)


@pytest.fixture
def eager(monkeypatch):
    """A random head is seldom right, and would soon be given up."""
    monkeypatch.setattr(AcceptanceRate, "acceptance", lambda rate, tokens: 0.85)


def few_tokens(head, **options):
    """Options under which a head that can draft only four tokens is often right."""
    return {"max_tokens": 30, "temperature": 1, "logit_bias": dict.fromkeys(head.token_ids.tolist(), 50)} | options


def answers(engine, prompts, requests):
    with together():
        calls = [Call(engine, prompt, **options) for prompt, options in zip(prompts, requests, strict=True)]
    assert not any(call.wait().last.error for call in calls)
    return [answer.token_ids for call in calls for answer in call.answers]


@pytest.mark.parametrize(
    ("layout", "backend"),
    [*((layout, "native") for layout in LAYOUTS), ("speculators-qwen3", "reference"), ON_TRITON],
)
def test_a_heads_logits_are_those_of_its_definition(target, tmp_path, layout, backend):
    head, tokens, drafted, pages = Head(tmp_path, layout, target[1]), random_prompt(0, 32), [40, 41], [2, 0, 1]
    options = EngineOptions(dtype="float32", backend=backend, device="cpu", step_tokens=32, max_sequences=2)
    model = ModelWithEagle(Checkpoint.open(target[0]), Checkpoint.open(tmp_path), options)
    model.allocate(3)
    for start, end in ((0, 19), (19, 31)):
        model.forward(plan := StepPlan([Chunk(tokens[start:end], start, pages, unread=end - start - 1)]))
        model.head_passes.read(plan, tokens[start + 1 : end + 1])
    model.head_passes.start([11])
    chunks = [Chunk([token], 30 + step, pages) for step, token in enumerate(tokens[-1:] + drafted)]
    ours = torch.cat([model.head_passes.draft([chunk]).clone() for chunk in chunks])
    assert (ours - head.logits(target[1], tokens, drafted)).abs().max() < 1e-3
    assert list(model.eagle.token_ids) == head.token_ids.tolist()


def test_drafts_are_right_in_batches_from_the_prefix_cache_and_after_preemption(target, tmp_path, eager):
    head, made = Head(tmp_path, "authors", target[1], draft_vocabulary=4), []
    prompts = [random_prompt(seed, 28 + seed) for seed in range(3)]
    requests = [few_tokens(head, seed=seed) for seed in range(3)]
    with load(target[0], speculation="off") as engine:
        expected = answers(engine, prompts, requests)
    with load(target[0], draft_model=tmp_path, step_tokens=24, kv_cache_size="500KiB") as engine:
        proposer = engine._runner.speculator.proposer
        proposer.cost, draft = 0, proposer.draft

        def recorded(*given):
            for choice, tokens in draft(*given):
                made.append((choice.tokens.copy(), tokens))
                yield choice, tokens

        proposer.draft = recorded
        assert answers(engine, prompts, requests) == expected
        again = ask(engine, prompts[2], **requests[2])
        assert again.token_ids == expected[2] and again.last.cached_tokens % 16
        assert engine.stats.preemptions and 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
        assert_idle(engine)
    assert max(len(drafted) for _, drafted in made) > 2
    for tokens, drafted in made:
        assert head.token_ids[head.logits(target[1], tokens, drafted[:-1]).argmax(-1)].tolist() == drafted


@pytest.mark.parametrize("case", ["gemma3", "qwen3_next", "deepseek_v3"])
def test_answers_are_unchanged_in_each_kind_of_cache(tmp_path, case, eager):
    head = Head(tmp_path / "head", "authors", build(tmp_path, case), draft_vocabulary=4)
    prompts, results = [random_prompt(seed, 30) for seed in range(3)], []
    requests = [few_tokens(head, temperature=0), few_tokens(head, seed=1, n=2), {"beam_width": 2, "max_tokens": 4}]
    for options in ({"speculation": "off"}, {"draft_model": tmp_path / "head"}):
        with load(tmp_path, step_tokens=24, **options) as engine:
            if speculator := engine._runner.speculator:
                speculator.proposer.cost, speculator.row_cost = 0, 0.1
            results.append(answers(engine, prompts, requests))
            stats = engine.stats
    assert results[0] == results[1] and 0 < stats.accepted_tokens < stats.drafted_tokens


def test_answers_are_unchanged_under_grammars_in_int8(tmp_path, eager):
    model = tiny_checkpoint(tmp_path, tokenizer=True, num_hidden_layers=3)
    head, results = Head(tmp_path / "head", "authors", model, draft_vocabulary=4), []
    schema = {"type": "array", "items": {"type": "object", "required": ["name of it"]}, "minItems": 3}
    requests = [few_tokens(head, seed=0, grammar=each) for each in (Json(json.dumps(schema)), Regex("(.{5} and ){4}"))]
    for options in ({"speculation": "off"}, {"draft_model": tmp_path / "head"}):
        with load(tmp_path, quantization="int8", deterministic=True, **options) as engine:
            results.append(answers(engine, ["One", "Two"], requests))
            stats = engine.stats
    assert results[0] == results[1] and 0 < stats.accepted_tokens < stats.drafted_tokens


def test_a_head_in_a_pickle_drafts_as_it_does_from_safetensors(target, tmp_path, eager):
    head, results = Head(tmp_path / "safe", "authors", target[1], draft_vocabulary=4), []
    pickled = shutil.copytree(tmp_path / "safe", tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tmp_path / "safe/model.safetensors"), pickled / "pytorch_model.bin")
    for folder in (tmp_path / "safe", pickled):
        with load(target[0], draft_model=folder) as engine:
            engine._runner.speculator.proposer.cost = 0
            results.append((ask(engine, random_prompt(0, 10), **few_tokens(head, seed=0)).token_ids, engine.stats))
    (expected, safe), (tokens, stats) = results
    assert tokens == expected and 0 < stats.accepted_tokens == safe.accepted_tokens < stats.drafted_tokens


def test_a_head_with_no_output_matrix_uses_the_models_and_is_given_up_when_it_is_wrong(target, tmp_path):
    Head(tmp_path, "specforge", target[1])
    stored = load_file(file := tmp_path / "model.safetensors")
    save_file({name: stored[name] for name in stored.keys() - {"d2t", "t2d", "lm_head.weight"}}, file)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"draft_vocab_size": None}))
    with load(target[0], draft_model=tmp_path) as engine:
        ask(engine, random_prompt(0, 10), max_tokens=100, ignore_eos=True)
        assert 0 < engine.stats.drafted_tokens < 50


@pytest.mark.parametrize(
    ("config", "weights", "options", "cause"),
    [
        ({"hidden_size": 64}, {}, {}, "hidden size is 64"),
        ({"vocab_size": 400}, {}, {}, "vocabulary is 400"),
        ({"eagle_config": {IDS: [1, 2, 8]}}, {}, {}, IDS),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, {}, "use_aux_hidden_state"),
        ({"hidden_act": "mish"}, {}, {}, "EAGLE-3 head .* hidden_act"),
        ({"speculators_model_type": "peagle"}, {}, {}, "'peagle'; only EAGLE-3"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, {}, {}, "only EAGLE-3"),
        ({}, {"d2t": torch.full((120,), 200)}, {}, "d2t"),
        ({}, {"mask_hidden": torch.zeros(3)}, {}, "mask_hidden"),
        ({}, {}, {"tensor_parallel": 2}, "tensor_parallel"),
        ({}, {}, {"pipeline_parallel": 2}, "pipeline_parallel"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(target, tmp_path, config, weights, options, cause):
    Head(tmp_path, "authors", target[1])
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    save_file(load_file(tmp_path / "model.safetensors") | weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        load(target[0], draft_model=tmp_path, **options)
