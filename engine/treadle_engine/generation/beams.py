"""Beam search, scored and ended as transformers does it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.probabilities import top_tokens
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.tokens.candidates import candidates
from treadle_engine.generation.tokens.sampler import token_logprob
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import Candidate, EngineOutput
from treadle_types.errors import OutputError, TreadleError

if TYPE_CHECKING:
    from torch import Tensor


class BeamExtension(NamedTuple):
    """A beam with a token that could extend it."""

    logprob_sum: float
    beam: Beam
    token: int
    certainty: float | None
    logprobs: Tensor  # [vocab]


class Beam(Choice):
    """One beam. Even forced tokens take a step each, so that beams have equal lengths and true logprobs."""

    def __init__(self, search: BeamSearch, constraint: Constraint | None) -> None:
        self.search = search
        self.logprob_sum = 0.0
        self._queued: Sequence[int] = ()
        self._next_candidates: Sequence[Candidate] | None = None
        super().__init__(search.state, 0, constraint)

    @property
    def rank_score(self) -> float:
        """The sum of logprobs, with the length penalty applied."""
        return self.logprob_sum / math.pow(max(1, self.generated), self.state.sampling.length_penalty)

    def extensions(self, logprobs: Tensor, count: int) -> list[BeamExtension]:
        """Return the `count` best extensions from [vocab] logprobs on the host, or only the next forced token."""
        from treadle_engine.backends.reference import apply_penalties_and_mask

        if self._queued:
            self._find_candidates(logprobs)
            token = self._queued[0]
            return [BeamExtension(self.logprob_sum + float(logprobs[token]), self, token, None, logprobs)]
        self.process(scores := logprobs.clone())
        scores = apply_penalties_and_mask(scores, self.sample_input())
        self._find_candidates(logprobs)
        values, tokens = scores.topk(min(count, len(scores)))
        certainties = (values - scores.logsumexp(0)).exp()
        ranked = zip(values.tolist(), tokens.tolist(), certainties.tolist(), strict=True)
        return [
            BeamExtension(self.logprob_sum + score, self, token, certainty, logprobs)
            for score, token, certainty in ranked
            if math.isfinite(score)
        ]

    def extended(self, extension: BeamExtension) -> Beam:
        child = self.fork()
        child.logprob_sum, child._queued = extension.logprob_sum, self._queued[1:]
        if self._next_candidates is not None:
            child._candidates.append((self.generated, self._next_candidates))
        child._take(extension.token, extension.certainty)
        child._force()
        if self.state.sampling.logprobs is not None:
            child.score(token_logprob(extension.logprobs, extension.token, self.alternatives))
        return child

    def fill_mask(self) -> None:
        if not self._queued:
            super().fill_mask()

    def _find_candidates(self, logprobs: Tensor) -> None:
        """Find the next token's candidates, where a sampled choice would report them."""
        wanted = self.state.reports_candidates and not self._queued
        if self.logits_at[:1] == [len(self.tokens) - 1]:
            wanted = True
            del self.logits_at[0]
        mask = None if self._queued else self._mask
        self._next_candidates = candidates(top_tokens(logprobs[None], [0])[0](), mask) if wanted else None

    def _force(self) -> None:
        if not self._queued and not self.finish_reason:
            self._queued = self._forced_tokens()


class BeamSearch:
    """One request's search. After `add_logprobs` for every beam, `advance` replaces `beams`; it ends with none."""

    def __init__(self, state: RequestState, constraint: Constraint | None) -> None:
        self.state = state
        self._width = state.sampling.beam_width
        root = Beam(self, constraint)
        self.beams, self._finished = ([], [root]) if root.finish_reason else ([root], [])
        self._extensions: list[BeamExtension] = []
        self._dead_end: TreadleError | None = None

    def add_logprobs(self, beam: Beam, logprobs: Tensor) -> None:
        # Enough, even if every stop token is among the best.
        extensions = beam.extensions(logprobs, self._width * max(2, 1 + len(self.state.stop_ids)))
        self._extensions += extensions
        if not extensions:
            self._dead_end = beam.dead_end()

    def advance(self) -> None:
        extensions = sorted(self._extensions, key=lambda extension: -extension.logprob_sum)
        self._extensions, self.beams = [], []
        for rank, extension in enumerate(extensions):
            if len(self.beams) == self._width or (rank >= self._width and extension.beam.tokens_left == 1):
                break
            child = extension.beam.extended(extension)
            if not child.finish_reason:
                self.beams.append(child)
            elif rank < self._width:
                self._finished.append(child)
        self._finished = sorted(self._finished, key=lambda beam: -beam.rank_score)[: self._width]
        full = len(self._finished) == self._width
        if self.beams and full and self.beams[0].rank_score <= self._finished[-1].rank_score:
            self.beams = []
        for beam in self.beams:
            beam.fill_mask()

    def outputs(self) -> list[EngineOutput]:
        wanted = self.state.sampling.n
        if len(self._finished) < wanted:
            raise self._dead_end or OutputError(f"n is {wanted}, and beam search found {len(self._finished)} answers")
        for index, beam in enumerate(self._finished):
            beam.index = index
        return [output for beam in self._finished[:wanted] if (output := beam.take_output())]
