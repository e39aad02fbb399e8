"""One model's step, on the compute thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.beams import Beam
from treadle_engine.generation.choice import Choice, Preamble
from treadle_engine.generation.encoder import Encoder
from treadle_engine.generation.loading import Loaded, unload
from treadle_engine.generation.media.encoder_cache import EncoderCache
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.stats import Totals
from treadle_engine.generation.tokens.candidates import PendingLikeliest, likeliest
from treadle_engine.generation.tokens.grammar_threads import GrammarWork, start_all
from treadle_engine.generation.tokens.sampler import token_logprob
from treadle_engine.request import TokenLogprob
from treadle_engine.runtime.memory import explain
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.scheduling.scheduler import WIDTH_RATIO, WIDTH_RATIO_ON_ACCELERATOR, Scheduler
from treadle_types.errors import ServerError

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.models.model import Model

Batch = list[Preamble | Choice]
Ready = list[tuple[Choice, int]]  # each with its last row
ForcedRows = list[tuple[Choice, int]]  # the rows that predict forced tokens of values, each with its choice


class Apart(NamedTuple):
    """A choice that is not sampled with the others: a beam, or one with guesses to check."""

    choice: Choice
    rows: range  # of its last known token, and of each guess
    guesses: Sequence[int]


class Drawing(NamedTuple):
    choices: list[Choice]
    drawn: Sequence[SampleOutput]
    logprobs: dict[Choice, Callable[[int], TokenLogprob]]
    likeliest: dict[int, PendingLikeliest]  # by row


class Runner:
    """A request that fails in one stage gives up its pages and drops out of the later stages; the others go on."""

    def __init__(self, loaded: Loaded, embeddings: EncoderCache, totals: Totals) -> None:
        ratio = WIDTH_RATIO if loaded.model.backend.device.type == "cpu" else WIDTH_RATIO_ON_ACCELERATOR
        self.scheduler: Scheduler[Preamble | Choice] = Scheduler(
            loaded.cache, loaded.step_tokens, loaded.max_sequences, ratio
        )
        self.roster = RequestTracker(self.scheduler, totals)
        self.speculator, self.ranks = loaded.speculator, loaded.ranks
        self.overlaps = loaded.model.backend.overlaps and self.speculator is None  # guessing needs the last token
        self._totals = totals
        self._model: Model | None = loaded.model
        self._encoder = Encoder(self.roster, embeddings) if loaded.model.has_encoder else None
        self._drawing: Drawing | None = None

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
            self._commit(batch)  # under overlap, the draws that this pass's placeholders stand for
            ready, apart, forced = self._advance(batch, plan)
            choices, rows, draws = self._mask(ready)
            rows += [row for each in apart for row in each.rows]
            logits = self._head(rows, forced)
            if logits is not None:
                self._sample(choices, self._decide(apart, logits), draws)
            if self.speculator:
                self.speculator.propose(self.scheduler.running, (batch, plan))
        except BaseException as error:
            self._fail(batch, error)
        return True

    def close(self) -> None:
        self.roster.close()
        if self._encoder:
            self._encoder.close()
        if self._model is not None:
            device = self._model.backend.device
            self._model = self.speculator = self._drawing = None
            if self.ranks:
                self.ranks.close()
            unload(device)

    def _forward(self, batch: Batch, plan: StepPlan) -> None:
        embeddings: list[tuple[list[int], Tensor]] = []
        row = 0
        for sequence, chunk in zip(batch, plan.chunks, strict=True):
            job = sequence.job
            if job.queued_since:
                self.roster.begin(sequence)
            if chunk.start < job.media.end:
                embeddings += job.media.rows(chunk.start, chunk.start + len(chunk.tokens), row)
            row += len(chunk.tokens)
        self.model.forward(plan, embeddings)
        self._totals.forward_passes += 1
        self._totals.computed_tokens += row

    def _advance(self, batch: Batch, plan: StepPlan) -> tuple[Ready, list[Apart], ForcedRows]:
        """Record what the pass computed. Returns the choices that now need a token, and the rows wanted besides."""
        ready, apart = [], []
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
            guessed = reached - len(sequence.tokens)
            if guessed > 0 and isinstance(sequence, Choice):
                apart.append(Apart(sequence, range(end - guessed - 1, end), chunk.tokens[-guessed:]))
                continue
            self.scheduler.cache.advance(sequence, count)
            if sequence.logits_from < sequence.computed:
                self._score(sequence, end - sequence.computed)
            if guessed < 0 or sequence.retired:
                continue
            if type(sequence) is Choice:
                if not sequence.finish_reason:
                    ready.append((sequence, end - 1))
            elif isinstance(sequence, Beam):
                apart.append(Apart(sequence, range(end - 1, end), ()))
            else:
                self.roster.retire(sequence)
                self.roster.start_choices(sequence.job)
        return ready, apart, forced

    def _head(self, rows: list[int], forced: ForcedRows) -> Tensor | None:
        """The logits of `rows`. Those of forced tokens share the call if they fit, so that weights are read once."""
        most = self.scheduler.max_sequences
        while forced and len(rows) + len(forced) > most:
            self._record_forced(forced[:most], self.model.head([row for _, row in forced[:most]]))
            forced = forced[most:]
        if not forced:
            return self.model.head(rows) if rows else None
        logits = self.model.head([*rows, *(row for _, row in forced)])
        self._record_forced(forced, logits[len(rows) :])
        return logits[: len(rows)] if rows else None

    def _record_forced(self, forced: ForcedRows, logits: Tensor) -> None:
        ending = any(choice.finish_reason for choice, _ in forced)  # such a choice has no later draw to wait for
        for (choice, _), found in zip(forced, likeliest(logits, range(len(forced)), wait=ending), strict=True):
            if not choice.retired:
                choice.record_forced(found)
                if choice.finish_reason:
                    self.roster.deliver(choice)

    def _score(self, sequence: Preamble | Choice, offset: int) -> None:
        """The logprobs of tokens that were known beforehand: the prompt's, and forced ones."""
        end = min(sequence.computed, len(sequence.targets) - 1)
        while sequence.logits_from < end:
            positions = range(sequence.logits_from, min(sequence.logits_from + self.scheduler.max_sequences, end))
            logits = self.model.head([position + offset for position in positions])
            for position, row in zip(positions, logits, strict=True):
                target = sequence.targets[position + 1]
                sequence.score(token_logprob(row.log_softmax(-1), target, sequence.alternatives))
        if type(sequence) is Choice:
            self.roster.deliver(sequence)

    def _mask(self, ready: Ready) -> tuple[list[Choice], list[int], list[SampleInput]]:
        choices, rows, draws = [], [], []
        for choice, row in ready:
            try:
                with choice.job.grammar_work or nullcontext():
                    draws.append(choice.draw())
                choices.append(choice)
                rows.append(row)
            except Exception as error:
                self.roster.fail(choice.job, error)
        return choices, rows, draws

    def _decide(self, apart: list[Apart], logits: Tensor) -> Tensor:
        """Uses the last rows of the logits, and returns the others."""
        if not apart:
            return logits
        others, *parts = logits.split_with_sizes(
            [len(logits) - sum(len(a.rows) for a in apart), *[len(a.rows) for a in apart]]
        )
        for (choice, _, guesses), part in zip(apart, parts, strict=True):
            try:
                if isinstance(choice, Beam) and not choice.retired:
                    self.roster.branch(choice, part[0])
                elif not choice.retired:
                    with choice.job.grammar_work or nullcontext():
                        self._verify(choice, guesses, part)
            except Exception as error:
                self.roster.fail(choice.job, error)
        return others

    def _verify(self, choice: Choice, guesses: Sequence[int], logits: Tensor) -> None:
        """Draws each token just as a plain step would, for as long as the draws are the guesses.

        That is rejection sampling for a draft that is sure of its guess: it is kept with the model's probability, and
        otherwise the token comes from the rest of the distribution.
        """
        known, right = len(choice.tokens), 0
        while True:
            if len(choice.tokens) == known + right:  # otherwise the grammar has forced this one
                found = likeliest(logits, [right])[0] if choice.job.reports_candidates else None
                choice.commit(self.model.backend.sample(logits[right : right + 1], [choice.draw()])[0], found)
            elif choice.logits_at[:1] == [known + right - 1]:
                choice.record_forced(likeliest(logits, [right])[0])
            if choice.finish_reason or right == len(guesses) or choice.tokens[known + right] != guesses[right]:
                break
            right += 1
        self.scheduler.cache.advance(choice, known + right - choice.computed)
        self._totals.drafted_tokens += len(guesses)
        self._totals.accepted_tokens += right
        self.roster.deliver(choice)

    def _sample(self, choices: list[Choice], logits: Tensor, draws: list[SampleInput]) -> None:
        if not choices:
            return
        reporting = [row for row, choice in enumerate(choices) if choice.job.reports_candidates]
        found = dict(zip(reporting, likeliest(logits, reporting, wait=False), strict=True))
        logprobs = {}
        for row, choice in enumerate(choices):
            if choice.job.reads_logits:
                if choice.job.sampling.logprobs is not None:  # the model's own, before anything edits the logits
                    logprobs[choice] = _fetch(logits[row].log_softmax(-1), choice.alternatives)
                try:
                    choice.process(logits[row])
                except Exception as error:
                    self.roster.fail(choice.job, error)
        self._drawing = Drawing(choices, self.model.backend.sample(logits, draws), logprobs, found)
        if not self.overlaps:
            self._commit()
            return
        for row, choice in enumerate(choices):
            if choice.tokens_left > 1 and not choice.job.has_slow_grammar:
                choice.ahead = (-1 - row,)

    def _commit(self, in_pass: Sequence[Preamble | Choice] = ()) -> bool:
        """Take the tokens of the last `sample`, waiting for them if need be. False if they were already taken.

        The sequences `in_pass` have just been computed further, and need their tokens at once.
        """
        if self._drawing is None:
            return False
        (choices, drawn, logprobs, found), self._drawing = self._drawing, None
        in_background: set[GrammarWork] = set()
        for row, choice in enumerate(choices):
            if not choice.retired:
                try:
                    work = choice.job.grammar_work
                    entry = logprobs[choice](drawn[row].token) if choice in logprobs and drawn[row].token >= 0 else None
                    if work and work.in_background and choice not in in_pass:
                        self._commit_in_background(work, choice, drawn[row], found.get(row), entry)
                        in_background.add(work)
                        continue
                    with work or nullcontext():
                        choice.commit(drawn[row], found.get(row))  # and appends the tokens that the grammar then forces
                    self._deliver(choice, entry)
                except BaseException as error:
                    self._fail([choice], error)
        start_all(in_background)
        return True

    def _commit_in_background(
        self,
        work: GrammarWork,
        choice: Choice,
        drawn: SampleOutput,
        found: PendingLikeliest | None,
        entry: TokenLogprob | None,
    ) -> None:
        """The choice sits out the steps that run until its token is taken and its next mask is ready."""
        on_host = found().copy if found else None

        def advance() -> None:
            choice.commit(drawn, on_host)
            if not choice.finish_reason:
                choice.fill_mask()

        choice.paused = True
        work.add(advance, partial(self.roster.after_grammar_work, choice.job, partial(self._deliver, choice, entry)))

    def _deliver(self, choice: Choice, entry: TokenLogprob | None) -> None:
        choice.paused = False
        if entry:
            choice.score(entry)
        self.roster.deliver(choice)

    def _fail(self, batch: Batch, error: BaseException) -> None:
        for sequence in batch:
            self.roster.fail(sequence.job, explain(error, "step"))
        self._commit()


def _fetch(logprobs: Tensor, alternatives: int) -> Callable[[int], TokenLogprob]:
    """The copies are queued ahead of the token's own, so reading them later does not wait for the next pass."""
    row, values, ids = (part.to("cpu", non_blocking=True) for part in (logprobs, *logprobs.topk(alternatives)))
    return lambda token: TokenLogprob(token, float(row[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True)))
