"""Windowed, expert, latent, recurrent and LongRoPE models however they are scheduled, and the bit-identical mode."""

import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.engine.generation.test_generation import SCORED, assert_true, true_logprobs
from tests.engine.models.test_families import CASES
from tests.tiny import tiny_checkpoint

START = random_prompt(0, 75)
PROMPTS = [START + random_prompt(seed, length) for seed, length in enumerate([40, 3, 25, 40], 1)]


def build(folder, case):
    return tiny_checkpoint(folder, CASES[case][0], **CASES[case][1])


@pytest.fixture(
    scope="module",
    params=["gemma3", "mistral", "qwen3_moe", "deepseek_v3", "qwen3_next", "granite4-dense", "lfm2", "mamba"],
)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, build(folder, request.param)


@pytest.mark.parametrize("way", ["alone", "batched", "chunked"])
def test_results_do_not_depend_on_scheduling(tiny, way):
    prompts = [random_prompt(seed, length) for seed, length in enumerate([70, 1, 33])][: 1 if way == "alone" else 3]
    with load(tiny[0], **({"step_tokens": 7} if way == "chunked" else {})) as engine:
        with together():
            calls = [Call(engine, prompt, **SCORED) for prompt in prompts]
        for prompt, call in zip(prompts, calls, strict=True):
            assert_true(tiny[1], prompt, call.wait())
        assert (engine.stats.forward_passes > 45) == (way == "chunked")


def test_later_turns_and_shared_starts_come_from_the_cache(tiny):
    with load(tiny[0], step_tokens=24) as engine:
        first = ask(engine, PROMPTS[0], **SCORED)
        later = [PROMPTS[0] + first.token_ids + [7, 8], PROMPTS[0], *PROMPTS[1:3]]
        answers = [ask(engine, prompt, **SCORED) for prompt in later]
        for prompt, answer in zip(later, answers, strict=True):
            assert_true(tiny[1], prompt, answer)
        expected = [154, 107, 0, 75] if engine.model.state_bytes else [154, 114, 75, 75]
        assert [answer.last.cached_tokens for answer in answers] == expected
        assert_idle(engine)


def test_preemption_changes_nothing(tiny):
    with load(tiny[0]) as engine:
        size = 14 * engine.model.page_bytes + 4 * engine.model.state_bytes
    prompts = [random_prompt(seed, 20) for seed in range(6)]
    with load(tiny[0], step_tokens=24, kv_cache_size=size, max_sequences=4) as engine:
        with together():
            calls = [Call(engine, prompt, **SCORED) for prompt in prompts[:5]]
        calls[0].started.wait()
        calls.append(Call(engine, prompts[5], priority=-1, **SCORED))
        for prompt, call in zip(prompts, calls, strict=True):
            assert_true(tiny[1], prompt, call.wait())
        assert engine.stats.preemptions
        assert_idle(engine)


def test_freed_window_pages_let_a_longer_sequence_fit(tmp_path):
    reference, prompt, held = build(tmp_path, "gemma3"), random_prompt(0, 230), []
    with load(tmp_path) as engine:
        size = 12 * engine.model.page_bytes  # 192 tokens, if every layer kept them all
    with load(tmp_path, step_tokens=16, kv_cache_size=size) as engine:
        call = Call(engine, prompt, lambda _: held.append(engine.stats.window_pages_held), **SCORED)
        assert_true(reference, prompt, call.wait())
    assert max(held) <= 3


def test_longrope_turns_every_position_anew_once_a_sequence_is_long(tmp_path):
    reference, prompt = build(tmp_path, "phi4-long"), random_prompt(0, 60)
    with load(tmp_path) as engine:
        answer = ask(engine, prompt, max_tokens=8, logprobs=0, ignore_eos=True)
        crossing = ask(engine, tokens := prompt + answer.token_ids[:5], max_tokens=1, prompt_logprobs=True)
    for at, entry in enumerate(answer.logprobs):
        expected = true_logprobs(reference, prompt + answer.token_ids[:at])[-1, entry.token_id]
        assert entry.logprob == pytest.approx(expected.item(), abs=0.01)
    expected = true_logprobs(reference, tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert crossing.last.prompt_logprobs == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("case", ["llama", "granitemoe", "deepseek_v3", "qwen3_next"])
def test_deterministic_results_are_bit_identical_whatever_shares_the_batch(tmp_path, case, quantization):
    build(tmp_path, case)
    prompt, options = random_prompt(9, 400), {"max_tokens": 12, "logprobs": 3, "temperature": 1, "seed": 3}
    with load(tmp_path, deterministic=True, quantization=quantization, dtype="bfloat16", step_tokens=150) as engine:
        alone = ask(engine, prompt, **options)
        with together():
            others = [Call(engine, other, max_tokens=25, ignore_eos=True) for other in PROMPTS]
            shared = Call(engine, prompt, cache_scope="cold", **options)
        assert shared.wait().logprobs == alone.logprobs == ask(engine, prompt, **options).logprobs
        assert all(call.wait().token_ids for call in others)
