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

FRAMES_PER_SECOND = 50
MAX_BEAMS = 5
BEAM_MARGIN = 3.0  # a beam whose log-probability is this far behind the best is dropped
MERGE_TOKENS = 4  # of beams that share this many last tokens, only the best is kept
CONFIDENT, CONFIDENT_SECONDS = 0.8, 3  # a window this certain and this long decides its own language
LOOP_REPEATS, LOOP_TOKENS, LOOP_TOKENS_PER_SECOND = 3, 24, 4


@dataclass(eq=False)
class SpeechTask:
    """The settings and language votes that the windows of one recording share."""

    prompt_ids: Sequence[int]
    translate: bool = False
    temperature: float = 0.0
    beams: int = 1
    priority: int = 0
    languages: Sequence[str] = ()  # those that may be detected, if not all
    votes: dict[str, float] = field(default_factory=dict)  # seconds of speech for each language, so far
    cancelled: bool = False


@dataclass(frozen=True, slots=True)
class WindowText:
    """What was decoded from one window."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    starts: Sequence[int]  # the frame at which each token was spoken, and at which the last one ended
    language: str
    no_speech: float
    ending: Ending  # after a loop, `tokens` keeps only the first repeat


class WindowHypothesis(NamedTuple):
    """One beam. Beams sort by `score`, the sum of their logprobs."""

    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    parents: tuple[int, ...] = ()  # for each token, the index of the beam that it extended


class WindowDecode:
    """The decoding state of one window. `advance` takes each step's logits, until `ending` is set."""

    def __init__(
        self,
        vocabulary: SpeechVocabulary,
        task: SpeechTask,
        mel: NDArray[Any],
        frames: int,
        language: str | None,
        max_length: int,
    ) -> None:
        self.task, self.frames = task, frames
        self.mel: NDArray[Any] | None = mel
        self.result: Future[WindowText] = Future()
        self.slot, self.computed = -1, 0
        # The next step's input: for each beam, the index of its parent and its new tokens.
        self.pending: list[tuple[int, Sequence[int]]] = [(0, task.prompt_ids)]
        self.ending: Ending | None = None
        self.best = WindowHypothesis()
        self.first_position = -1  # of the step that chose the first token
        self._vocabulary, self._language, self._max_length = vocabulary, language, max_length
        self._no_speech: float | None = None
        self._beams, self._finished = [WindowHypothesis()], list[WindowHypothesis]()
        self._reached: dict[tuple[int, ...], WindowHypothesis] = {}  # the latest best beam for each suffix

    def advance(self, logits: NDArray[np.float32]) -> None:
        """Take one step from [len(pending), vocab] logits, which are overwritten."""
        self.computed += len(self.pending[0][1])
        if not np.isfinite(logits[0, self._vocabulary.end]):
            raise ModelError("the model's logits are not numbers; try dtype='float32'")
        if self._no_speech is None:
            self.pending = [(0, self._vocabulary.task(self._detect_language(logits[0]), self.task.translate))]
            self.first_position = self.computed + len(self.pending[0][1]) - 1
            return
        kept = self._select([longer for index, row in enumerate(logits) for longer in self._extend(index, row)])
        self._finished += [beam for beam in kept if beam.tokens[-1] == self._vocabulary.end]
        self._beams = [beam for beam in kept if beam.tokens[-1] != self._vocabulary.end]
        self.pending = [(beam.parents[-1], beam.tokens[-1:]) for beam in self._beams]
        self._check_end()

    def text(self, starts: Sequence[int]) -> WindowText:
        assert self.ending and self._language and self._no_speech is not None
        count = len(self.best.tokens) - (self.ending == "stop")
        tokens, logprobs = self.best.tokens[:count], self.best.logprobs[:count]
        return WindowText(
            tokens, logprobs, [*starts, self.frames][: count + 1], self._language, self._no_speech, self.ending
        )

    def _detect_language(self, logits: NDArray[np.float32]) -> str:
        """Detect the window's language. An uncertain window follows the votes of the earlier ones."""
        vocabulary, votes = self._vocabulary, self.task.votes
        self._no_speech = float(_softmax(logits)[vocabulary.no_speech])
        if self._language is None:
            codes = list(dict.fromkeys(self.task.languages or vocabulary.languages))
            probabilities = _softmax(logits[[vocabulary.languages[code] for code in codes]])
            seconds = self.frames / FRAMES_PER_SECOND * (1 - self._no_speech)
            detected = dict(zip(codes, probabilities.tolist(), strict=True))
            for code, probability in detected.items():
                votes[code] = votes.get(code, 0) + probability * (seconds + 1e-3)
            scores = detected if probabilities.max() >= CONFIDENT and seconds >= CONFIDENT_SECONDS else votes
            self._language = max(detected, key=scores.__getitem__)
        return self._language

    def _extend(self, index: int, logits: NDArray[np.float32]) -> list[WindowHypothesis]:
        beam, vocabulary = self._beams[index], self._vocabulary
        logits = logits[: vocabulary.end + bool(beam.tokens)]  # the first token is text
        logits[vocabulary.suppressed] = -np.inf
        logits -= logits.max()
        total = math.log(np.exp(logits).sum())
        if temperature := self.task.temperature:
            reached = np.cumsum(np.exp(logits.astype(np.float64) / max(temperature, 1e-6)))
            tokens = np.searchsorted(reached, [random.random() * reached[-1]], "right")
        else:
            tokens = (logits > -BEAM_MARGIN).nonzero()[0]
            if len(tokens) > self.task.beams:
                tokens = tokens[np.argpartition(logits[tokens], -self.task.beams)[-self.task.beams :]]
        return [
            WindowHypothesis(
                beam.score + logprob, (*beam.tokens, token), (*beam.logprobs, logprob), (*beam.parents, index)
            )
            for token, logprob in zip(tokens.tolist(), (logits[tokens] - total).tolist(), strict=True)
        ]

    def _select(self, beams: list[WindowHypothesis]) -> list[WindowHypothesis]:
        kept: list[WindowHypothesis] = []
        for beam in sorted(beams, reverse=True):
            if kept and (len(kept) == self.task.beams or beam.score < kept[0].score - BEAM_MARGIN):
                break
            rival = self._reached.get(ending := beam.tokens[-MERGE_TOKENS:])
            if kept and rival and rival.score >= beam.score and len(beam.tokens) - len(rival.tokens) < MERGE_TOKENS:
                continue
            self._reached[ending] = beam
            kept.append(beam)
        return kept

    def _check_end(self) -> None:
        """Set `ending` if the search is over. People repeat too, so a loop must fill the window's time."""
        self.best = self._beams[0] if self._beams else self.best
        tokens, full = self.best.tokens, self.computed >= self._max_length
        span = max(LOOP_TOKENS, len(tokens) // 2 if full else LOOP_TOKENS_PER_SECOND * self.frames // FRAMES_PER_SECOND)
        repeat_end = first_repeat_end(tokens, span) if full or len(tokens) % 8 == 0 else 0
        beaten = any(beam.score > self.best.score for beam in self._finished)
        if self._finished and (beaten or full or repeat_end or not self._beams):
            self.ending, self.best = "stop", max(self._finished, key=lambda beam: beam.score / len(beam.tokens))
        elif repeat_end:
            # The step that began the second repeat shows where the first one ended.
            parents = self.best.parents[: repeat_end + 1]
            self.ending, self.best = "loop", WindowHypothesis(0, tokens[:repeat_end], self.best.logprobs, parents)
        elif full:
            self.ending = "length"


def first_repeat_end(tokens: Sequence[int], span: int) -> int:
    """If the last `span` tokens repeat one phrase, return where its first occurrence ends. Otherwise 0."""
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
