"""What the engine generates, against transformers' model and logits processors."""

import json

import pytest
import torch
import transformers
from transformers import GenerationConfig

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.tiny import TOKENIZER_SOURCE, tiny_checkpoint
from treadle_types.errors import ContextLengthError, RequestError

EOS = 2
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([70, 1, 33, 16, 49])]
SCORED = {"max_tokens": 40, "logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder)


@pytest.fixture(scope="module")
def engine(tiny):
    with load(tiny[0]) as engine:
        yield engine


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1, eos_token_id=7)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    with load(folder) as engine:
        yield engine


@torch.no_grad()
def true_logprobs(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_true(reference, prompt, answer):
    """Each token has transformers' log-probability, and is its greedy choice but for a tie."""
    assert [entry.token_id for entry in answer.logprobs] == answer.token_ids and len(answer.token_ids) == 40
    rows = true_logprobs(reference, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    for entry, row in zip(answer.logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.01)
        assert entry.logprob == pytest.approx(row.max().item(), abs=0.02)
        assert [value for _, value in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=0.01)


@pytest.mark.parametrize("way", ["alone", "batched", "chunked", "preempted"])
def test_results_do_not_depend_on_scheduling(tiny, engine, way):
    options = {"chunked": {"step_tokens": 7}, "preempted": {"kv_cache_size": 13 * engine.model.page_bytes}}
    with load(tiny[0], **options.get(way, {})) as own:
        if way == "alone":
            answers = [ask(own, prompt, **SCORED) for prompt in PROMPTS]
        else:
            with together():
                calls = [Call(own, prompt, **SCORED) for prompt in PROMPTS]
            answers = [call.wait() for call in calls]
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            assert_true(tiny[1], prompt, answer)
        assert (own.stats.preemptions > 0) == (way == "preempted")
        assert way != "batched" or own.stats.forward_passes == 40
        assert_idle(own)


def test_results_are_the_same_from_the_prefix_cache(tiny, engine):
    prompt = PROMPTS[0]
    first = ask(engine, prompt, cache_scope="reuse", **SCORED)
    later = {69: prompt, 37: [*prompt[:37], 5, 6], 109: [*prompt, *first.token_ids, 5]}
    for cached, tokens in later.items():
        answer = ask(engine, tokens, cache_scope="reuse", **SCORED)
        assert answer.last.cached_tokens == cached
        assert_true(tiny[1], tokens, answer)
    assert ask(engine, prompt, cache_scope="another").last.cached_tokens == 0


@pytest.mark.parametrize("prompt", PROMPTS[:2])
def test_prompt_logprobs_cover_every_position_even_when_cached(tiny, prompt):
    rows = true_logprobs(tiny[1], prompt)
    expected = [rows[at, token].item() for at, token in enumerate(prompt[1:])]
    with load(tiny[0], step_tokens=24, max_sequences=5) as own:
        for _ in range(2):
            call = Call(own, prompt, prompt_logprobs=True, n=2, **SCORED)
            assert_true(tiny[1], prompt, call.wait())
            for answer in call.answers:
                assert answer.last.prompt_logprobs == pytest.approx(expected, abs=0.01)


def test_choices_share_one_prefill_and_differ(engine):
    before = engine.stats.computed_tokens
    call = Call(engine, random_prompt("n", 75), n=6, temperature=1, seed=3, ignore_eos=True, cache_scope="n")
    assert call.wait().last.cached_tokens == 0
    assert engine.stats.computed_tokens - before == 74 + 6 * 12
    assert len({tuple(answer.token_ids) for answer in call.answers}) == 6


def test_a_seed_fixes_the_result_in_any_company(engine):
    def sample(seed):
        return Call(engine, PROMPTS[2], temperature=1, seed=seed, ignore_eos=True)

    alone = sample(1).wait().token_ids
    with together():
        calls = [sample(seed) for seed in (None, 1, 2, None)]
    results = [call.wait().token_ids for call in calls]
    assert results[1] == alone and len(set(map(tuple, results))) == 4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.7}, {"repetition_penalty": 0.7}),
        ({"logit_bias": {40: 2.0, 41: 1.5}}, {"sequence_bias": [[[40], 2.0], [[41], 1.5]]}),
        ({"logit_bias": {EOS: 50}, "min_tokens": 5}, {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 5}),
    ],
)
def test_greedy_options_match_transformers(tiny, engine, ours, theirs):
    prompt = PROMPTS[0]
    config = GenerationConfig(max_new_tokens=30, eos_token_id=EOS, pad_token_id=0, **theirs)
    expected = tiny[1].generate(torch.tensor([prompt]), generation_config=config)[0, len(prompt) :].tolist()
    assert ask(engine, prompt, max_tokens=30, **ours).token_ids == expected
    assert ask(engine, prompt, max_tokens=30).token_ids != expected


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({}, transformers.TemperatureLogitsWarper(1.0)),
        ({"top_k": 4}, transformers.TopKLogitsWarper(4)),
        ({"top_p": 0.5}, transformers.TopPLogitsWarper(0.5)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
        ({"typical_p": 0.4}, transformers.TypicalLogitsWarper(0.4)),
        (
            {"typical_p": 0.5, "top_k": 12},
            transformers.LogitsProcessorList(
                [transformers.TopKLogitsWarper(12), transformers.TypicalLogitsWarper(0.5)]
            ),
        ),
    ],
)
def test_sampled_options_match_transformers(tiny, engine, options, warper):
    prompt = PROMPTS[3]
    expected = warper(None, true_logprobs(tiny[1], prompt)[-1:] / 0.3)[0].softmax(-1)
    calls = [Call(engine, prompt, n=128, max_tokens=1, temperature=0.3, seed=seed, **options) for seed in range(8)]
    drawn = [answer.token_ids[0] for call in calls if call.wait() for answer in call.answers]
    seen = torch.bincount(torch.tensor(drawn), minlength=len(expected)) / len(drawn)
    assert not seen[expected == 0].any()
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 0.06


@pytest.mark.parametrize("options", [{"top_p": 0}, {"top_k": 1}, {"temperature": 1e-40}])
def test_the_narrowest_options_are_greedy(engine, options):
    assert ask(engine, PROMPTS[0], **{"temperature": 1} | options).token_ids == ask(engine, PROMPTS[0]).token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-0.5, 0.3)])
def test_presence_and_frequency_count_generated_tokens(tiny, engine, presence, frequency):
    prompt, bias = PROMPTS[2], dict.fromkeys(PROMPTS[2][:3], 2.5)
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    answer = ask(engine, prompt, **options, **SCORED)
    counts = torch.zeros(engine.model.vocab_size)
    rows = true_logprobs(tiny[1], prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    for entry, row in zip(answer.logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.01)
        row[list(bias)] += 2.5
        row -= presence * (counts > 0) + frequency * counts
        assert row[entry.token_id] > row.max() - 0.02
        counts[entry.token_id] += 1
    assert counts.max() > 1


def test_every_file_s_end_token_ends_the_answer_and_is_not_text(worded):
    assert worded.eos_ids == (5, 6, 7, EOS)
    for token in worded.eos_ids:
        answer = ask(worded, "Hi", logit_bias={token: 100}, skip_special_tokens=False)
        assert (answer.token_ids, answer.text, answer.last.finish_reason) == ([token], "", "stop")


def test_special_tokens_are_text_only_on_request(worded):
    options = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    assert ask(worded, "Hi", **options).text == ""
    assert ask(worded, "Hi", skip_special_tokens=False, **options).text == "<|im_end|>" * 2
    assert ask(worded, "Hi", keep_special=frozenset([EOS]), **options).text == "<|im_end|>" * 2


def test_stops(worded):
    free = ask(worded, "Once upon", max_tokens=7)
    assert free.last.finish_reason == "length" and free.text == worded.tokenizer.decode(free.token_ids)
    cut = len(worded.tokenizer.decode(free.token_ids[:5]))
    stop = free.text[cut - 2 : cut + 1]
    by_text = ask(worded, "Once upon", stop=[stop])
    assert (by_text.text, by_text.last.finish_reason) == (free.text[: cut - 2], "stop")
    assert by_text.token_ids == free.token_ids[:6]
    assert ask(worded, "Once upon", stop=[stop], min_tokens=6, max_tokens=7).text == free.text
    by_id = ask(worded, "Once upon", stop_token_ids=[free.token_ids[5]])
    assert (by_id.text, by_id.token_ids, by_id.last.finish_reason) == (free.text[:cut], free.token_ids[:6], "stop")


def test_bad_words(worded):
    (cat,), (dog,), (hen,) = map(worded.tokenizer.encode, (" cat", " dog", " hen"))
    options = {"logit_bias": {cat: 90, dog: 60, hen: 30}, "max_tokens": 5}
    assert ask(worded, "A", bad_words=["cat"], **options).text == " dog" * 5
    assert ask(worded, "A", bad_words=["cat cat cat", "dog"], **options).text == " cat cat hen cat cat"


def test_without_a_tokenizer_ids_run_and_text_options_are_refused(engine):
    answer = ask(engine, PROMPTS[0], ignore_eos=True)
    assert (len(answer.token_ids), answer.text) == (12, "")
    with pytest.raises(RequestError, match="stop needs a tokenizer"):
        ask(engine, PROMPTS[0], stop=["."])


@pytest.mark.parametrize("limit", ["max_context", "kv_cache_size"])
def test_an_answer_ends_where_the_room_does(tiny, engine, limit):
    with load(tiny[0], **{limit: 48 if limit == "max_context" else 3 * engine.model.page_bytes}) as own:
        for max_tokens in (None, 1000):
            answer = ask(own, PROMPTS[2], max_tokens=max_tokens, ignore_eos=True)
            assert (len(answer.token_ids), answer.last.finish_reason) == (48 - 33, "length")
        with pytest.raises(ContextLengthError, match=r"49 tokens.*48"):
            ask(own, PROMPTS[4])


def test_a_real_model_answers_and_stops():
    with load(TOKENIZER_SOURCE, dtype="auto") as engine:
        prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        answer = ask(engine, prompt, max_tokens=100, stop=["."])
        assert "Paris" in answer.text and answer.last.finish_reason == "stop"
