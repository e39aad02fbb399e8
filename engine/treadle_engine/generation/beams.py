"""Beam search, scored and ended as transformers does it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.generation.choice import Choice
from treadle_engine.generation.job import RequestState
from treadle_engine.generation.tokens.candidates import candidates, likeliest
from treadle_engine.generation.tokens.sampler import token_logprob
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import Candidate, EngineOutput
from treadle_types.errors import OutputError, TreadleError

if TYPE_CHECKING:
    from torch import Tensor


class Offer(NamedTuple):
    """A token that a beam could take."""

    total: float
    beam: Beam
    token: int
    certainty: float | None
    logprobs: Tensor


class Beam(Choice):
    """Takes even forced tokens one a step, so that beams stay level and each token has its true logprob."""

    def __init__(self, search: BeamSearch, constraint: Constraint | None) -> None:
        self.search = search
        self.total = 0.0
        self._queued: Sequence[int] = ()
        self._next_candidates: Sequence[Candidate] | None = None
        super().__init__(search.job, 0, constraint)

    @property
    def merit(self) -> float:
        return self.total / math.pow(max(1, self.generated), self.job.sampling.length_penalty)

    def offers(self, logits: Tensor, most: int) -> list[Offer]:
        from treadle_engine.backends.reference import edited

        logprobs = logits.float().log_softmax(-1).cpu()
        if self._queued:
            self._find_candidates(logprobs)
            return [Offer(self.total + float(logprobs[self._queued[0]]), self, self._queued[0], None, logprobs)]
        self.process(scores := logprobs.clone())
        scores = edited(scores, self.draw())
        self._find_candidates(logprobs)
        values, tokens = scores.topk(min(most, len(scores)))
        certainties = (values - scores.logsumexp(0)).exp()
        ranked = zip(values.tolist(), tokens.tolist(), certainties.tolist(), strict=True)
        return [
            Offer(self.total + gain, self, token, sure, logprobs) for gain, token, sure in ranked if math.isfinite(gain)
        ]

    def after(self, offer: Offer) -> Beam:
        child = self.fork()
        child.total, child._queued = offer.total, self._queued[1:]
        if self._next_candidates is not None:
            child._candidates.append((self.generated, self._next_candidates))
        child._take(offer.token, offer.certainty)
        child._force()
        if self.job.sampling.logprobs is not None:
            child.score(token_logprob(offer.logprobs, offer.token, self.alternatives))
        return child

    def fill_mask(self) -> None:
        if not self._queued:
            super().fill_mask()

    def _find_candidates(self, logprobs: Tensor) -> None:
        """For the next token, if a plain choice would have them."""
        wanted = self.job.reports_candidates and not self._queued
        if self.logits_at[:1] == [len(self.tokens) - 1]:
            wanted = True
            del self.logits_at[0]
        mask = None if self._queued else self._mask
        self._next_candidates = candidates(likeliest(logprobs[None], [0])[0](), mask) if wanted else None

    def _force(self) -> None:
        if not self._queued and not self.finish_reason:
            self._queued = self._forced_tokens()


class BeamSearch:
    """Once each of `beams` has made its offers, `advance` replaces them. The search is over when there are none."""

    def __init__(self, job: RequestState, constraint: Constraint | None) -> None:
        self.job = job
        self._width = job.sampling.beam_width
        root = Beam(self, constraint)
        self.beams, self._finished = ([], [root]) if root.finish_reason else ([root], [])
        self._offers: list[Offer] = []
        self._dead_end: TreadleError | None = None

    def offer(self, beam: Beam, logits: Tensor) -> None:
        offers = beam.offers(logits, self._width * max(2, 1 + len(self.job.stop_ids)))  # enough that do not end it
        self._offers += offers
        if not offers:
            self._dead_end = beam.dead_end()

    def advance(self) -> None:
        offers, self._offers, self.beams = sorted(self._offers, key=lambda offer: -offer.total), [], []
        for rank, offer in enumerate(offers):
            if len(self.beams) == self._width or (rank >= self._width and offer.beam.tokens_left == 1):
                break
            child = offer.beam.after(offer)
            if not child.finish_reason:
                self.beams.append(child)
            elif rank < self._width:
                self._finished.append(child)
        self._finished = sorted(self._finished, key=lambda beam: -beam.merit)[: self._width]
        if self.beams and len(self._finished) == self._width and self.beams[0].merit <= self._finished[-1].merit:
            self.beams = []
        for beam in self.beams:
            beam.fill_mask()

    def outputs(self) -> list[EngineOutput]:
        wanted = self.job.sampling.n
        if len(self._finished) < wanted:
            raise self._dead_end or OutputError(f"n is {wanted}, and beam search found {len(self._finished)} answers")
        for index, beam in enumerate(self._finished):
            beam.index = index
        return [output for beam in self._finished[:wanted] if (output := beam.take_output())]
