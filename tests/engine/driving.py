"""Runs requests on an engine and folds their outputs."""

import contextlib
import random
import threading
from dataclasses import dataclass, field

from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineRequest, SamplingParams
from treadle_engine.runtime import compute

PATIENCE = 120


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    certainty: list = field(default_factory=list)
    candidates: list = field(default_factory=list)
    last: object = None


class Call:
    def __init__(self, engine, prompt, on_output=None, **options):
        sampling = {name: options.pop(name) for name in SamplingParams.__dataclass_fields__ if name in options}
        params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | sampling)
        self.answers = [Answer() for _ in range(params.n)]
        self.started, self.done = threading.Event(), threading.Event()
        self._on_output = on_output
        self._late = []
        prompt = engine.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.handle = engine.submit(EngineRequest(prompt, params, **options), self._fold)

    def _fold(self, output):
        answer = self.answers[output.index]
        if answer.last:
            self._late.append(output)
        answer.token_ids += output.token_ids
        answer.text += output.text
        answer.logprobs += output.logprobs
        answer.certainty += output.certainty
        answer.candidates += output.candidates
        if output.finish_reason or output.error:
            answer.last = output
        self.started.set()
        if all(answer.last for answer in self.answers):
            self.done.set()
        if self._on_output:
            self._on_output(output)

    def wait(self):
        """The first choice, once all have ended."""
        assert self.done.wait(PATIENCE)
        assert not self._late
        return self.answers[0]


def ask(engine, prompt, **options):
    answer = Call(engine, prompt, **options).wait()
    if answer.last.error:
        raise answer.last.error
    return answer


def load(folder, **options):
    return contextlib.closing(Engine(str(folder), EngineOptions(**{"dtype": "float32"} | options)))


@contextlib.contextmanager
def together():
    """Holds the compute thread, so that all that is submitted meanwhile arrives before one step."""
    holding, free = threading.Event(), threading.Event()
    compute.compute_thread.start()
    compute.compute_thread.post(lambda: (holding.set(), free.wait(PATIENCE)))
    assert holding.wait(PATIENCE)
    try:
        yield
    finally:
        free.set()


def random_prompt(seed, length):
    return random.Random(seed).choices(range(20, 300), k=length)


def assert_idle(engine):
    stats = engine.stats
    assert (stats.requests, stats.sequences_running, stats.sequences_waiting) == (0, 0, 0)
    assert (stats.pages_free, stats.window_pages_held, stats.slots_held) == (stats.pages, 0, 0)
