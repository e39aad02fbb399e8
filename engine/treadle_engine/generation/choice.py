"""The two kinds of sequence that a request puts in the scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from treadle_engine.backends.probabilities import PendingTopTokens
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.tokens.candidates import candidates
from treadle_engine.generation.tokens.detokenizer import Detokenizer
from treadle_engine.generation.tokens.sampler import Sampler
from treadle_engine.generation.tokens.thinking import ThinkingTracker
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.grammar.json_values import value_token_indices
from treadle_engine.request import Candidate, EngineOutput, TokenLogprob
from treadle_engine.scheduling.sequence import TokenSequence
from treadle_types.errors import ModelError, OutputError, SchemaError, TreadleError

if TYPE_CHECKING:
    from torch import Tensor


class PrefillSequence(TokenSequence):
    """The prompt without its last token, computed early: for prompt logprobs, or while the grammar compiles.

    The choices then find it in the prefix cache.
    """

    def __init__(self, state: RequestState) -> None:
        super().__init__(state.prompt[: state.prefill_length], state.inputs, state.arrival, state.priority, state.width)
        self.state = state
        self.retired = False
        self.alternatives = state.sampling.logprobs or 0
        self.targets = state.prompt  # the logits at a position score the next of these
        if state.prompt_logprobs is not None:
            self.logits_from = 0

    def score(self, entry: TokenLogprob) -> None:
        assert self.state.prompt_logprobs is not None
        self.state.prompt_logprobs.append(entry.logprob)
        if self.alternatives:
            self.state.prompt_top.append(entry.top)
        self.logits_from += 1


class Choice(TokenSequence):
    """One of a request's `n` answers: it appends sampled and forced tokens, and decides when it stops."""

    __slots__ = (
        "_candidates", "_certainty", "_constraint", "_detokenizer", "_logprobs", "_mask", "_mask_position",
        "_pending_candidates", "_sampler", "_sent", "_text", "_thinking", "alternatives", "finish_reason", "forced",
        "generated", "index", "is_plain", "retired", "state", "targets",
    )  # fmt: skip

    def __init__(self, state: RequestState, index: int, constraint: Constraint | None) -> None:
        super().__init__(state.prompt.copy(), state.inputs, state.arrival, state.priority, state.width)
        sampling, budget = state.sampling, state.thinking_budget
        self.state = state
        self.index = index
        self.retired = False
        self.targets = self.tokens
        self.alternatives = sampling.logprobs or 0
        if sampling.logprobs is not None:
            self.logits_from = len(self.tokens) - 1
        self.generated = 0
        self.forced = 0
        self.finish_reason: Literal["stop", "length"] | None = None
        self._sampler = Sampler(sampling, index, state.prompt_ids, state.vocab_size)
        self._detokenizer = Detokenizer(state.tokenizer, state.hidden_ids, tuple(sampling.stop), state.opens_text)
        self._thinking = ThinkingTracker(budget, state.tokenizer) if budget and state.tokenizer else None
        self._constraint = constraint
        self.is_plain = constraint is None and self._thinking is None and sampling.logprobs is None
        self._mask = None if constraint is None else np.empty(-(-state.vocab_size // 32), np.int32)  # a bit a token
        self._mask_position = 0  # the count of tokens that `_mask` was filled after
        self._sent = len(self.tokens)
        self._text = ""
        self._logprobs: list[TokenLogprob] = []
        self._certainty: list[tuple[int, float | None]] = []
        self._candidates: list[tuple[int, Sequence[Candidate]]] = []
        self._pending_candidates: list[tuple[int, PendingTopTokens]] = []  # of forced tokens, perhaps still on a device
        if constraint is not None and constraint.is_finished():
            self._finish("stop")
        self._force()
        if self.finish_reason:  # the grammar allows one answer only, so the model need not run
            self.logits_at.clear()

    @property
    def tokens_left(self) -> int:
        return self.state.max_tokens - self.generated

    def process(self, logits: Tensor) -> None:
        for processor in self.state.processors:
            processor(self.tokens[len(self.state.prompt) :], logits)

    def allowed(self, draft_tokens: Sequence[int]) -> Sequence[int]:
        """Return the draft tokens before the first that the grammar refuses."""
        if self._constraint is None or not draft_tokens:
            return draft_tokens
        trial = self._constraint.fork()
        try:
            return list(takewhile(trial.accept, draft_tokens))
        except SchemaError:  # a grammar limit, reached on a path that the answer may never take
            return ()

    def fork(self) -> Self:
        """An independent copy of a choice that is not in the scheduler."""
        forked = copy(self)
        forked.retired = False
        forked.targets = forked.tokens = self.tokens.copy()
        forked._logprobs, forked._certainty = self._logprobs.copy(), self._certainty.copy()
        forked._candidates, forked.logits_at = self._candidates.copy(), self.logits_at.copy()
        forked._sampler, forked._detokenizer = self._sampler.fork(), copy(self._detokenizer)
        forked._thinking, forked._constraint = copy(self._thinking), self._constraint and self._constraint.fork()
        forked._mask, forked._mask_position = copy(self._mask), 0
        return forked

    def fill_mask(self) -> None:
        """Work out which tokens the grammar allows next, unless that has been done."""
        if self._constraint is not None and self._mask is not None and self._mask_position != len(self.tokens):
            self._constraint.fill_mask(self._mask)
            self._mask_position = len(self.tokens)

    def sample_input(self) -> SampleInput:
        if self._mask is not None:
            self.fill_mask()
        return self._sampler.sample_input(self._banned() if self.generated < self.state.bans_until else (), self._mask)

    def commit(self, sampled: SampleOutput, top_tokens: PendingTopTokens | None = None) -> None:
        """Append a sampled token, and then any tokens that the grammar or the thinking budget forces."""
        if sampled.token < 0:
            raise self.dead_end()
        if top_tokens is not None:
            self._read_pending_candidates()
            self._candidates.append((self.generated, candidates(top_tokens(), self._mask)))
        self._take(sampled.token, sampled.certainty)
        if self._constraint is not None or self._thinking is not None:
            self._force()

    def commit_plain(self, sampled: SampleOutput) -> EngineOutput | None:
        """`commit` and `take_output` in half the time, for a choice that `is_plain`: each token is an output.

        Returns None if the choice has finished, and leaves its last output to `take_output`.
        """
        state, token, generated = self.state, sampled.token, self.generated + 1
        if token < 0 or token in state.stop_ids or generated >= state.max_tokens:
            self.commit(sampled)
            return None
        self.tokens.append(token)
        self.generated = generated
        if self._sampler.has_penalties:
            self._sampler.record(token)
        text = self._detokenizer.push(token, generated > state.min_tokens)
        if self._detokenizer.stopped:
            self._text = text
            self._finish("stop")
            return None
        self._sent += 1
        return EngineOutput(self.index, [token], text)

    def score(self, entry: TokenLogprob) -> None:
        self._logprobs.append(entry)
        self.logits_from += 1

    def record_forced(self, top_tokens: PendingTopTokens) -> None:
        """Record the top tokens for the first position in `logits_at`."""
        index = self.logits_at.pop(0) + 1 - len(self.state.prompt)
        self._pending_candidates.append((index, top_tokens))

    def take_output(self) -> EngineOutput | None:
        """Return the output since the last call. None if there is none, or logprobs or candidates are still due."""
        if self.finish_reason and self.logits_at:
            return None
        known = len(self.tokens)
        if self.logits_from < known - 1 or (self._sent == known and not self.finish_reason):
            return None
        output = EngineOutput(self.index, self.tokens[self._sent :], self._text)
        self._sent, self._text = known, ""
        if self._logprobs:
            output.logprobs, self._logprobs = self._logprobs, []
        if self._certainty:
            output.certainty, self._certainty = self._certainty, []
        if self.finish_reason:
            output.finish_reason = self.finish_reason
            self._read_pending_candidates()
            output.prompt_logprobs, output.prompt_top = self.state.prompt_logprobs, self.state.prompt_top
            output.stop = self._detokenizer.stopped
            output.reasoning_tokens = self._thinking.reasoning_tokens if self._thinking else 0
        if self._candidates:
            output.candidates, self._candidates = self._candidates, []
        return output

    def _read_pending_candidates(self) -> None:
        self._candidates += [(index, candidates(top_tokens(), None)) for index, top_tokens in self._pending_candidates]
        self._pending_candidates = []

    def _banned(self) -> list[int]:
        state = self.state
        banned = state.bad_words.banned_after(self.tokens) if state.bad_words else []
        if not self.generated:
            banned += state.suppressed.at_start
        if self.generated < state.min_tokens:
            banned += state.stop_ids
        elif state.sampling.ignore_eos:
            banned += state.eos_ids
        return banned

    def _force(self) -> None:
        """Append the tokens that need no sampling; the next step computes them together."""
        while not self.finish_reason and (forced := self._forced_tokens()):
            for token in forced:
                self.forced += 1
                self._take(token, None)
                if self.finish_reason:
                    break

    def _forced_tokens(self) -> Sequence[int]:
        if self._thinking is not None:
            mid_character = bool(self._detokenizer.partial)
            if closing := self._thinking.forced_tokens(self.generated, mid_character, self._constraint):
                return closing
        forced = () if self._constraint is None else self._constraint.forced_tokens()
        if forced and self.state.reports_candidates:
            self._want_logits(forced)
        return forced

    def _want_logits(self, forced: Sequence[int]) -> None:
        """Ask for the logits that predict those of these tokens that are part of a value."""
        assert self.state.tokenizer is not None
        spell, last = self.state.tokenizer.token_bytes, len(self.tokens) - 1
        before = b"".join(map(spell, self.tokens[max(len(self.state.prompt), last - 1) :]))
        indices = value_token_indices(before, [spell(token) for token in forced])
        # Before an answer's very first token, a model may want any preface.
        self.logits_at += [last + index for index in indices if self.generated + index]

    def _take(self, token: int, certainty: float | None) -> None:
        state, constraint, detokenizer = self.state, self._constraint, self._detokenizer
        self.tokens.append(token)
        self.generated += 1
        if self._sampler.has_penalties:
            self._sampler.record(token)
        if self._thinking is not None:
            self._thinking.record(token)
        ends = token in state.stop_ids
        if not ends or token in state.keep_special:
            self._text += detokenizer.push(token, self.generated > state.min_tokens)
        if constraint is not None:
            self._certainty.append((detokenizer.characters, certainty))
            if not ends and not constraint.accept(token):
                raise SchemaError(f"the grammar offered token {token} and then refused it")
            ends = ends or constraint.is_finished()
        if ends or detokenizer.stopped:
            self._finish("stop")
        elif self.generated >= state.max_tokens:
            self._finish("length")

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        self._text += self._detokenizer.finish()
        if reason == "length" or self._constraint is None or not self._constraint.is_finished():
            self.logits_at.clear()  # an answer that was cut short is not worth another pass

    def dead_end(self) -> TreadleError:
        """Return the error that explains why sampling found no token."""
        allowed = np.ones(self.state.vocab_size, np.uint8)
        if self._mask is not None:
            allowed = np.unpackbits(self._mask.view(np.uint8), count=len(allowed), bitorder="little")
            if not allowed.any():
                return SchemaError("the grammar needs text that none of this model's tokens can write")
        allowed[self._banned()] = 0
        if allowed.any():
            return ModelError("the model's logits are not numbers; its weights may be damaged, or its dtype too narrow")
        names = [name for name in ("bad_words", "min_tokens", "ignore_eos") if getattr(self.state.sampling, name)]
        names += ["the checkpoint's generation config"] * any(self.state.suppressed)
        return OutputError(f"every token that could come next is ruled out by {' and '.join(names)}")
