"""One step of generation, on the compute thread: schedule, forward pass, logits, sample, and deliver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.beams import Beam
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.generation.encoder import Encoder
from treadle_engine.generation.loading import LoadedModel, unload
from treadle_engine.generation.media.encoder_cache import EncoderCache
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.stats import Totals
from treadle_engine.generation.tokens.candidates import PendingTopTokens, top_tokens
from treadle_engine.generation.tokens.grammar_threads import GrammarWork, start_all
from treadle_engine.generation.tokens.sampler import token_logprob
from treadle_engine.request import TokenLogprob
from treadle_engine.runtime.memory import explain
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.scheduling.scheduler import MAX_WIDTH_ON_CPU, WIDTH_RATIO, WIDTH_RATIO_ON_ACCELERATOR, Scheduler
from treadle_engine.scheduling.turns import TurnScheduler
from treadle_types.errors import ServerError

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.models.model import Model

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
    logprobs: dict[Choice, Callable[[int], TokenLogprob]]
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

    def step(self) -> bool:
        batch, plan = self.scheduler.schedule()
        if self.scheduler.blocked and self._encoder:
            self._encoder.wake(self.model)
        if not batch:
            return self._commit()
        try:
            self._forward(batch, plan)
            self._commit(batch)  # with overlap, the previous step's tokens, which this pass read on the device
            ready, separate, forced = self._record_pass(batch, plan)
            choices, rows, sample_inputs = self._sample_inputs(ready)
            rows += [row for each in separate for row in each.rows]
            logits = self._logits(rows, forced)
            if logits is not None:
                self._sample(choices, self._settle_separately(separate, logits), sample_inputs)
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
        ready, separate = [], []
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
                self._score(sequence, end - sequence.computed)
            if drafted < 0 or sequence.retired:
                continue
            if type(sequence) is Choice:
                if not sequence.finish_reason:
                    ready.append((sequence, end - 1))
            elif isinstance(sequence, Beam):
                separate.append(BeamOrDraftRows(sequence, range(end - 1, end), ()))
            else:
                self.tracker.retire(sequence)
                self.tracker.start_choices(sequence.state)
        return ready, separate, forced

    def _logits(self, rows: list[int], forced: ForcedRows) -> Tensor | None:
        """Return [len(rows), vocab] logits. Forced rows share the call if they fit, so weights are read once."""
        max_rows = self.scheduler.max_sequences
        while forced and len(rows) + len(forced) > max_rows:
            self._record_forced(forced[:max_rows], self.model.head([row for _, row in forced[:max_rows]]))
            forced = forced[max_rows:]
        if not forced:
            return self.model.head(rows) if rows else None
        logits = self.model.head([*rows, *(row for _, row in forced)])
        self._record_forced(forced, logits[len(rows) :])
        return logits[: len(rows)] if rows else None

    def _record_forced(self, forced: ForcedRows, logits: Tensor) -> None:
        ending = any(choice.finish_reason for choice, _ in forced)  # no later sample will wait for the device
        for (choice, _), found in zip(forced, top_tokens(logits, range(len(forced)), wait=ending), strict=True):
            if not choice.retired:
                choice.record_forced(found)
                if choice.finish_reason:
                    self.tracker.deliver(choice)

    def _score(self, sequence: PrefillSequence | Choice, offset: int) -> None:
        """Record the logprobs of tokens that were not sampled: the prompt's, and forced ones."""
        end = min(sequence.computed, len(sequence.targets) - 1)
        while sequence.logits_from < end:
            positions = range(sequence.logits_from, min(sequence.logits_from + self.scheduler.max_sequences, end))
            logits = self.model.head([position + offset for position in positions])
            for position, row in zip(positions, logits, strict=True):
                target = sequence.targets[position + 1]
                sequence.score(token_logprob(row.log_softmax(-1), target, sequence.alternatives))
        if type(sequence) is Choice:
            self.tracker.deliver(sequence)

    def _sample_inputs(self, ready: ReadyRows) -> tuple[list[Choice], list[int], list[SampleInput]]:
        choices, rows, sample_inputs = [], [], []
        for choice, row in ready:
            try:
                with choice.state.grammar_work or nullcontext():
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
        others, *parts = logits.split_with_sizes(
            [len(logits) - sum(len(a.rows) for a in separate), *[len(a.rows) for a in separate]]
        )
        for (choice, _, draft_tokens), part in zip(separate, parts, strict=True):
            try:
                if isinstance(choice, Beam) and not choice.retired:
                    self.tracker.branch(choice, part[0])
                elif not choice.retired:
                    with choice.state.grammar_work or nullcontext():
                        self._verify(choice, draft_tokens, part)
            except Exception as error:
                self.tracker.fail(choice.state, error)
        return others

    def _verify(self, choice: Choice, draft: Sequence[int], logits: Tensor) -> None:
        """Verify draft tokens: sample each position as a plain step would, until a sample differs from the draft.

        This is rejection sampling with a one-hot draft distribution. `logits` is [1 + len(draft), vocab].
        """
        known, kept = len(choice.tokens), 0
        while True:
            if len(choice.tokens) == known + kept:  # otherwise the grammar has forced this one
                found = top_tokens(logits, [kept])[0] if choice.state.reports_candidates else None
                choice.commit(self.model.backend.sample(logits[kept : kept + 1], [choice.sample_input()])[0], found)
            elif choice.logits_at[:1] == [known + kept - 1]:
                choice.record_forced(top_tokens(logits, [kept])[0])
            if choice.finish_reason or kept == len(draft) or choice.tokens[known + kept] != draft[kept]:
                break
            kept += 1
        self.scheduler.cache.advance(choice, known + kept - choice.computed)
        self._totals.drafted_tokens += len(draft)
        self._totals.accepted_tokens += kept
        self.tracker.deliver(choice)

    def _sample(self, choices: list[Choice], logits: Tensor, sample_inputs: list[SampleInput]) -> None:
        if not choices:
            return
        reporting = [row for row, choice in enumerate(choices) if choice.state.reports_candidates]
        found = dict(zip(reporting, top_tokens(logits, reporting, wait=False), strict=True))
        logprobs = {}
        for row, choice in enumerate(choices):
            if choice.state.reads_logits:
                if choice.state.sampling.logprobs is not None:  # the model's own, before anything edits the logits
                    logprobs[choice] = _copy_logprobs(logits[row].log_softmax(-1), choice.alternatives)
                try:
                    choice.process(logits[row])
                except Exception as error:
                    self.tracker.fail(choice.state, error)
        self._pending_sample = PendingSample(choices, self.model.backend.sample(logits, sample_inputs), logprobs, found)
        if not self.overlaps:
            self._commit()
            return
        for row, choice in enumerate(choices):
            if choice.tokens_left > 1 and not choice.state.has_slow_grammar:
                choice.draft_tokens = (-1 - row,)

    def _commit(self, in_pass: Sequence[PrefillSequence | Choice] = ()) -> bool:
        """Append the pending sample's tokens, waiting for the device. Returns False if none was pending.

        The sequences `in_pass` are in the current forward pass, so their grammar work cannot go to the background.
        """
        if self._pending_sample is None:
            return False
        (choices, sampled, logprobs, found), self._pending_sample = self._pending_sample, None
        in_background: set[GrammarWork] = set()
        for row, choice in enumerate(choices):
            if not choice.retired:
                try:
                    work, logprob = choice.state.grammar_work, logprobs.get(choice)
                    entry = logprob(sampled[row].token) if logprob and sampled[row].token >= 0 else None
                    if work and work.in_background and choice not in in_pass:
                        self._commit_in_background(work, choice, sampled[row], found.get(row), entry)
                        in_background.add(work)
                        continue
                    with work or nullcontext():
                        choice.commit(sampled[row], found.get(row))
                    self._deliver(choice, entry)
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


def _copy_logprobs(logprobs: Tensor, alternatives: int) -> Callable[[int], TokenLogprob]:
    """Start copying a [vocab] row to the host before sampling, so that reading it never waits for the next pass."""
    row, values, ids = (part.to("cpu", non_blocking=True) for part in (logprobs, *logprobs.topk(alternatives)))
    return lambda token: TokenLogprob(token, float(row[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True)))
