"""Samples a step's choices together, and appends and delivers their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.probabilities import PendingLogprob, PendingTopTokens, pending_logprobs, top_tokens
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.step.known_tokens import record_forced
from treadle_engine.generation.step.rows import ChoiceRows, ForcedRows
from treadle_engine.generation.tokens.filters import sample_filtered
from treadle_engine.generation.tokens.grammar_threads import GrammarWork, start_all
from treadle_engine.parallel.sampling import RowRequest
from treadle_engine.request import TokenLogprob

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.backends.base import Backend
    from treadle_engine.parallel.model import ShardedModel


class PendingSample(NamedTuple):
    """A sampling call whose tokens may still be on their way from the device."""

    choices: list[Choice]
    sampled: Sequence[SampleOutput]
    logprobs: dict[Choice, PendingLogprob]
    top_tokens: dict[Choice, PendingTopTokens]
    filtered: dict[int, SampleOutput] | None = None  # by row: those that were sampled on the host


class BatchSampler:
    """With `overlaps`, a sample stays `pending` until the next forward pass is queued, which reads it on the device."""

    def __init__(self, tracker: RequestTracker, overlaps: bool) -> None:
        self.pending: PendingSample | None = None
        self._tracker, self._overlaps = tracker, overlaps

    def draws(self, ready: ChoiceRows) -> list[SampleInput]:
        """Return how to sample each choice. One whose grammar fails is removed from `ready`."""
        draws = []
        for choice in list(ready):
            try:
                if work := choice.state.grammar_work:
                    with work:
                        draws.append(choice.sample_input())
                else:
                    draws.append(choice.sample_input())
            except Exception as error:
                del ready[choice]
                self._tracker.fail(choice.state, error)
        return draws

    def sample(self, choices: list[Choice], logits: Tensor, draws: list[SampleInput], backend: Backend) -> None:
        """Sample each choice from its row of `logits` [len(choices), vocab]."""
        reporting = {choice: row for row, choice in enumerate(choices) if choice.state.reports_candidates}
        found = dict(zip(reporting, top_tokens(logits, list(reporting.values()), wait=False), strict=True))
        logprobs = {}
        if reading := {choice: row for row, choice in enumerate(choices) if choice.state.reads_logits}:
            # The model's own, before anything edits the logits.
            rows = {choice: row for choice, row in reading.items() if choice.state.sampling.logprobs is not None}
            pending = pending_logprobs(logits, list(rows.values()), [choice.alternatives for choice in rows])
            logprobs = dict(zip(rows, pending, strict=True))
        filtered = {}
        for choice, row in reading.items():
            try:
                choice.process(logits[row])
                if choice.state.filters:
                    filtered[row] = sample_filtered(logits[row], draws[row], choice.state.filters)
                    draws[row] = SampleInput()  # greedy, which takes the one token that is left
            except Exception as error:
                self._tracker.fail(choice.state, error)
        self.pending = PendingSample(choices, backend.sample(logits, draws), logprobs, found, filtered)
        if not self._overlaps:
            self.commit()
            return
        for row, choice in enumerate(choices):
            state = choice.state
            if state.max_tokens - choice.generated > 1 and not (state.grammar_work and state.has_slow_grammar):
                choice.draft_tokens = (-1 - row,)

    def sample_on_ranks(self, ready: ChoiceRows, forced: ForcedRows, model: ShardedModel) -> PendingSample:
        """Have a split model's ranks sample these rows, and record the top tokens of the forced ones."""
        draws = self.draws(ready)
        requests = [
            RowRequest(row, choice.state.reports_candidates, draw, choice.state.sampling.logprobs)
            for (choice, row), draw in zip(ready.items(), draws, strict=True)
        ]
        results = model.sample([*requests, *(RowRequest(row, True) for _, row in forced)])
        tops = [result.top_tokens.copy for result in results[len(ready) :] if result.top_tokens is not None]
        record_forced(forced, tops, self._tracker)
        by_choice = dict(zip(ready, results, strict=False))
        return PendingSample(
            list(ready),
            [result.sampled for result in results if result.sampled],
            {choice: partial(_known, result.logprob) for choice, result in by_choice.items() if result.logprob},
            {choice: result.top_tokens.copy for choice, result in by_choice.items() if result.top_tokens is not None},
        )

    def commit(self, in_pass: Sequence[PrefillSequence | Choice] = ()) -> bool:
        """Append the pending sample's tokens, waiting for the device. Returns False if none was pending.

        The sequences `in_pass` are in the current forward pass, so their grammar work cannot go to the background.
        """
        if self.pending is None:
            return False
        (choices, sampled, logprobs, found, filtered), self.pending = self.pending, None
        tracker = self._tracker
        try:
            outputs = sampled[:]
        except BaseException as error:  # the device has failed
            for choice in choices:
                tracker.fail(choice.state, error)
            return True
        if filtered:
            outputs = [filtered.get(row, output) for row, output in enumerate(outputs)]
        in_background: set[GrammarWork] = set()
        for choice, output in zip(choices, outputs, strict=True):
            if choice.retired:
                continue
            try:
                if choice.is_plain:
                    if plain_output := choice.commit_plain(output):
                        tracker.send(choice.state, plain_output)
                    else:
                        tracker.deliver(choice)
                    continue
                entry = logprobs[choice](output.token) if choice in logprobs and output.token >= 0 else None
                if (work := choice.state.grammar_work) is None:
                    choice.commit(output)
                elif work.in_background and choice not in in_pass:
                    self._commit_in_background(work, choice, output, found.get(choice), entry)
                    in_background.add(work)
                    continue
                else:
                    with work:
                        choice.commit(output, found.get(choice))
                if entry:
                    choice.score(entry)
                tracker.deliver(choice)
            except BaseException as error:
                tracker.fail(choice.state, error)
        start_all(in_background)
        return True

    def _commit_in_background(
        self,
        work: GrammarWork,
        choice: Choice,
        sampled: SampleOutput,
        found: PendingTopTokens | None,
        entry: TokenLogprob | None,
    ) -> None:
        """Pause a choice while another thread advances its grammar and fills its next mask."""
        on_host = found().copy if found else None

        def advance() -> None:
            choice.commit(sampled, on_host)
            if not choice.finish_reason:
                choice.fill_mask()

        def deliver() -> None:
            choice.paused = False
            if entry:
                choice.score(entry)
            self._tracker.deliver(choice)

        choice.paused = True
        work.add(advance, partial(self._tracker.after_grammar_work, choice.state, deliver))


def _known(entry: TokenLogprob, token: int) -> TokenLogprob:
    return entry
