"""The life of a request, from its arrival to its last output."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from treadle_engine.generation.beams import Beam, BeamSearch
from treadle_engine.generation.choice import Choice, Preamble
from treadle_engine.generation.job import RequestState
from treadle_engine.generation.stats import Totals
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import EngineOutput
from treadle_engine.runtime import compute
from treadle_engine.scheduling.scheduler import Scheduler
from treadle_types.errors import ServerError, TreadleError

if TYPE_CHECKING:
    from torch import Tensor

_log = logging.getLogger("treadle.engine")


class RequestTracker:
    """The requests in flight on one model. All but `submit` and `cancel` runs on the compute thread."""

    def __init__(self, scheduler: Scheduler[Preamble | Choice], totals: Totals) -> None:
        self.scheduler, self.totals = scheduler, totals
        self.jobs: set[RequestState] = set()
        self.closed = False

    def submit(self, job: RequestState) -> None:
        self.jobs.add(job)
        compute.thread.post(partial(self._start, job))

    def cancel(self, job: RequestState) -> None:
        compute.thread.post(partial(self._end, job, None))

    def close(self) -> None:
        self.closed = True
        for job in list(self.jobs):
            self._end(job, ServerError("the model was closed before the request finished"))

    def _start(self, job: RequestState) -> None:
        if self.closed:  # since it was submitted
            self.close()
        if job not in self.jobs:
            return
        scoring = job.prompt_logprobs is not None and len(job.prompt) > 1
        if job.grammar is not None and not job.grammar.done():
            job.grammar.add_done_callback(lambda _: compute.thread.post(partial(self.start_choices, job)))
        elif not scoring:
            self.start_choices(job)
            return
        if scoring or (len(job.prompt) > 1 and self.scheduler.cache.reuses):
            self._add(Preamble(job))

    def begin(self, sequence: Preamble | Choice) -> None:
        """Count a request's first step."""
        job, totals = sequence.job, self.totals
        assert job.queued_since is not None
        job.cached_tokens = min(sequence.cached or 0, len(job.prompt))
        totals.started_requests += 1
        totals.queued_seconds += max(0.0, (compute.thread.began or 0.0) - job.queued_since)
        totals.prompt_tokens += len(job.prompt)
        totals.cached_tokens += job.cached_tokens
        job.queued_since = None

    def start_choices(self, job: RequestState) -> None:
        """Once the grammar is compiled and the prompt is scored, whichever comes last."""
        grammar, scores = job.grammar, job.prompt_logprobs
        if job.started or job not in self.jobs or (grammar is not None and not grammar.done()):
            return
        try:
            constraint = None if grammar is None else grammar.result()
            if scores is not None and len(scores) < len(job.prompt) - 1:
                return
            job.started = True
            for preamble in job.sequences.copy():
                self.retire(preamble)
            if job.sampling.beam_width > 1:
                self._search(BeamSearch(job, constraint))
            else:
                self._sample(job, constraint)
        except BaseException as error:  # a panic in a matcher's Rust is no Exception
            self.fail(job, error)

    def _sample(self, job: RequestState, constraint: Constraint | None) -> None:
        forks = [None if constraint is None else constraint.fork() for _ in range(1, job.sampling.n)]
        choices = [Choice(job, index, own) for index, own in enumerate([constraint, *forks])]
        for choice in choices:
            self._add(choice)
        for choice in choices:
            self.deliver(choice)

    def branch(self, beam: Beam, logits: Tensor) -> None:
        """A beam has its logits. It leaves its pages to the prefix cache, where those that go on from it find them."""
        beam.search.offer(beam, logits)
        self.retire(beam)
        job, search = beam.job, beam.search
        if job.sequences:
            return
        if job.grammar_work and job.grammar_work.in_background:
            job.grammar_work.add(search.advance, partial(self.after_grammar_work, job, partial(self._search, search)))
            job.grammar_work.start()
        else:
            with job.grammar_work or nullcontext():
                search.advance()
            self._search(search)

    def after_grammar_work(self, job: RequestState, then: Callable[[], None], error: BaseException | None) -> None:
        """Go on with a request whose grammar has been worked on in the background, unless it has ended meanwhile."""
        if job not in self.jobs:
            return
        if error:
            self.fail(job, error)
            return
        try:
            then()
        except BaseException as failure:
            self.fail(job, failure)
        compute.thread.wake(job.worker)

    def _search(self, search: BeamSearch) -> None:
        for beam in search.beams:
            self._add(beam)
        if not search.beams:
            for output in search.outputs():
                self.totals.generated_tokens += len(output.token_ids)
                self._conclude(search.job, output)
                self._send(search.job, output)

    def _add(self, sequence: Preamble | Choice) -> None:
        sequence.job.sequences.append(sequence)
        self.scheduler.add(sequence)
        compute.thread.wake(sequence.job.worker)

    def retire(self, sequence: Preamble | Choice) -> None:
        sequence.job.sequences.remove(sequence)
        sequence.retired = True
        if self.closed:  # perhaps because the scheduler broke, which must not leave the request unanswered
            with suppress(Exception):
                self.scheduler.remove(sequence)
        else:
            self.scheduler.remove(sequence)
            compute.thread.wake(sequence.job.worker)  # another may have been waiting for its room
        if type(sequence) is Choice:
            self.totals.generated_tokens += sequence.generated
            self.totals.forced_tokens += sequence.forced

    def deliver(self, choice: Choice) -> None:
        if output := choice.take_output():
            if output.finish_reason:
                self.retire(choice)
                self._conclude(choice.job, output)
            self._send(choice.job, output)

    def _conclude(self, job: RequestState, last: EngineOutput) -> None:
        """Comes before a last output is sent, so that whoever gets it finds everything freed."""
        last.cached_tokens = job.cached_tokens
        job.unfinished.remove(last.index)
        if not job.unfinished:
            job.release()
            self.jobs.remove(job)

    def _send(self, job: RequestState, output: EngineOutput) -> None:
        try:
            job.on_output(output)
        except BaseException:
            _log.warning("an output callback failed", exc_info=True)
            self.cancel(job)  # nobody is listening

    def fail(self, job: RequestState, error: BaseException) -> None:
        _log.debug("a request failed", exc_info=error)
        if not isinstance(error, TreadleError):
            error = ServerError(f"the engine failed: {type(error).__name__}: {' '.join(str(error).split())}")
        self._end(job, error.with_traceback(None))

    def _end(self, job: RequestState, error: TreadleError | None) -> None:
        """End a request's unfinished choices with an error, or as cancelled."""
        for sequence in job.sequences.copy():
            self.retire(sequence)
        for index in sorted(job.unfinished):
            last = EngineOutput(index, finish_reason=None if error else "cancelled", error=error)
            self._conclude(job, last)
            self._send(job, last)
