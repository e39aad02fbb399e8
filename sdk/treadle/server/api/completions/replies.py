"""From a prompt's updates to the choices of a completion. A reply that is not streamed is a single update."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.cores import End, Logprob, Update, Usage
from treadle.server.api.common.prompts import tokenizer_of
from treadle.server.api.common.replies import MIN_LOGPROB, data_event
from treadle.server.api.completions.body import CompletionBody
from treadle.server.registry.metering import ServedCore
from treadle.types.reply import Reply
from treadle.types.request import Request
from treadle_types.events import TextEvent

_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt as `echo` repeats it."""

    text: str = ""
    tokens: Sequence[Logprob] = ()  # not yet scored

    @classmethod
    def of(cls, request: Request, core: ServedCore, with_tokens: bool) -> "Echo":
        """The prompt as the model reads it, so that offsets count its special tokens too. This blocks."""
        if isinstance(request.prompt, str) and not with_tokens:
            return cls(request.prompt)
        tokenizer, ids = tokenizer_of(core), core.prompt_tokens(request)
        if len(ids) > core.info.max_context or not all(0 <= token < 2**31 for token in ids):
            return cls()  # the model will say what is wrong with it
        pieces = [*map(tokenizer.opening_bytes, ids[:1]), *map(tokenizer.token_bytes, ids[1:])]
        tokens = [Logprob("", 0.0, token, piece) for token, piece in zip(ids, pieces, strict=True)]
        return cls(b"".join(pieces).decode(errors="replace"), tokens if with_tokens else ())

    def scored(self, end: End) -> list[Logprob]:
        tops = end.prompt_top or [()] * len(self.tokens[1:])
        rest = zip(self.tokens[1:], end.prompt_logprobs or (), tops, strict=True)
        return [self.tokens[0], *(replace(token, logprob=logprob, top=top) for token, logprob, top in rest)]


class CompletionChoice:
    """Accumulates one choice's text and logprobs until they can be sent."""

    def __init__(self, index: int, body: CompletionBody, echo: Echo) -> None:
        self._index, self._body, self._echo = index, body, echo
        self._texts: list[str] = [echo.text]
        self._tokens: list[Logprob] = []
        self._decoder, self._offset = _Decoder("replace"), 0

    def add(self, update: Update) -> dict[str, Any] | None:
        """The choice to send now, if any. One that echoes the prompt's logprobs waits for the end, which has them."""
        body, end = self._body, update.end
        if body.max_tokens:  # with 0, the one token that the engine must give is left out
            self._texts += [event.text for event in update.events if event.type == "text"]
            self._tokens += update.logprobs
        if not end and (self._echo.tokens or not (update.events or update.logprobs)):
            return None
        text, tokens = "".join(self._texts), self._tokens
        self._texts, self._tokens = [], []
        logprobs = None
        if body.with_logprobs:
            logprobs = self._logprobs([*(self._echo.scored(end) if end and self._echo.tokens else ()), *tokens])
        reason = end and (end.finish_reason if body.max_tokens else "length")
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, tokens: Sequence[Logprob]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            top: dict[str, float] = {}
            for other in (*token.top, token):  # two tokens may be spelt alike, and the likelier stands for both
                top.setdefault(self._token_text(other), max(MIN_LOGPROB, other.logprob))
            columns["tokens"].append(self._token_text(token))
            columns["token_logprobs"].append(max(MIN_LOGPROB, token.logprob))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(token.token_bytes))
        if self._echo.tokens:  # the prompt's first token has no logprob
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        return columns

    def _token_text(self, token: Logprob) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token.token_id}"
        try:
            return token.token_bytes.decode()
        except UnicodeDecodeError:  # a part of a character, written as OpenAI does
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


class PromptChoices:
    """The choices and usage of one prompt. It is also the writer of that prompt's part of a stream."""

    def __init__(
        self, index: int, request: Request, body: CompletionBody, echo: Echo, envelope: dict[str, Any]
    ) -> None:
        self.request, self.usage = request, Usage()
        self._body, self._envelope = body, envelope
        count = request.sampling.get("n", 1)
        self._choices = [CompletionChoice(index * count + choice, body, echo) for choice in range(count)]

    def complete(self, reply: Reply) -> list[Any]:
        self.end(reply)
        updates = [Update(0, [TextEvent(choice.text)], (), choice.logprobs, choice._end) for choice in reply.choices]
        return [choice.add(update) for choice, update in zip(self._choices, updates, strict=True)]

    def update(self, update: Update) -> str:
        choice = self._choices[update.index].add(update)
        return data_event({**self._envelope, "choices": [choice]}) if choice else ""

    def end(self, reply: Reply) -> str:
        self.usage = reply.usage if self._body.max_tokens else replace(reply.usage, completion_tokens=0)
        return ""
