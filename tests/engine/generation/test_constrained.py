"""Grammars in the step loop: masks, forced tokens, certainty and the thinking budget."""

import json
import re
import threading
from concurrent.futures import Future

import pytest
import torch

from tests.engine.driving import PATIENCE, Call, ask, assert_idle, load, together
from tests.tiny import tiny_checkpoint
from treadle_engine.request import ThinkingBudget
from treadle_engine.runtime import compute
from treadle_types.errors import OutputError, SchemaError
from treadle_types.grammar import Free, Json, Marker, OneOf, Regex, Series, Text

EOS = 2
PROMPT = "Please fill in the form that follows, and leave out nothing that it asks of you, however long it may be:"
FORM = Series(
    (Text("The number of the house is "), Regex("[0-9]"), Text(", and of the flat "), Regex("[0-9]"), Text("!"))
)
FILLED = r"The number of the house is \d, and of the flat \d!"
DIGITS = Regex("[0-9]{1,8}")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)


@pytest.fixture(scope="module")
def engine(tiny):
    with load(tiny[0]) as engine:
        for grammar in (FORM, DIGITS):
            ask(engine, PROMPT, grammar=grammar)  # so that no test waits for these to compile
        yield engine
        assert_idle(engine)


@pytest.fixture
def slow_grammar(engine, monkeypatch):
    """A future that stands for the next grammar's, and the constraint that it should get."""
    future, constraint = Future(), engine._compile(FORM).result()
    monkeypatch.setattr(engine, "_compile", lambda _: future)
    return future, constraint


@torch.no_grad()
def true_logprobs(tiny, engine, answer):
    prompt = engine.tokenizer.encode(PROMPT)
    return tiny[1](torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)


def budget(engine, tokens, **more):
    return ThinkingBudget(tokens, "</think>", engine.tokenizer.encode("\n</think>\n\n"), **more)


def test_only_the_open_places_cost_a_forward_pass(engine):
    before = engine.stats.forward_passes
    answer = ask(engine, PROMPT, grammar=FORM, max_tokens=50)
    assert re.fullmatch(FILLED, answer.text) and answer.last.finish_reason == "stop"
    assert answer.token_ids == engine.tokenizer.encode(answer.text)
    sampled = sum(certainty is not None for _, certainty in answer.certainty)
    assert engine.stats.forward_passes - before == sampled <= 4


def test_every_choice_follows_the_grammar_by_itself(engine):
    schema = {"type": "array", "items": {"enum": ["é🧵", 7, None]}, "minItems": 2, "maxItems": 3}
    call = Call(engine, PROMPT, grammar=Json(json.dumps(schema)), n=8, temperature=1, seed=0, max_tokens=200)
    call.wait()
    values = [json.loads(answer.text) for answer in call.answers]
    assert all(2 <= len(value) <= 3 and set(value) <= {"é🧵", 7, None} for value in values)
    assert len(set(map(tuple, values))) > 1


@pytest.mark.parametrize("max_tokens", [3, 50])
def test_forced_tokens_get_their_true_logprobs(tiny, engine, max_tokens):
    plain = ask(engine, PROMPT, grammar=FORM, max_tokens=max_tokens)  # leaves the forced tokens in the prefix cache
    answer = ask(engine, PROMPT, grammar=FORM, max_tokens=max_tokens, logprobs=2, prompt_logprobs=max_tokens == 3)
    assert [entry.token_id for entry in answer.logprobs] == answer.token_ids == plain.token_ids
    for entry, row in zip(answer.logprobs, true_logprobs(tiny, engine, answer), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.01)
        assert entry.top[0][1] == pytest.approx(row.max().item(), abs=0.01)


def test_certainty_is_the_probability_among_allowed_tokens(tiny, engine):
    answer = ask(engine, PROMPT, grammar=FORM, max_tokens=50)
    digits = [engine.tokenizer.encode(digit)[0] for digit in "0123456789"]
    rows = true_logprobs(tiny, engine, answer)
    for at, (token, (characters, certainty)) in enumerate(zip(answer.token_ids, answer.certainty, strict=True)):
        assert characters == len(engine.tokenizer.decode(answer.token_ids[: at + 1]))
        if token in digits:
            assert certainty == pytest.approx(rows[at, digits].softmax(-1).max().item(), abs=0.01)
    assert answer.certainty[0][1] is None


def test_forced_tokens_respect_limits_and_stops(engine):
    def cut(**options):
        answer = ask(engine, PROMPT, grammar=FORM, **options)
        return answer.text, answer.last.finish_reason

    before = engine.stats.forward_passes
    assert cut(max_tokens=2) == ("The number", "length")
    assert cut(stop=["of th"]) == ("The number ", "stop")
    assert cut(stop_token_ids=engine.tokenizer.encode(" of")) == ("The number", "stop")
    assert engine.stats.forward_passes == before
    needed = len(ask(engine, PROMPT, grammar=FORM, max_tokens=50).token_ids)
    assert cut(max_tokens=needed)[1] == "stop"


def test_min_tokens_and_ignore_eos_hold_until_the_grammar_is_finished(engine):
    def digits(**options):
        answer = ask(engine, PROMPT, grammar=DIGITS, logit_bias={EOS: 100}, max_tokens=30, **options)
        assert answer.text.isdigit() and answer.last.finish_reason == "stop"
        return len(answer.text)

    assert [digits(), digits(min_tokens=4), digits(min_tokens=20), digits(ignore_eos=True)] == [1, 4, 8, 8]


def test_bad_words_bind_only_where_the_grammar_leaves_a_choice(engine):
    answer = ask(engine, PROMPT, grammar=FORM, bad_words=[*"012345689", "house"], max_tokens=50)
    assert answer.text == "The number of the house is 7, and of the flat 7!"
    with pytest.raises(OutputError, match="bad_words"):
        ask(engine, PROMPT, grammar=FORM, bad_words=list("0123456789"), max_tokens=50)


def test_the_prompt_is_computed_while_its_grammar_compiles(engine, slow_grammar):
    future, constraint = slow_grammar
    before = engine.stats.computed_tokens
    with together():
        waiting = Call(engine, PROMPT, grammar=FORM, cache_scope="slow", max_tokens=50)
        other = Call(engine, [5], ignore_eos=True)
    other.wait()
    ahead = engine.stats.computed_tokens - before - 12
    assert ahead == len(engine.tokenizer.encode(PROMPT)) - 1 and not waiting.started.is_set()
    future.set_result(constraint)
    answer = waiting.wait()
    assert re.fullmatch(FILLED, answer.text) and answer.last.cached_tokens == 0
    assert engine.stats.computed_tokens - before - 12 - ahead <= len(answer.token_ids)


def test_a_request_can_be_cancelled_while_its_grammar_compiles(engine, slow_grammar):
    call = Call(engine, PROMPT, grammar=FORM)
    call.handle.cancel()
    assert call.wait().last.finish_reason == "cancelled" and slow_grammar[0].cancelled()
    settled = threading.Event()
    compute.compute_thread.post(settled.set)
    assert settled.wait(PATIENCE)
    assert_idle(engine)


def test_a_grammar_that_fails_fails_alone(engine, slow_grammar, monkeypatch):
    future, constraint = slow_grammar

    class Failing:
        def __getattr__(self, name):
            return getattr(constraint, name)

        def fill_mask(self, mask):
            raise SchemaError("too complex")

    future.set_result(Failing())
    with together():
        failing, other = Call(engine, PROMPT, grammar=FORM, max_tokens=50), Call(engine, PROMPT, ignore_eos=True)
    assert isinstance(failing.wait().last.error, SchemaError)
    assert len(other.wait().token_ids) == 12
    monkeypatch.undo()
    with pytest.raises(SchemaError):
        ask(engine, PROMPT, grammar=Regex("(unclosed"))


@pytest.mark.parametrize("tokens", [0, 5])
def test_the_thinking_budget_closes_the_block_once(engine, tokens):
    limit = budget(engine, tokens)
    answer = ask(engine, PROMPT, thinking_budget=limit, max_tokens=30)
    assert answer.token_ids[tokens : tokens + len(limit.closing_ids)] == limit.closing_ids
    assert answer.text.count("</think>") == 1 and len(answer.token_ids) == 30


def test_the_thinking_budget_hands_over_to_the_grammar(engine):
    grammar = Series((Free(("</think>",)), Marker("</think>"), Regex(r"\n?[0-9]{3}")))
    answer = ask(engine, PROMPT, grammar=grammar, thinking_budget=budget(engine, 5), max_tokens=30)
    thought = re.escape(engine.tokenizer.decode(answer.token_ids[:5]))
    assert re.fullmatch(thought + r"\n</think>\n?\d{3}", answer.text) and answer.last.finish_reason == "stop"


@pytest.mark.parametrize(("start", "closers"), [("<think>", 1), ("<think>a</think>", 1), ("No thought", 0)])
def test_the_thinking_budget_leaves_a_block_that_is_closed_or_never_opened(engine, start, closers):
    limit = budget(engine, 12, opener="<think>")
    answer = ask(engine, PROMPT, grammar=Series((Text(start), Free())), thinking_budget=limit, max_tokens=30)
    assert answer.text.count("</think>") == closers


def test_the_thinking_budget_waits_for_the_end_of_a_character(engine):
    grammar = Series((OneOf((Text("🧵"), Text("🪡"))), Free()))
    answer = ask(engine, PROMPT, grammar=grammar, thinking_budget=budget(engine, 1), max_tokens=20)
    assert re.match("[🧵🪡]\n</think>", answer.text)


def test_the_last_output_counts_the_reasoning_and_names_the_stop(engine):
    grammar = Series((Text("<think>a b</think> The end"), Free()))
    answer = ask(
        engine,
        PROMPT,
        grammar=grammar,
        thinking_budget=budget(engine, 25, opener="<think>"),
        stop=["z", "nd"],
        max_tokens=30,
    )
    assert engine.tokenizer.decode(answer.token_ids[: answer.last.reasoning_tokens]) == "<think>a b</think>"
    assert answer.last.stop == "nd"
    unclosed = ask(engine, PROMPT, thinking_budget=budget(engine, 25), logprobs=2, prompt_logprobs=True).last
    assert (unclosed.reasoning_tokens, unclosed.stop) == (12, None)
    pairs = zip(unclosed.prompt_top, unclosed.prompt_logprobs, strict=True)
    assert all(len(top) == 2 and top[0][1] >= max(top[1][1], own) for top, own in pairs)
