"""Turns the engine's outputs into `Update`s: parsed events, logprobs and confidence.

It runs in the thread that takes the job's items, so it never delays the model.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from treadle.structured.validation import is_json
from treadle.types.confidence import leaf_certainty
from treadle.types.job import End, Logprob, Update
from treadle.types.overrides import Alternative, AnswerToken
from treadle_engine import Candidate, EngineOutput, EngineRequest, Tokenizer
from treadle_parsers import Parser
from treadle_types.errors import OutputError
from treadle_types.events import Event, TextEvent

OutputProcessor = Callable[[str, bool], str]  # takes each piece of an answer, and whether it is the last
OutputProcessorFactory = Callable[[], Sequence[OutputProcessor]]  # makes them for one choice


@dataclass(slots=True)
class _ChoiceState:
    """What one of a request's `n` choices has written so far."""

    parser: Parser | None
    processors: Sequence[OutputProcessor]
    text: list[str] = field(default_factory=list)  # as the model wrote it, markers and all
    certainty: list[tuple[int, float | None]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    candidates: dict[int, Sequence[Candidate]] = field(default_factory=dict)  # by the index of their token


class OutputDecoder:
    """Decodes the outputs of one request."""

    ADMITTED = EngineOutput(0)  # becomes an empty update, which tells a server that the request was accepted

    def __init__(
        self,
        request: EngineRequest,
        tokenizer: Tokenizer | None,
        new_parser: Callable[[], Parser] | None = None,
        must_call: bool = False,
        markers: Sequence[str] = (),
        processors: OutputProcessorFactory = tuple,
        notices: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        sampling = request.sampling
        self._choices = [_ChoiceState(new_parser() if new_parser else None, processors()) for _ in range(sampling.n)]
        self._tokenizer, self._must_call, self._prompt_tokens = tokenizer, must_call, len(request.prompt)
        self._enforced = request.grammar is not None and not (sampling.stop or sampling.stop_token_ids)
        self._markers, self._notices = markers, notices
        self._admitted = False

    def translate(self, outputs: list[EngineOutput]) -> list[Update]:
        """One update for each choice, however many tokens it gained while the reader was away."""
        grouped: dict[int, list[EngineOutput]] = {}
        for output in outputs:
            if output is not self.ADMITTED:
                grouped.setdefault(output.index, []).append(output)
        updates = [self._update(index, group) for index, group in grouped.items()]
        if outputs and not self._admitted:  # a first token can arrive before ADMITTED
            self._admitted = True
            updates.insert(0, Update(0, prompt_tokens=self._prompt_tokens))
        return updates

    def _update(self, index: int, outputs: list[EngineOutput]) -> Update:
        choice, last = self._choices[index], outputs[-1]
        text = "".join([output.text for output in outputs])
        choice.text.append(text)
        token_ids: list[int] = []
        logprobs = []
        for output in outputs:
            token_ids += output.token_ids
            choice.certainty += output.certainty
            choice.candidates.update(output.candidates)
            for given in output.logprobs:
                top = [self._logprob(*other) for other in given.top]
                logprobs.append(self._logprob(given.token_id, given.logprob, top))
        choice.token_ids += token_ids
        events: list[Event] = []
        if text:
            events += choice.parser.feed(text) if choice.parser else [TextEvent(text)]
        ends = last.finish_reason is not None
        if ends and choice.parser:
            events += choice.parser.finish(cut_off=last.finish_reason == "length")
        for process in choice.processors:
            events = _processed(events, process, ends)
        return Update(index, events, token_ids, logprobs, self._end(choice, last) if ends else None)

    def _end(self, choice: _ChoiceState, last: EngineOutput) -> End:
        """What is known of a choice only when it has finished."""
        written = "".join(choice.text)
        result = choice.parser.result if choice.parser else None
        called, cut = bool(result and result.tool_calls), last.finish_reason == "length"
        if self._must_call and not (called or cut):
            raise OutputError("the model was stopped before it finished the call that tool_choice demands", written)
        answer = result.content if result else written
        certainty = self._certainty(choice, answer, _start_of(answer, written, self._markers) if result else 0)
        if choice.processors and certainty:  # token offsets no longer apply, so use the whole answer's
            certainty = [(0, sys.maxsize, math.prod(probability for *_, probability in certainty))]
        return End(
            "length" if cut else "tool_calls" if called else "stop",
            self._prompt_tokens,
            last.cached_tokens,
            last.prompt_logprobs,
            certainty,
            self._enforced and not choice.processors,
            stop=last.stop,
            notices=tuple(self._notices()),
            reasoning_tokens=last.reasoning_tokens if result and result.reasoning else 0,
            prompt_top=[[self._logprob(*entry) for entry in top] for top in last.prompt_top],
        )

    def _certainty(self, choice: _ChoiceState, answer: str, offset: int) -> list[tuple[int, int, float]]:
        """Spans of the answer with their probabilities: of each leaf if it is JSON, and else of each sampled token."""
        placed = _within(offset, choice.certainty)
        if not (choice.candidates and is_json(answer)):
            return [(start, end, probability) for _, start, end, probability in placed if probability is not None]
        tokens = [
            self._token(start, end, probability, choice.token_ids[index], choice.candidates[index])
            for index, start, end, probability in placed
            if index in choice.candidates
        ]
        return leaf_certainty(answer, tokens)

    def _token(
        self, start: int, end: int, among_allowed: float | None, token_id: int, candidates: Sequence[Candidate]
    ) -> AnswerToken:
        """A written token, with the candidates that the model found likely in its place."""
        assert self._tokenizer is not None
        among_allowed = 1.0 if among_allowed is None else among_allowed
        # A token outside the candidates is no likelier than the last of them, or than the probability they leave.
        listed = [candidate.probability for candidate in candidates]
        unmasked = max(0.0, min(among_allowed, *listed, 1 - sum(listed)))
        alternatives = []
        for other, probability, allowed in candidates:
            if other == token_id:
                unmasked = probability
            else:
                data = b"" if other in self._tokenizer.special_ids else self._tokenizer.token_bytes(other)
                alternatives.append(Alternative(data.decode(errors="replace"), probability, allowed))
        return AnswerToken(start, end, among_allowed, unmasked, alternatives)

    def _logprob(self, token: int, logprob: float, top: Sequence[Logprob] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        return Logprob(data.decode(errors="replace"), logprob, token, data, top)


def _processed(events: list[Event], process: OutputProcessor, ends: bool) -> list[Event]:
    events = [TextEvent(process(event.text, False)) if event.type == "text" else event for event in events]
    if ends:
        events.append(TextEvent(process("", True)))
    return [event for event in events if event.type != "text" or event.text]


def _start_of(answer: str, written: str, markers: Sequence[str]) -> int:
    """Return the answer's offset in the turn, skipping quotes of it in the reasoning and in closing markers."""
    body = written
    while closer := next((m.strip() for m in markers if m.strip() and body.rstrip().endswith(m.strip())), None):
        body = body.rstrip().removesuffix(closer)
    return body.rfind(answer) if answer in body else written.rfind(answer)


def _within(offset: int, certainty: Sequence[tuple[int, float | None]]) -> Iterator[tuple[int, int, int, float | None]]:
    """The tokens from the answer's start on: each one's index in the turn, span in the answer, and probability."""
    start = 0
    for index, (reached, probability) in enumerate(certainty):
        # A token that completes no character belongs to the next one, or to the end of the text.
        end = max(reached, start + 1)
        if end > offset:
            yield index, start - offset, end - offset, probability
        start = reached
