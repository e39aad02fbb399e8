"""On the fallback path, which computes one sequence in a step, a heavy request leaves most of the model to others."""

import threading
from functools import partial
from itertools import count

import pytest
import torch

from tests.engine.driving import PATIENCE, Call, ask, load
from tests.sdk.server.serving import eventually
from tests.tiny import tiny_checkpoint
from treadle_engine import torch_threads
from treadle_engine.grammar.matchers.memo import CachedConstraint
from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.pages import PagePool
from treadle_engine.scheduling.sequence import TokenSequence
from treadle_engine.scheduling.turns import TurnScheduler
from treadle_types.grammar import GrammarText


class Turns:
    def __init__(self):
        self.scheduler, self._arrivals = TurnScheduler(CacheManager(PagePool(256), reuses=False), 512, 8), count()

    def add(self, **options):
        self.scheduler.add(sequence := TokenSequence([1, 2], arrival=next(self._arrivals), **options))
        return sequence

    def step(self):
        (sequence,), plan = self.scheduler.schedule()
        self.scheduler.cache.advance(sequence, len(plan.chunks[0].tokens))
        sequence.tokens.append(1)
        return sequence

    def steps(self, count):
        return [self.step() for _ in range(count)]


@pytest.mark.parametrize(("width", "head_start"), [(1, 40), (128, 1)], ids=["long", "wide"])
def test_a_short_request_goes_first_and_has_four_steps_in_five(width, head_start):
    turns = Turns()
    heavy = turns.add(width=width)
    turns.steps(head_start)
    short = turns.add()
    assert turns.steps(39) == [short] * 3 + [heavy] + ([short] * 4 + [heavy]) * 7


def test_steps_that_a_grammar_slows_count_against_its_request():
    turns = Turns()
    heavy = turns.add()
    turns.steps(2)
    short, taken = turns.add(), []
    for _ in range(60):
        taken.append(turns.step())
        heavy.paused = taken[-1] is heavy  # for the one step that its mask takes
    assert taken.count(short) >= 1.8 * taken.count(heavy)


def test_equal_requests_have_equal_turns_and_a_less_urgent_one_waits():
    turns = Turns()
    turns.add(priority=1)
    equals = [turns.add() for _ in range(3)]
    assert turns.steps(30) == equals * 10


def test_a_stream_of_new_requests_does_not_starve_a_long_one():
    turns, taken = Turns(), []
    long = turns.add()
    turns.steps(10)
    new = turns.add()
    for _ in range(50):
        taken.append(turns.step())
        if taken[-1] is new:
            turns.scheduler.remove(new)
            new = turns.add()
    assert taken.count(long) == 10


def test_the_model_leaves_a_cpu_to_a_mask_for_as_long_as_it_is_being_computed(tmp_path, monkeypatch, request):
    def threads_of_a_step():
        ask(engine, [7, 8], max_tokens=1)
        return seen[-1]

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(torch_threads, "usable_cpus", lambda: 2)
    tiny_checkpoint(tmp_path, tokenizer=True, num_hidden_layers=1)
    stuck, free, seen = threading.Event(), threading.Event(), []
    with load(tmp_path, fallback=True) as engine:
        engine.model._module.model.layers[0].register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
        assert threads_of_a_step() == 2
        monkeypatch.setattr(CachedConstraint, "accept", lambda *_: (stuck.set(), free.wait(PATIENCE)))
        slow = Call(engine, "the story", grammar=GrammarText('root ::= [a-z ]+ "."', "ebnf"), max_tokens=1)
        try:
            assert stuck.wait(PATIENCE) and threads_of_a_step() == 1
        finally:
            free.set()
        slow.wait()
        eventually(lambda: threads_of_a_step() == 2)
