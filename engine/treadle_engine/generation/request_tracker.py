"""Tracks requests from arrival to last output: creates their sequences, delivers outputs, and ends them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from treadle_engine.generation.beams import Beam, BeamSearch
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.stats import Totals
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import EngineOutput
from treadle_engine.runtime import compute
from treadle_engine.runtime.memory import explain
from treadle_engine.scheduling.scheduler import Scheduler
from treadle_types.errors import ServerError, TreadleError

if TYPE_CHECKING:
    from torch import Tensor

_log = logging.getLogger("treadle.engine")


class RequestTracker:
    """The requests in flight on one model. All but `submit` and `cancel` runs on the compute thread."""

    def __init__(self, scheduler: Scheduler[PrefillSequence | Choice], totals: Totals) -> None:
        self.scheduler, self.totals = scheduler, totals
        self.requests: dict[RequestState, list[PrefillSequence | Choice]] = {}  # with its sequences in the scheduler
        self.closed = False

    def submit(self, state: RequestState) -> None:
        self.requests[state] = []
        compute.compute_thread.post(partial(self._start, state))

    def cancel(self, state: RequestState) -> None:
        compute.compute_thread.post(partial(self._end, state, None))

    def close(self) -> None:
        self.closed = True
        for state in list(self.requests):
            self._end(state, ServerError("the model was closed before the request finished"))

    def _start(self, state: RequestState) -> None:
        if self.closed:  # closed after the request was submitted
            self.close()
        if state not in self.requests:
            return
        scoring = state.prompt_logprobs is not None and len(state.prompt) > 1
        if state.grammar is not None and not state.grammar.done():
            state.grammar.add_done_callback(lambda _: compute.compute_thread.post(partial(self.start_choices, state)))
        elif not scoring:
            self.start_choices(state)
            return
        if scoring or (len(state.prompt) > 1 and self.scheduler.cache.reuses):
            self._add(PrefillSequence(state))

    def begin(self, sequence: PrefillSequence | Choice) -> None:
        """Count a request's first step."""
        state, totals = sequence.state, self.totals
        assert state.queued_since is not None
        state.cached_tokens = min(sequence.cached or 0, state.prompt_length)
        totals.started_requests += 1
        totals.queued_seconds += max(0.0, (compute.compute_thread.began or 0.0) - state.queued_since)
        totals.prompt_tokens += state.prompt_length
        totals.cached_tokens += state.cached_tokens
        state.queued_since = None

    def start_choices(self, state: RequestState) -> None:
        """Create a request's choices or beams, if its grammar is compiled and its prompt is scored."""
        grammar, scores = state.grammar, state.prompt_logprobs
        if state.started or state not in self.requests or (grammar is not None and not grammar.done()):
            return
        try:
            constraint = None if grammar is None else grammar.result()
            if scores is not None and len(scores) < len(state.prompt) - 1:
                return
            state.started = True
            for prefill in self.requests[state].copy():
                self.retire(prefill)
            if state.sampling.beam_width > 1:
                self._search(BeamSearch(state, constraint))
            else:
                self._sample(state, constraint)
        except BaseException as error:  # a panic in a matcher's Rust is no Exception
            self.fail(state, error)

    def _sample(self, state: RequestState, constraint: Constraint | None) -> None:
        forks = [None if constraint is None else constraint.fork() for _ in range(1, state.sampling.n)]
        choices = [Choice(state, index, fork) for index, fork in enumerate([constraint, *forks])]
        for choice in choices:
            self._add(choice)
        for choice in choices:
            self.deliver(choice)

    def branch(self, beam: Beam, logprobs: Tensor) -> None:
        """Give a beam's [vocab] logprobs to its search, and retire it. Its children find its pages in the cache."""
        beam.search.add_logprobs(beam, logprobs)
        self.retire(beam)
        state, search = beam.state, beam.search
        if self.requests[state]:
            return
        if state.grammar_work and state.grammar_work.in_background:
            state.grammar_work.add(
                search.advance, partial(self.after_grammar_work, state, partial(self._search, search))
            )
            state.grammar_work.start()
        else:
            with state.grammar_work or nullcontext():
                search.advance()
            self._search(search)

    def after_grammar_work(
        self, state: RequestState, callback: Callable[[], None], error: BaseException | None
    ) -> None:
        """Resume a request after background grammar work, unless it has ended meanwhile."""
        if state not in self.requests:
            return
        if error:
            self.fail(state, error)
            return
        try:
            callback()
        except BaseException as failure:
            self.fail(state, failure)
        compute.compute_thread.wake(state.worker)

    def _search(self, search: BeamSearch) -> None:
        for beam in search.beams:
            self._add(beam)
        if not search.beams:
            for output in search.outputs():
                self.totals.generated_tokens += len(output.token_ids)
                self._conclude(search.state, output)
                self.send(search.state, output)

    def _add(self, sequence: PrefillSequence | Choice) -> None:
        self.requests[sequence.state].append(sequence)
        self.scheduler.add(sequence)
        compute.compute_thread.wake(sequence.state.worker)

    def retire(self, sequence: PrefillSequence | Choice) -> None:
        """Remove a sequence from the scheduler, and free its pages."""
        self.requests[sequence.state].remove(sequence)
        sequence.retired = True
        if self.closed:  # perhaps because the scheduler broke, which must not leave the request unanswered
            with suppress(Exception):
                self.scheduler.remove(sequence)
        else:
            self.scheduler.remove(sequence)
            compute.compute_thread.wake(sequence.state.worker)  # a waiting sequence may now fit
        if type(sequence) is Choice:
            self.totals.generated_tokens += sequence.generated
            self.totals.forced_tokens += sequence.forced

    def deliver(self, choice: Choice) -> None:
        """Send a choice's new output, if any, and retire the choice if it has finished."""
        if output := choice.take_output():
            if output.finish_reason:
                self.retire(choice)
                self._conclude(choice.state, output)
            self.send(choice.state, output)

    def _conclude(self, state: RequestState, last: EngineOutput) -> None:
        """Mark a choice as finished. Call it before sending `last`, so that the receiver finds everything freed."""
        last.cached_tokens = state.cached_tokens
        state.unfinished.remove(last.index)
        if not state.unfinished:
            state.release()
            del self.requests[state]

    def send(self, state: RequestState, output: EngineOutput) -> None:
        try:
            state.on_output(output)
        except BaseException:
            _log.warning("an output callback failed", exc_info=True)
            self.cancel(state)  # its outputs can no longer be delivered

    def fail(self, state: RequestState, error: BaseException) -> None:
        _log.debug("a request failed", exc_info=error)
        error = explain(error, "step")
        if not isinstance(error, TreadleError):
            error = ServerError(f"the engine failed: {type(error).__name__}: {' '.join(str(error).split())}")
        self._end(state, error.with_traceback(None))

    def _end(self, state: RequestState, error: TreadleError | None) -> None:
        """End a request's unfinished choices with an error, or as cancelled."""
        for sequence in list(self.requests.get(state, ())):
            self.retire(sequence)
        for index in sorted(state.unfinished):
            last = EngineOutput(index, finish_reason=None if error else "cancelled", error=error)
            self._conclude(state, last)
            self.send(state, last)
