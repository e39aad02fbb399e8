"""The text of one window: its language, a beam search over its tokens, and the guard against loops.

The model is asked for no timestamp tokens. With them it leaves a window's last sentence for another pass of the
encoder, and its attention gives finer times than they do.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle_engine.speech.vocabulary import SpeechVocabulary
from treadle_types.errors import ModelError

Ending = Literal["stop", "length", "loop"]

FRAMES_A_SECOND = 50
MOST_BEAMS = 5
BEHIND = 3.0  # a draft whose log-probability is this far behind the best is dropped
REJOINED = 4  # drafts that end in so many of the same tokens have the same future, and only the best goes on
SURE, SURE_SECONDS = 0.8, 3  # a window this long, and this sure of its language, needs no other's vote
LOOP_REPEATS, LOOP_TOKENS, LOOP_TOKENS_A_SECOND = 3, 24, 4


@dataclass(eq=False)
class Task:
    """What the windows of one recording share."""

    opening: Sequence[int]
    translate: bool = False
    temperature: float = 0.0
    beams: int = 1
    priority: int = 0
    languages: Sequence[str] = ()  # those that may be detected, if not all
    votes: dict[str, float] = field(default_factory=dict)  # seconds of speech for each language, so far
    cancelled: bool = False


@dataclass(frozen=True, slots=True)
class WindowText:
    tokens: Sequence[int]
    logprobs: Sequence[float]
    starts: Sequence[int]  # the frame at which each token was spoken, and at which the last one ended
    language: str
    no_speech: float
    ending: Ending  # after a loop, `tokens` keeps its first turn only


class WindowHypothesis(NamedTuple):
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    lineage: tuple[int, ...] = ()  # for each token, which of that step's drafts it followed


class WindowDecode:
    def __init__(
        self, vocabulary: SpeechVocabulary, task: Task, mel: NDArray[Any], frames: int, language: str | None, room: int
    ) -> None:
        self.task, self.frames = task, frames
        self.mel: NDArray[Any] | None = mel
        self.result: Future[WindowText] = Future()
        self.slot, self.computed = -1, 0
        # What the next step reads: for each draft, which of the last step's it continues, and with what tokens.
        self.pending: list[tuple[int, Sequence[int]]] = [(0, task.opening)]
        self.ending: Ending | None = None
        self.best = WindowHypothesis()
        self.first_position = -1  # of the step that chose the first token
        self._vocabulary, self._language, self._room = vocabulary, language, room
        self._no_speech: float | None = None
        self._drafts, self._finished = [WindowHypothesis()], list[WindowHypothesis]()
        self._reached: dict[tuple[int, ...], WindowHypothesis] = {}  # the latest best draft with each ending

    def advance(self, logits: NDArray[np.float32]) -> None:
        """Takes a row of logits for each entry of `pending`, and overwrites them."""
        self.computed += len(self.pending[0][1])
        if not np.isfinite(logits[0, self._vocabulary.end]):
            raise ModelError("the model's logits are not numbers; try dtype='float32'")
        if self._no_speech is None:
            self.pending = [(0, self._vocabulary.task(self._identify(logits[0]), self.task.translate))]
            self.first_position = self.computed + len(self.pending[0][1]) - 1
            return
        kept = self._select([longer for at, row in enumerate(logits) for longer in self._extend(at, row)])
        self._finished += [draft for draft in kept if draft.tokens[-1] == self._vocabulary.end]
        self._drafts = [draft for draft in kept if draft.tokens[-1] != self._vocabulary.end]
        self.pending = [(draft.lineage[-1], draft.tokens[-1:]) for draft in self._drafts]
        self._conclude()

    def text(self, starts: Sequence[int]) -> WindowText:
        assert self.ending and self._language and self._no_speech is not None
        count = len(self.best.tokens) - (self.ending == "stop")
        tokens, logprobs = self.best.tokens[:count], self.best.logprobs[:count]
        return WindowText(
            tokens, logprobs, [*starts, self.frames][: count + 1], self._language, self._no_speech, self.ending
        )

    def _identify(self, logits: NDArray[np.float32]) -> str:
        """A doubtful window takes the language of those before it."""
        vocabulary, votes = self._vocabulary, self.task.votes
        self._no_speech = float(_softmax(logits)[vocabulary.no_speech])
        if self._language is None:
            codes = list(dict.fromkeys(self.task.languages or vocabulary.languages))
            chances = _softmax(logits[[vocabulary.languages[code] for code in codes]])
            seconds = self.frames / FRAMES_A_SECOND * (1 - self._no_speech)
            heard = dict(zip(codes, chances.tolist(), strict=True))
            for code, chance in heard.items():
                votes[code] = votes.get(code, 0) + chance * (seconds + 1e-3)
            scores = heard if chances.max() >= SURE and seconds >= SURE_SECONDS else votes
            self._language = max(heard, key=scores.__getitem__)
        return self._language

    def _extend(self, at: int, logits: NDArray[np.float32]) -> list[WindowHypothesis]:
        draft, vocabulary = self._drafts[at], self._vocabulary
        logits = logits[: vocabulary.end + bool(draft.tokens)]  # the first token is text
        logits[vocabulary.suppressed] = -np.inf
        logits -= logits.max()
        total = math.log(np.exp(logits).sum())
        if temperature := self.task.temperature:
            reached = np.cumsum(np.exp(logits.astype(np.float64) / max(temperature, 1e-6)))
            tokens = np.searchsorted(reached, [random.random() * reached[-1]], "right")
        else:
            tokens = (logits > -BEHIND).nonzero()[0]
            if len(tokens) > self.task.beams:
                tokens = tokens[np.argpartition(logits[tokens], -self.task.beams)[-self.task.beams :]]
        return [
            WindowHypothesis(
                draft.score + logprob, (*draft.tokens, token), (*draft.logprobs, logprob), (*draft.lineage, at)
            )
            for token, logprob in zip(tokens.tolist(), (logits[tokens] - total).tolist(), strict=True)
        ]

    def _select(self, drafts: list[WindowHypothesis]) -> list[WindowHypothesis]:
        kept: list[WindowHypothesis] = []
        for draft in sorted(drafts, reverse=True):
            if kept and (len(kept) == self.task.beams or draft.score < kept[0].score - BEHIND):
                break
            rival = self._reached.get(ending := draft.tokens[-REJOINED:])
            if kept and rival and rival.score >= draft.score and len(draft.tokens) - len(rival.tokens) < REJOINED:
                continue
            self._reached[ending] = draft
            kept.append(draft)
        return kept

    def _conclude(self) -> None:
        """People repeat themselves too, so only a repetition that fills the window's time counts as a loop."""
        self.best = self._drafts[0] if self._drafts else self.best
        tokens, full = self.best.tokens, self.computed >= self._room
        span = max(LOOP_TOKENS, len(tokens) // 2 if full else LOOP_TOKENS_A_SECOND * self.frames // FRAMES_A_SECOND)
        turn = first_turn(tokens, span) if full or len(tokens) % 8 == 0 else 0
        outdone = any(draft.score > self.best.score for draft in self._finished)
        if self._finished and (outdone or full or turn or not self._drafts):
            self.ending, self.best = "stop", max(self._finished, key=lambda draft: draft.score / len(draft.tokens))
        elif turn:
            # The step that began the second turn shows where the first one ended.
            self.ending, self.best = (
                "loop",
                WindowHypothesis(0, tokens[:turn], self.best.logprobs, self.best.lineage[: turn + 1]),
            )
        elif full:
            self.ending = "length"


def first_turn(tokens: Sequence[int], span: int) -> int:
    """If the last `span` tokens are one phrase again and again, where its first turn ends. Otherwise 0."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1 if len(tokens) >= span else 0):
        start = len(tokens) - period
        while start and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= max(span, LOOP_REPEATS * period):
            return start + period
    return 0


def _softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    weights: NDArray[np.float32] = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights
