"""One model's step, on the compute thread."""

from __future__ import annotations

import gc
from bisect import bisect_left
from typing import TYPE_CHECKING

from treadle_engine.backends.sampling import Draw, Drawn
from treadle_engine.choice import Choice, Preamble
from treadle_engine.job import Job
from treadle_engine.plan import Chunk, StepPlan
from treadle_engine.roster import Roster
from treadle_engine.sampler import token_logprob
from treadle_engine.scheduler import Scheduler
from treadle_types.errors import MediaError, ServerError

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.model import Model

Batch = list[Preamble | Choice]
Embeddings = list[tuple[list[int], "Tensor"]]


class Runner:
    """A request that fails in one stage gives up its pages and drops out of the later stages; the others go on."""

    def __init__(self, model: Model, scheduler: Scheduler[Preamble | Choice]) -> None:
        self.scheduler = scheduler
        self.roster = Roster(scheduler)
        self.forward_passes = 0
        self._model: Model | None = model

    @property
    def model(self) -> Model:
        if self._model is None:
            raise ServerError("the model is closed")
        return self._model

    def step(self) -> bool:
        batch, plan = self.scheduler.schedule()
        if not batch:
            return False
        try:
            model = self.model
            batch, plan, embeddings = self._encode(batch, plan)
            if batch:
                model.forward(plan, embeddings)
            choices, rows, draws = self._mask(self._advance(batch, plan))
            if choices:
                logits = model.head(rows)
                logprobs = self._logprobs(choices, logits)
                drawn = model.backend.sample(logits, draws)
                self._commit(choices, drawn, logprobs)  # also proposes the next step's forced tokens
        except BaseException as error:
            for sequence in batch:
                self.roster.fail(sequence.job, error)
        return True

    def close(self) -> None:
        self.roster.close()
        if self._model is not None:
            self._model = None
            gc.collect()  # so that a reference cycle does not keep gigabytes for later

    def _encode(self, batch: Batch, plan: StepPlan) -> tuple[Batch, StepPlan, Embeddings]:
        """The embeddings of the media rows in this step. Rows that the prefix cache gave are never encoded."""
        embeddings: Embeddings = []
        row = 0
        for sequence, chunk in zip(batch, plan.chunks, strict=True):
            if sequence.media:
                try:
                    embeddings += self._media_rows(sequence.job, chunk, row)
                except Exception as error:
                    self.roster.fail(sequence.job, error)
                    chunks = [chunk for other, chunk in zip(batch, plan.chunks, strict=True) if other.pages]
                    return self._encode([other for other in batch if other.pages], StepPlan(chunks, plan.copies))
            row += len(chunk.tokens)
        return batch, plan, embeddings

    def _media_rows(self, job: Job, chunk: Chunk, first_row: int) -> Embeddings:
        found: Embeddings = []
        for pin, positions in zip(job.pins, job.media_positions, strict=True):
            low, high = bisect_left(positions, chunk.start), bisect_left(positions, chunk.start + len(chunk.tokens))
            if low < high:
                embedding = pin.embedding(self.model.encode)
                if len(embedding) != len(positions):
                    raise MediaError(f"a media item has {len(embedding)} rows for {len(positions)} prompt positions")
                found.append(([first_row + at - chunk.start for at in positions[low:high]], embedding[low:high]))
        return found

    def _advance(self, batch: Batch, plan: StepPlan) -> list[tuple[Choice, int]]:
        """Record what the pass computed. Returns the choices that now need a token, each with its last row."""
        self.forward_passes += bool(batch)
        ready = []
        end = 0
        for sequence, chunk in zip(batch, plan.chunks, strict=True):
            end += len(chunk.tokens)
            if not sequence.pages:
                continue
            self.scheduler.advance(sequence, len(chunk.tokens))
            if sequence.logits_from < sequence.computed:
                self._score(sequence, end - sequence.computed)
            if sequence.computed == len(sequence.tokens):
                if isinstance(sequence, Choice):
                    ready.append((sequence, end - 1))
                else:
                    self.roster.retire(sequence)
                    self.roster.start_choices(sequence.job)
        return ready

    def _score(self, sequence: Preamble | Choice, offset: int) -> None:
        """The logprobs of tokens that were known beforehand: the prompt's, and forced ones."""
        end = min(sequence.computed, len(sequence.targets) - 1)
        while sequence.logits_from < end:
            positions = range(sequence.logits_from, min(sequence.logits_from + self.scheduler.max_sequences, end))
            logits = self.model.head([position + offset for position in positions])
            for position, row in zip(positions, logits, strict=True):
                target = sequence.targets[position + 1]
                sequence.score(token_logprob(row.log_softmax(-1), target, sequence.alternatives))
        if isinstance(sequence, Choice):
            self.roster.deliver(sequence)

    def _mask(self, ready: list[tuple[Choice, int]]) -> tuple[list[Choice], list[int], list[Draw]]:
        choices, rows, draws = [], [], []
        for choice, row in ready:
            try:
                draws.append(choice.draw())
                choices.append(choice)
                rows.append(row)
            except Exception as error:
                self.roster.fail(choice.job, error)
        return choices, rows, draws

    def _logprobs(self, choices: list[Choice], logits: Tensor) -> list[Tensor | None]:
        """The model's own distributions, where they are wanted, before sampling overwrites the logits."""
        return [
            None if choice.job.sampling.logprobs is None else logits[row].log_softmax(-1)
            for row, choice in enumerate(choices)
        ]

    def _commit(self, choices: list[Choice], drawn: list[Drawn], logprobs: list[Tensor | None]) -> None:
        for choice, pick, row in zip(choices, drawn, logprobs, strict=True):
            if choice.pages:
                try:
                    choice.commit(pick)
                    if row is not None:
                        choice.score(token_logprob(row, pick.token, choice.alternatives))
                    self.roster.deliver(choice)
                except Exception as error:
                    self.roster.fail(choice.job, error)
