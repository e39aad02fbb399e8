"""A backend that overlaps gives the same results, and the engine never waits for it with nothing queued."""

from collections.abc import Sequence

import pytest

from tests.engine.driving import Call, ask, assert_idle, load, together
from tests.engine.generation.test_constrained import FORM, PROMPT, budget
from tests.tiny import tiny_checkpoint
from treadle_engine.generation.choice import Choice
from treadle_engine.models import model
from treadle_types.errors import ServerError
from treadle_types.grammar import Regex


class Later(Sequence):
    def __init__(self, drawn, log):
        self.drawn, self._log = drawn, log

    def __len__(self):
        return len(self.drawn)

    def __getitem__(self, row):
        self._log.append("read")
        return self.drawn[row]


class Overlapping(model.Model):
    """Resolves placeholders as an accelerator does, and logs the order of its calls."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.log, sample = [], self.backend.sample

        def sample_later(logits, draws):
            self.log.append("sample")
            self._last = Later(sample(logits, draws), self.log)
            return self._last

        self.backend.overlaps, self.backend.sample = True, sample_later

    def forward(self, plan, embeddings=()):
        self.log.append("forward")
        for chunk in plan.chunks:
            chunk.tokens = [token if token >= 0 else self._last.drawn[-1 - token].token for token in chunk.tokens]
        super().forward(plan, embeddings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    return folder


def load_overlapping(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "Model", Overlapping)
        return load(folder, **options)


def mixed_answers(engine):
    seeded = {"temperature": 1, "seed": 1, "max_tokens": 40}
    requests = [
        {"max_tokens": 1},
        {"n": 3, "frequency_penalty": 2, "repetition_penalty": 1.5, **seeded},
        {"grammar": FORM, "logprobs": 2, "prompt_logprobs": True, **seeded},
        {"grammar": Regex("([a-z]{1,6} and then ){3}"), **seeded},
        {"thinking_budget": budget(engine, 5), "logprobs": 0, **seeded},
        {"stop": ["e"], "min_tokens": 4, **seeded},
        {"beam_width": 3},
        {"top_k": 8, "typical_p": 0.5, **seeded},
    ]
    with together():
        calls = [Call(engine, f"{number}. {PROMPT}", **options) for number, options in enumerate(requests)]
    assert all(call.wait().last.error is None for call in calls)
    assert_idle(engine)
    return [answer for call in calls for answer in call.answers]


def test_results_are_the_same(folder):
    with load(folder) as engine:
        expected, page_bytes = mixed_answers(engine), engine.model.page_bytes
    for options in ({}, {"kv_cache_size": 9 * page_bytes, "step_tokens": 20}):
        with load_overlapping(folder, **options) as engine:
            for ours, plain in zip(mixed_answers(engine), expected, strict=True):
                assert (ours.token_ids, ours.text) == (plain.token_ids, plain.text)
                assert [e.logprob for e in ours.logprobs] == pytest.approx(
                    [e.logprob for e in plain.logprobs], abs=1e-3
                )
            assert bool(engine.stats.preemptions) == bool(options)


def test_a_draw_is_read_and_the_next_mask_filled_while_the_next_pass_runs(folder, monkeypatch):
    with load_overlapping(folder) as engine:
        log, draw = engine.model.log, Choice.sample_input
        monkeypatch.setattr(Choice, "sample_input", lambda choice: log.append("mask") or draw(choice))
        ask(engine, [5], grammar=Regex("[0-9]+"), max_tokens=4, ignore_eos=True)
    assert log == ["forward", "mask", "sample", *["forward", "read", "mask", "sample"] * 3, "read"]


def test_cancelling_and_failing_with_a_draw_in_flight(folder, monkeypatch):
    with load_overlapping(folder) as engine:
        expected = ask(engine, PROMPT, max_tokens=20).token_ids
        with together():
            gone = Call(engine, "Other words", lambda _: gone.handle.cancel(), max_tokens=99)
            kept = Call(engine, PROMPT, max_tokens=20)
        assert kept.wait().token_ids == expected and gone.wait().last.finish_reason == "cancelled"
        failing = Call(engine, PROMPT, lambda _: monkeypatch.setattr(engine.model, "forward", None), max_tokens=20)
        assert isinstance(failing.wait().last.error, ServerError)
        monkeypatch.undo()
        assert ask(engine, PROMPT, max_tokens=20).token_ids == expected
        assert_idle(engine)


def test_a_plain_choice_is_answered_as_one_that_takes_the_general_path(folder):
    seeded = {"temperature": 1, "seed": 1, "max_tokens": 30}
    with load_overlapping(folder) as engine:
        ids = ask(engine, PROMPT, **seeded).token_ids
        for options in (
            {"stop": [engine.tokenizer.decode(ids[9:11])]},
            {"stop": ["e"], "min_tokens": 9},
            {"stop_token_ids": [ids[9]]},
            {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 2, "top_k": 3},
        ):
            plain, general = (ask(engine, PROMPT, logprobs=count, **seeded, **options) for count in (None, 0))
            assert (plain.token_ids, plain.text) == (general.token_ids, general.text)
            assert (plain.last.finish_reason, plain.last.stop) == (general.last.finish_reason, general.last.stop)
