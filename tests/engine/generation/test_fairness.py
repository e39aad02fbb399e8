"""One request cannot starve another, by its count of choices or by its grammar."""

import threading

import pytest

from tests.engine.driving import PATIENCE, Call, ask, assert_idle, load, together
from tests.tiny import tiny_checkpoint
from treadle_engine.generation.tokens import grammar_threads
from treadle_engine.grammar.matchers.memo import CachedConstraint
from treadle_engine.scheduling.scheduler import MAX_WIDTH_ON_CPU, WIDTH_RATIO
from treadle_types.errors import SchemaError
from treadle_types.grammar import GrammarText, Json

LARK = GrammarText("start: s\ns: s s | /[a-z ]/", "lark")
EBNF = GrammarText('root ::= [a-z ]+ "."', "ebnf")
RECORD = Json('{"properties": {"name": {"type": "string", "maxLength": 9}, "age": {"type": "integer"}}}')


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("fair"), tokenizer=True, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with load(folder, speculation="off") as engine:
        yield engine


@pytest.mark.parametrize("options", [{}, {"max_sequences": 16}, {"kv_cache_size": "600KiB"}], ids=str)
@pytest.mark.parametrize("wide", [{"n": 128, "temperature": 1}, {"beam_width": 32}], ids=str)
def test_a_short_request_beside_a_wide_one_takes_few_steps_and_small_ones(folder, options, wide):
    with load(folder, speculation="off", **options) as engine:
        alone, ended = ask(engine, "Hello there", ignore_eos=True), []
        heavy = Call(engine, "Once upon a time", max_tokens=400, ignore_eos=True, **wide)
        while engine.stats.forward_passes < 20:
            assert not heavy.done.wait(0.01)
        with together():
            before = engine.stats
            short = Call(engine, "Hello there", lambda _: ended.append(engine.stats), ignore_eos=True)
        assert short.wait().token_ids == alone.token_ids and not heavy.done.is_set()
        heavy.handle.cancel()
        heavy.wait()
        steps = ended[-1].forward_passes - before.forward_passes
        assert steps <= 13 and ended[-1].computed_tokens - before.computed_tokens <= 2 * (1 + WIDTH_RATIO) * steps
        assert_idle(engine)


def test_a_wide_request_alone_takes_steps_that_are_short_to_wait_for(engine):
    before = engine.stats
    (call := Call(engine, "Once", n=128, max_tokens=4, temperature=1, ignore_eos=True)).wait()
    steps = engine.stats.forward_passes - before.forward_passes
    assert all(len(answer.token_ids) == 4 for answer in call.answers)
    assert 128 * 4 / MAX_WIDTH_ON_CPU <= steps <= 128 * 4 / MAX_WIDTH_ON_CPU + 8


def test_choices_that_gave_way_end_as_they_would_have_alone(folder):
    with load(folder, max_sequences=8) as engine:
        options = {"n": 12, "temperature": 1, "seed": 3, "ignore_eos": True}
        (alone := Call(engine, "Once upon a time", **options)).wait()
        with together():
            calls = [Call(engine, "Once upon a time", **options) for _ in range(2)]
            calls.append(Call(engine, "Hello"))
        for call in calls:
            call.wait()
        expected = [answer.token_ids for answer in alone.answers]
        assert all([answer.token_ids for answer in call.answers] == expected for call in calls[:2])


@pytest.mark.parametrize(("grammar", "options"), [(LARK, {}), (LARK, {"beam_width": 2}), (EBNF, {"n": 3})], ids=str)
def test_others_finish_while_a_slow_mask_is_being_computed(engine, monkeypatch, grammar, options):
    """The mask ends only once the other request has. EBNF gets no chance to be slow even once."""
    monkeypatch.setattr(grammar_threads, "SLOW_SECONDS", 0 if grammar is LARK else PATIENCE)
    fill_mask, masks, stuck, free = CachedConstraint.fill_mask, [], threading.Event(), threading.Event()

    def slow(self, mask):
        masks.append(mask)
        if len(masks) == 6:
            stuck.set()
            free.wait(PATIENCE)
        fill_mask(self, mask)

    monkeypatch.setattr(CachedConstraint, "fill_mask", slow)
    heavy = Call(engine, "the story", grammar=grammar, min_tokens=12, bad_words=["."], **options)
    try:
        assert stuck.wait(PATIENCE)
        assert Call(engine, "Hello").done.wait(PATIENCE / 4) and not heavy.done.is_set()
    finally:
        free.set()
    assert not heavy.wait().last.error
    assert_idle(engine)


def test_a_request_is_cancelled_without_waiting_for_its_mask(engine, monkeypatch):
    stuck, free = threading.Event(), threading.Event()
    monkeypatch.setattr(CachedConstraint, "accept", lambda *_: (stuck.set(), free.wait(PATIENCE)))
    call = Call(engine, "the story", grammar=EBNF)
    try:
        assert stuck.wait(PATIENCE)
        call.handle.cancel()
        assert call.done.wait(PATIENCE / 4) and call.wait().last.finish_reason == "cancelled"
        assert_idle(engine)
    finally:
        free.set()


def test_a_failure_in_the_background_fails_its_request_alone(engine, monkeypatch):
    monkeypatch.setattr(CachedConstraint, "accept", lambda *_: False)
    failing, other = Call(engine, "the story", grammar=EBNF, n=2), Call(engine, "Hello")
    assert isinstance(failing.wait().last.error, SchemaError) and not other.wait().last.error
    assert_idle(engine)


@pytest.mark.parametrize("options", [{"n": 3, "temperature": 1, "seed": 1, "logprobs": 2}, {"beam_width": 3}], ids=str)
@pytest.mark.parametrize("grammar", [LARK, RECORD], ids=["lark", "schema"])
def test_an_answer_is_the_same_wherever_its_grammar_runs(engine, monkeypatch, grammar, options):
    def answers(slow_seconds):
        monkeypatch.setattr(grammar_threads, "SLOW_SECONDS", slow_seconds)
        (call := Call(engine, "the story", grammar=grammar, **options)).wait()
        assert all(answer.token_ids for answer in call.answers)
        return [(one.token_ids, one.text, len(one.logprobs), len(one.candidates)) for one in call.answers]

    assert answers(-1) == answers(PATIENCE)
