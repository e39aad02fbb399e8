"""One step of generation, on the compute thread: schedule, forward pass, logits, sample, and deliver."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, cast

from treadle_engine.backends.probabilities import (
    PendingLogprob,
    PendingTopTokens,
    host_logprobs,
    known_logprobs,
    pending_logprobs,
    top_tokens,
)
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.beams import Beam
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.generation.encoder import Encoder
from treadle_engine.generation.loading import LoadedModel, unload
from treadle_engine.generation.media.encoder_cache import EncoderCache
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.speculation.verifier import Draft, verify
from treadle_engine.generation.stats import Totals
from treadle_engine.generation.tokens.grammar_threads import GrammarWork, start_all
from treadle_engine.parallel.sampling import RowRequest
from treadle_engine.request import TokenLogprob
from treadle_engine.runtime.memory import explain
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.scheduling.scheduler import MAX_WIDTH_ON_CPU, WIDTH_RATIO, WIDTH_RATIO_ON_ACCELERATOR, Scheduler
from treadle_engine.scheduling.turns import TurnScheduler
from treadle_types.errors import ServerError

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.models.model import Model
    from treadle_engine.parallel.model import ShardedModel

COUNT_SECONDS = 1.0  # between reads of an accelerator's expert counts, each of which waits for it

Sequences = list[PrefillSequence | Choice]
ReadyRows = list[tuple[Choice, int]]  # each with its last row
ForcedRows = list[tuple[Choice, int]]  # the rows that predict forced tokens of values, each with its choice


class BeamOrDraftRows(NamedTuple):
    """A choice that is not sampled with the batch: a beam, or one with draft tokens to verify."""

    choice: Choice
    rows: range  # of its last known token, and of each draft token
    draft_tokens: Sequence[int]


class PendingSample(NamedTuple):
    """A sampling call whose tokens may still be on their way from the device."""

    choices: list[Choice]
    sampled: Sequence[SampleOutput]
    logprobs: dict[Choice, PendingLogprob]
    top_tokens: dict[int, PendingTopTokens]  # by row


class Runner:
    """Steps one model. A request that fails in a stage frees its pages and drops out; the others go on."""

    def __init__(self, loaded: LoadedModel, embeddings: EncoderCache, totals: Totals) -> None:
        on_cpu = loaded.model.backend.device.type == "cpu"
        widths = (WIDTH_RATIO, MAX_WIDTH_ON_CPU) if on_cpu else (WIDTH_RATIO_ON_ACCELERATOR, None)
        sizes = loaded.cache, loaded.step_tokens, loaded.max_sequences
        self.scheduler: Scheduler[PrefillSequence | Choice] = (
            TurnScheduler(*sizes) if loaded.fallback else Scheduler(*sizes, *widths)
        )
        self.tracker = RequestTracker(self.scheduler, totals)
        self.speculator, self.ranks = loaded.speculator, loaded.ranks
        self.overlaps = loaded.model.backend.overlaps and self.speculator is None  # drafts need the last token
        self._totals = totals
        self._model: Model | None = loaded.model
        self._encoder = Encoder(self.tracker, embeddings) if loaded.model.has_encoder else None
        self._pending_sample: PendingSample | None = None
        self._expert_tokens = None if on_cpu or loaded.fallback or self.ranks else loaded.model.expert_tokens()
        self._counted_at = monotonic()

    @property
    def model(self) -> Model:
        if self._model is None:
            raise ServerError("the model is closed or asleep")
        return self._model

    @property
    def memory_bytes(self) -> int:
        model, cache = self._model, self.scheduler.cache
        if model is None:
            return 0
        size = model.weights.stored_bytes + cache.pool.touched * model.page_bytes
        if cache.windows:
            size += (cache.windows.pool.touched - cache.pool.touched) * model.window_page_bytes
        return size + (cache.states.pool.touched * model.state_bytes if cache.states else 0)

    @property
    def expert_tokens(self) -> list[tuple[int, int, int, int]]:
        """The model's `expert_tokens`. An accelerator's are those last read by `step`, so no caller waits."""
        model = self.model
        return model.expert_tokens() if self._expert_tokens is None else self._expert_tokens

    def step(self) -> bool:
        batch, plan = self.scheduler.schedule()
        if self.scheduler.blocked and self._encoder:
            self._encoder.wake(self.model)
        if self._expert_tokens and (not batch or monotonic() > self._counted_at + COUNT_SECONDS):
            with suppress(RuntimeError, ServerError):  # the next pass reports a failed device or a closed model
                self._expert_tokens, self._counted_at = self.model.expert_tokens(), monotonic()
        if not batch:
            return self._commit()
        try:
            self._forward(batch, plan)
            self._commit(batch)  # with overlap, the previous step's tokens, which this pass read on the device
            ready, separate, forced = self._record_pass(batch, plan)
            from_ranks = None
            if self.ranks:  # only a logits processor needs its row in this process
                from_ranks = self._sample_on_ranks([each for each in ready if not each[0].state.processors], forced)
                ready, forced = [each for each in ready if each[0].state.processors], []
            choices, rows, sample_inputs = self._sample_inputs(ready)
            rows += [row for each in separate for row in each.rows]
            logits = self._logits(rows, forced)
            if logits is not None:
                self._sample(choices, self._settle_separately(separate, logits), sample_inputs)
            if from_ranks:
                self._pending_sample = from_ranks
                self._commit()
            if self.speculator:
                self.speculator.propose(self.scheduler.running, (batch, plan))
        except BaseException as error:
            self._fail(batch, error)
        return True

    def close(self) -> None:
        self.tracker.close()
        if self._encoder:
            self._encoder.close()
        if self._model is not None:
            device = self._model.backend.device
            self._model = self.speculator = self._pending_sample = None
            if self.ranks:
                self.ranks.close()
            unload(device)

    def _forward(self, batch: Sequences, plan: StepPlan) -> None:
        embeddings: list[tuple[list[int], Tensor]] = []
        row = 0
        for sequence, chunk in zip(batch, plan.chunks, strict=True):
            state = sequence.state
            if state.queued_since:
                self.tracker.begin(sequence)
            if chunk.start < state.media.end:
                embeddings += state.media.rows(chunk.start, chunk.start + len(chunk.tokens), row)
            row += len(chunk.tokens)
        self.model.forward(plan, embeddings)
        self._totals.forward_passes += 1
        self._totals.computed_tokens += row

    def _record_pass(self, batch: Sequences, plan: StepPlan) -> tuple[ReadyRows, list[BeamOrDraftRows], ForcedRows]:
        """Commit the pass to the cache. Returns the choices to sample, the beams and drafts, and forced rows."""
        computed: list[tuple[PrefillSequence | Choice, int]] = []  # to their last known token, each with its row
        scoring: list[tuple[PrefillSequence | Choice, int]] = []  # each with the row of its position 0
        separate: list[BeamOrDraftRows] = []
        forced: ForcedRows = []
        end = 0
        for sequence, chunk in zip(batch, plan.chunks, strict=True):
            count = len(chunk.tokens)
            end += count
            if sequence.retired:
                continue
            reached = chunk.start + count
            if sequence.logits_at and type(sequence) is Choice:
                forced += [(sequence, end + at - reached) for at in sequence.logits_at if at < reached]
            drafted = reached - len(sequence.tokens)
            if drafted > 0 and isinstance(sequence, Choice):
                separate.append(BeamOrDraftRows(sequence, range(end - drafted - 1, end), chunk.tokens[-drafted:]))
                continue
            self.scheduler.cache.advance(sequence, count)
            if sequence.logits_from < sequence.computed:
                scoring.append((sequence, end - sequence.computed))
            if drafted >= 0:
                computed.append((sequence, end - 1))
        if scoring:
            self._score(scoring)
        ready: ReadyRows = []
        for sequence, row in computed:
            if sequence.retired:
                continue
            if type(sequence) is Choice:
                if not sequence.finish_reason:
                    ready.append((sequence, row))
            elif isinstance(sequence, Beam):
                separate.append(BeamOrDraftRows(sequence, range(row, row + 1), ()))
            else:
                self.tracker.retire(sequence)
                self.tracker.start_choices(sequence.state)
        return ready, separate, forced

    def _logits(self, rows: list[int], forced: ForcedRows) -> Tensor | None:
        """Return [len(rows), vocab] logits. Forced rows share the call if they fit, so weights are read once."""
        max_rows = self.scheduler.max_sequences
        while forced and len(rows) + len(forced) > max_rows:
            self._read_forced(forced[:max_rows], self.model.head([row for _, row in forced[:max_rows]]))
            forced = forced[max_rows:]
        if not forced:
            return self.model.head(rows) if rows else None
        logits = self.model.head([*rows, *(row for _, row in forced)])
        self._read_forced(forced, logits[len(rows) :])
        return logits[: len(rows)] if rows else None

    def _read_forced(self, forced: ForcedRows, logits: Tensor) -> None:
        ending = any(choice.finish_reason for choice, _ in forced)  # no later sample will wait for the device
        self._record_forced(forced, top_tokens(logits, range(len(forced)), wait=ending))

    def _record_forced(self, forced: ForcedRows, pending: Sequence[PendingTopTokens]) -> None:
        for (choice, _), found in zip(forced, pending, strict=True):
            if not choice.retired:
                choice.record_forced(found)
                if choice.finish_reason:
                    self.tracker.deliver(choice)

    def _score(self, scoring: list[tuple[PrefillSequence | Choice, int]]) -> None:
        """Record the logprobs of tokens that were not sampled: the prompt's, and forced ones."""
        wanted = [
            (sequence, offset + position, sequence.targets[position + 1])
            for sequence, offset in scoring
            for position in range(sequence.logits_from, min(sequence.computed, len(sequence.targets) - 1))
        ]
        for start in range(0, len(wanted), self.scheduler.max_sequences):
            owners, rows, tokens = zip(*wanted[start : start + self.scheduler.max_sequences], strict=True)
            entries = known_logprobs(self.model.head(rows), tokens, [owner.alternatives for owner in owners])
            for owner, entry in zip(owners, entries, strict=True):
                owner.score(entry)
        for sequence, _ in scoring:
            if type(sequence) is Choice and not sequence.retired:
                self.tracker.deliver(sequence)

    def _sample_inputs(self, ready: ReadyRows) -> tuple[list[Choice], list[int], list[SampleInput]]:
        choices, rows, sample_inputs = [], [], []
        for choice, row in ready:
            try:
                if work := choice.state.grammar_work:
                    with work:
                        sample_inputs.append(choice.sample_input())
                else:
                    sample_inputs.append(choice.sample_input())
                choices.append(choice)
                rows.append(row)
            except Exception as error:
                self.tracker.fail(choice.state, error)
        return choices, rows, sample_inputs

    def _settle_separately(self, separate: list[BeamOrDraftRows], logits: Tensor) -> Tensor:
        """Extend beams and verify drafts from the last rows of `logits`, and return the other rows."""
        if not separate:
            return logits
        row = others = len(logits) - sum(len(each.rows) for each in separate)
        beams: dict[int, Beam] = {}
        drafts = []
        for choice, rows, draft_tokens in separate:
            if isinstance(choice, Beam):
                beams[row] = choice
            else:
                drafts.append(Draft(choice, draft_tokens, row))
            row += len(rows)
        for beam, logprobs in zip(beams.values(), host_logprobs(logits, list(beams)), strict=True):
            try:
                if not beam.retired:
                    self.tracker.branch(beam, logprobs)
            except Exception as error:
                self.tracker.fail(beam.state, error)
        verify(drafts, logits, self.model.backend, self.tracker)
        return logits[:others]

    def _sample(self, choices: list[Choice], logits: Tensor, sample_inputs: list[SampleInput]) -> None:
        if not choices:
            return
        reporting = [row for row, choice in enumerate(choices) if choice.state.reports_candidates]
        found = dict(zip(reporting, top_tokens(logits, reporting, wait=False), strict=True))
        logprobs = {}
        if reading := [(row, choice) for row, choice in enumerate(choices) if choice.state.reads_logits]:
            # The model's own, before anything edits the logits.
            rows = {choice: row for row, choice in reading if choice.state.sampling.logprobs is not None}
            pending = pending_logprobs(logits, list(rows.values()), [choice.alternatives for choice in rows])
            logprobs = dict(zip(rows, pending, strict=True))
        for row, choice in reading:
            try:
                choice.process(logits[row])
            except Exception as error:
                self.tracker.fail(choice.state, error)
        self._pending_sample = PendingSample(choices, self.model.backend.sample(logits, sample_inputs), logprobs, found)
        if not self.overlaps:
            self._commit()
            return
        for row, choice in enumerate(choices):
            state = choice.state
            if state.max_tokens - choice.generated > 1 and not (state.grammar_work and state.has_slow_grammar):
                choice.draft_tokens = (-1 - row,)

    def _sample_on_ranks(self, ready: ReadyRows, forced: ForcedRows) -> PendingSample:
        """Have a split model's ranks sample these rows, and record the top tokens of the forced ones."""
        choices, rows, sample_inputs = self._sample_inputs(ready)
        requests = [
            RowRequest(row, choice.state.reports_candidates, draw, choice.state.sampling.logprobs)
            for choice, row, draw in zip(choices, rows, sample_inputs, strict=True)
        ]
        results = cast("ShardedModel", self.model).sample([*requests, *(RowRequest(row, True) for _, row in forced)])
        found: dict[int, PendingTopTokens] = {
            row: result.top_tokens.copy for row, result in enumerate(results) if result.top_tokens is not None
        }
        self._record_forced(forced, [found[row] for row in range(len(choices), len(results))])
        logprobs: dict[Choice, PendingLogprob] = {
            choice: partial(_known, result.logprob)
            for choice, result in zip(choices, results, strict=False)
            if result.logprob
        }
        return PendingSample(choices, [result.sampled for result in results if result.sampled], logprobs, found)

    def _commit(self, in_pass: Sequence[PrefillSequence | Choice] = ()) -> bool:
        """Append the pending sample's tokens, waiting for the device. Returns False if none was pending.

        The sequences `in_pass` are in the current forward pass, so their grammar work cannot go to the background.
        """
        if self._pending_sample is None:
            return False
        (choices, sampled, logprobs, found), self._pending_sample = self._pending_sample, None
        in_background: set[GrammarWork] = set()
        for row, choice in enumerate(choices):
            if choice.retired:
                continue
            try:
                work, output = choice.state.grammar_work, sampled[row]
                entry = (
                    logprobs[choice](output.token) if logprobs and choice in logprobs and output.token >= 0 else None
                )
                if work is None:
                    choice.commit(output)
                elif work.in_background and choice not in in_pass:
                    self._commit_in_background(work, choice, output, found.get(row), entry)
                    in_background.add(work)
                    continue
                else:
                    with work:
                        choice.commit(output, found.get(row))
                if entry:
                    choice.score(entry)
                self.tracker.deliver(choice)
            except BaseException as error:
                self._fail([choice], error)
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

        choice.paused = True
        work.add(advance, partial(self.tracker.after_grammar_work, choice.state, partial(self._deliver, choice, entry)))

    def _deliver(self, choice: Choice, entry: TokenLogprob | None) -> None:
        choice.paused = False
        if entry:
            choice.score(entry)
        self.tracker.deliver(choice)

    def _fail(self, batch: Sequences, error: BaseException) -> None:
        for sequence in batch:
            self.tracker.fail(sequence.state, explain(error, "step"))
        self._commit()


def _known(entry: TokenLogprob, token: int) -> TokenLogprob:
    return entry
