"""Prompt lookup speculation: drafts the tokens that followed an earlier match of the sequence's end."""

import math
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from treadle_engine.generation.choice import Choice
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.speculation.copying import CopyMatcher
from treadle_engine.generation.speculation.speculator import AcceptanceRate, DraftBudget, Drafts, LastStep

MAX_NGRAM = 32  # the longest match that is searched for
INITIAL_SMOOTHING, MIN_SMOOTHING = 4.0, 0.3
LEARNING_RATE = 0.3
# Counted as accepted in advance, since a JSON value that starts as a copy mostly goes on as one.
PRIOR_COPIED_TOKENS = 10


class NgramMatcher:
    """Tracks the longest earlier match of one sequence's end.

    A match of `length` tokens continues with probability length / (length + smoothing). The smoothing is learned from
    every token, drafted or not, so learning costs no rows.
    """

    def __init__(self) -> None:
        self.length = 0
        self.source = 0  # index of the token that followed the match
        self._smoothing = INITIAL_SMOOTHING
        self._text = ""  # a character for each token, which `rfind` searches far faster than any index is built

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            matches = tokens[self.source] == token
            error = self.length / (self.length + self._smoothing) - matches
            self._smoothing = max(MIN_SMOOTHING, self._smoothing * math.exp(LEARNING_RATE * error))
            self.source, self.length = self.source + 1, self.length + 1 if matches else 0
        if not self.length:
            self._search()

    def acceptance(self) -> Iterator[float]:
        return (length / (length + self._smoothing) for length in range(self.length, self.length + MAX_NGRAM))

    def _search(self) -> None:
        text, wanted = self._text, 1
        end = len(text) - 1
        while wanted <= MAX_NGRAM and (offset := text.rfind(text[-wanted:], 0, end)) >= 0:
            self.source, self.length = offset + wanted, wanted
            end, wanted = self.source, wanted + 1


class PromptLookup:
    """Drafts for one answer. With `copies`, a value that the prompt has is drafted from there, and not by n-grams."""

    def __init__(self, copies: CopyMatcher | None) -> None:
        self._ngrams, self._copies = NgramMatcher(), copies
        self._copied = AcceptanceRate(PRIOR_COPIED_TOKENS, PRIOR_COPIED_TOKENS)

    def draft(self, tokens: list[int], budget: DraftBudget) -> Sequence[int]:
        self._ngrams.follow(tokens)
        if self._copies and (rest := self._copies.continuation(tokens)) is not None:
            rate = self._copied.acceptance(tokens)
            count = budget.best_length(rate * agreement for _, agreement in rest)
            self._copied.start, self._copied.draft_tokens = len(tokens), [token for token, _ in rest[:count]]
            return self._copied.draft_tokens
        count = self._ngrams.length and budget.best_length(self._ngrams.acceptance())
        following = tokens[self._ngrams.source : self._ngrams.source + count]
        return (following * count)[:count]  # a match that reaches the end is periodic


class NgramProposer:
    """The `Proposer` for prompt lookup, with a `PromptLookup` for each choice."""

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Choice, PromptLookup] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], budget: DraftBudget, last: LastStep) -> Drafts:
        for choice in choices:
            if choice not in self._lookups:
                self._lookups[choice] = PromptLookup(_copy_matcher(choice.state))
            if draft_tokens := self._lookups[choice].draft(choice.tokens, budget):
                yield choice, draft_tokens


def _copy_matcher(state: RequestState) -> CopyMatcher | None:
    """For an answer in JSON, to a prompt of tokens."""
    if state.tokenizer and state.reports_candidates and state.prompt_ids == state.prompt:
        return CopyMatcher(state.prompt, state.tokenizer, state.vocab_size)
    return None
