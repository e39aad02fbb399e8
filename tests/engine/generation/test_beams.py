"""Beam search, against transformers' own."""

import re

import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.engine.generation.test_constrained import FILLED, FORM, PROMPT, budget
from tests.engine.generation.test_generation import true_logprobs
from tests.tiny import tiny_checkpoint
from treadle_types.errors import OutputError
from treadle_types.grammar import OneOf, Text

ENDS = list(range(2, 22))  # so many that some beams end early


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    reference = tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    with load(folder) as engine:
        yield engine, reference
        assert_idle(engine)


def beams(engine, prompt, **options):
    call = Call(engine, prompt, **options)
    if error := call.wait().last.error:
        raise error
    return call.answers


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_the_beams_are_those_of_transformers(tmp_path, length_penalty):
    reference = tiny_checkpoint(tmp_path, eos_token_id=ENDS, num_hidden_layers=2)
    search = {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 12, "length_penalty": length_penalty}
    with load(tmp_path, max_sequences=3) as engine:
        for seed in range(4):
            prompt = random_prompt(seed, 25)
            ours = beams(engine, prompt, beam_width=4, n=3, length_penalty=length_penalty)
            theirs = reference.generate(torch.tensor([prompt]), do_sample=False, **search)[:, 25:].tolist()
            for answer, padded in zip(ours, theirs, strict=True):
                end = next((at + 1 for at, token in enumerate(padded) if token in ENDS), None)
                assert answer.token_ids == padded[:end]
                assert answer.last.finish_reason == ("stop" if end else "length")
        assert engine.stats.computed_tokens <= 4 * (25 + 4 * 11)
        assert_idle(engine)


def test_beams_follow_a_grammar_and_have_true_logprobs(worded):
    engine, reference = worded
    prompt = engine.tokenizer.encode(PROMPT)
    answers = beams(engine, prompt, grammar=FORM, beam_width=4, n=4, logprobs=1, max_tokens=50)
    assert len({answer.text for answer in answers if re.fullmatch(FILLED, answer.text)}) == 4
    totals = [sum(entry.logprob for entry in answer.logprobs) / len(answer.token_ids) for answer in answers]
    assert totals == sorted(totals, reverse=True)
    ids = answers[0].token_ids
    expected = true_logprobs(reference, prompt + ids[:-1])[len(prompt) - 1 :][range(len(ids)), ids]
    assert [entry.logprob for entry in answers[0].logprobs] == pytest.approx(expected.tolist(), abs=0.01)


def test_beams_honour_stops_and_the_thinking_budget(worded):
    engine = worded[0]
    assert all("e" not in answer.text for answer in beams(engine, PROMPT, beam_width=3, n=3, stop=["e"]))
    assert ask(engine, PROMPT, beam_width=2, thinking_budget=budget(engine, 3)).text.count("</think>") == 1


def test_too_few_answers_are_an_error_and_a_search_can_be_cancelled(worded):
    engine = worded[0]
    with pytest.raises(OutputError, match="found 2 answers"):
        beams(engine, PROMPT, grammar=OneOf((Text("1"), Text("2"))), beam_width=3, n=3)
    with together():
        search = Call(engine, PROMPT, beam_width=3, n=2, max_tokens=400, ignore_eos=True)
        Call(engine, [5], lambda output: output.finish_reason and search.handle.cancel())
    search.wait()
    assert [answer.last.finish_reason for answer in search.answers] == ["cancelled"] * 2
