"""One step of generation, on the compute thread: schedule, forward pass, logits, sample, and deliver."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, cast

from treadle_engine.backends.probabilities import host_logprobs
from treadle_engine.generation.beams import Beam
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.generation.encoder import MediaEncoder
from treadle_engine.generation.loading import LoadedModel, unload
from treadle_engine.generation.media.encoder_cache import EncoderCache
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.speculation.verifier import Draft, verify
from treadle_engine.generation.stats import Totals
from treadle_engine.generation.step.known_tokens import head_with_forced, score
from treadle_engine.generation.step.rows import BeamOrDraftRows, PassRows, record_pass
from treadle_engine.generation.step.sampling import BatchSampler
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


class ModelRunner:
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
        overlaps = loaded.model.backend.overlaps and self.speculator is None  # drafts need the last token
        self._sampler = BatchSampler(self.tracker, overlaps)
        self._totals = totals
        self._model: Model | None = loaded.model
        self._encoder = MediaEncoder(self.tracker, embeddings) if loaded.model.has_encoder else None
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
            return self._sampler.commit()
        try:
            self._forward(batch, plan)
            self._sampler.commit(batch)  # with overlap, the previous step's tokens, which this pass read on the device
            rows = record_pass(batch, plan, self.scheduler.cache)
            score(rows.scored, self.model, self.tracker)
            for prefill in rows.prefilled:
                self.tracker.retire(prefill)
                self.tracker.start_choices(prefill.state)
            if self.ranks:
                self._sample_split(rows)
            else:
                self._sample(rows)
            if self.speculator:
                self.speculator.propose(self.scheduler.running, (batch, plan))
        except BaseException as error:
            for sequence in batch:
                self.tracker.fail(sequence.state, explain(error, "step"))
            self._sampler.commit()
        return True

    def close(self) -> None:
        self.tracker.close()
        if self._encoder:
            self._encoder.close()
        if self._model is not None:
            device = self._model.backend.device
            self._model = self.speculator = self._sampler.pending = None
            if self.ranks:
                self.ranks.close()
            unload(device)

    def _forward(self, batch: list[PrefillSequence | Choice], plan: StepPlan) -> None:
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

    def _sample(self, rows: PassRows) -> None:
        draws = self._sampler.draws(rows.ready)
        wanted = [*rows.ready.values(), *(row for group in rows.separate for row in group.rows)]
        logits = head_with_forced(wanted, rows.forced, self.model, self.tracker)
        if logits is not None:
            logits = self._settle_separately(rows.separate, logits)
            if draws:
                self._sampler.sample(list(rows.ready), logits, draws, self.model.backend)

    def _sample_split(self, rows: PassRows) -> None:
        """Leave the sampling to a split model's ranks, except where a logits processor or a filter needs the row."""
        processed = {
            choice: row for choice, row in rows.ready.items() if choice.state.processors or choice.state.filters
        }
        others = {choice: row for choice, row in rows.ready.items() if choice not in processed}
        from_ranks = self._sampler.sample_on_ranks(others, rows.forced, cast("ShardedModel", self.model))
        self._sample(PassRows(processed, rows.separate))
        self._sampler.pending = from_ranks
        self._sampler.commit()

    def _settle_separately(self, separate: list[BeamOrDraftRows], logits: Tensor) -> Tensor:
        """Extend beams and verify drafts from the last rows of `logits`, and return the other rows."""
        if not separate:
            return logits
        row = others = len(logits) - sum(len(group.rows) for group in separate)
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
