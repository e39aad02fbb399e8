"""Questions to the model about one input. They all begin alike, so the prefix cache computes the document once."""

import json
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from threading import Event
from typing import Any

from treadle.concurrency.flow import Task
from treadle.extraction.prompting import prompts
from treadle.intake.shapes import read_answer_format
from treadle.structured.answer import answer
from treadle.structured.validation import read_json, schema_text
from treadle.types.job import Core, Usage
from treadle.types.reply import Reply
from treadle.types.request import AnswerFormat, Request, Turn
from treadle_types.errors import ContextLengthError
from treadle_types.grammar import Json
from treadle_types.media import Media

MAX_FIELD_TOKENS = 512  # for an answer about one field, unless the caller set a limit
PAGE_EDGE = 250  # characters of a page that show where it belongs


class Asker:
    """Puts questions about one document to the model, and adds up their usage and notices.

    `settings` has the sampling options and the turns that come before the document's `parts`. `untrusted` says that a
    server's client gave the schema.
    """

    def __init__(self, core: Core, settings: Request, parts: Sequence[str | Media], untrusted: bool) -> None:
        self.core, self._settings, self._parts, self.untrusted = core, settings, parts, untrusted
        self._usages: list[Usage] = []
        self.notices: list[str] = []
        self._form_limit: dict[str, Any] = {}
        self._closed = Event()

    def close(self) -> None:
        """Says that no more will be asked about the document, so that its KV pages may go to the next."""
        self._closed.set()

    @property
    def usage(self) -> Usage:
        return sum(self._usages, Usage())

    def about(self, parts: Sequence[str | Media]) -> "Asker":
        """An asker about another document, which shares this one's usage and notices."""
        other = copy(self)
        other._parts = parts
        return other

    def after(self, turns: Sequence[Turn]) -> "Asker":
        """An asker that shows these turns too, before the document."""
        other = copy(self)
        other._settings = self._settings.with_turns([*self._settings.turns, *turns])
        return other

    @property
    def prefix_text(self) -> str:
        return "\n".join(part for turn in self._settings.turns for part in turn.parts if isinstance(part, str))

    @property
    def has_token_limit(self) -> bool:
        return "max_tokens" in self._settings.sampling

    def limited_to(self, max_tokens: int) -> "Asker":
        """An asker whose forms have that limit, unless the caller set one or the model may think."""
        other = copy(self)
        if self.core.info.thinks is False or getattr(self._settings.prompt, "thinking", None) is False:
            other._form_limit = {"max_tokens": max_tokens}
        return other

    def fill_form(self, question: str, schema: Any) -> Task[Reply]:
        """An answer under a working schema. Its values are checked later, against the user's."""
        return self.ask(question, AnswerFormat(Json(schema_text(schema)), lambda: read_json, show=False))

    def ask(self, question: str, shape: AnswerFormat, retries: int = 0) -> Task[Reply]:
        """The reply to a question about the document, in the given format."""
        request = self._about_document(question)
        return self._answer(replace(request, shape=shape, sampling={**self._form_limit, **request.sampling}), retries)

    def one_field(self, question: str, name: str, schema: Any) -> Task[tuple[Any, float] | None]:
        """A value under `schema` and its confidence, or None if the model gave none."""
        shape = read_answer_format(schema=prompts.single_field_schema(name, schema))
        request = self._about_document(question)
        sampling = {"max_tokens": MAX_FIELD_TOKENS, **request.sampling}
        reply = yield from self._answer(replace(request, shape=shape, sampling=sampling), 0)
        return None if reply.error else (reply.parsed[name], min(reply.confidence.values(), default=1.0))

    def is_judged(self, field: str) -> Task[bool]:
        """Whether a field takes judgement, as a summary does, so that its value need not be printed."""
        # A weak model says so of every field, even of one that the question itself calls copied.
        return (yield from self._says_judged(field)) and not (yield from self._says_judged(prompts.COPIED_FIELD))

    def _says_judged(self, field: str) -> Task[bool]:
        reply = yield from self._choose(prompts.COPIED_OR_JUDGED.format(field), ["copied", "judged"])
        return not reply.error and reply.text == "judged"

    def is_change(self, label: str) -> Task[bool]:
        """Whether a label, in whatever language, is that of the money that a customer got back."""
        if "change" in label.casefold().split():
            return True
        kinds = ["change", "tax", "discount", "payment", "total"]
        reply = yield from self._choose(prompts.KIND_OF_AMOUNT.format(label), kinds)
        return not reply.error and reply.text == "change"

    def meaning(self, kind: str, label: str) -> Task[tuple[str, float]]:
        """Which of `LABEL_MEANINGS` the label beside a value of that kind has, and the probability of that."""
        turns = [Turn("user", (prompts.label_question(kind, label),))]
        can_stop_thinking = self.core.info.thinks is None  # there are dozens of labels, and each takes one word
        request = self._settings.with_turns(turns, **({"thinking": False} if can_stop_thinking else {}))
        shape, sampling = (
            read_answer_format(choices=list(prompts.LABEL_MEANINGS[kind])),
            {**request.sampling, "temperature": 0.0},
        )
        with suppress(ContextLengthError):
            reply = yield from self._answer(replace(request, shape=shape, sampling=sampling), 0)
            if not reply.error:
                return reply.text, reply.confidence[""]
        return "other", 0.0

    def begins_document(self, first: str, previous: str, page: str) -> Task[float]:
        """The probability that a page begins another document than that of the `first` and `previous` pages."""
        question = prompts.FIRST_OR_LATER_PAGE.format(first[:PAGE_EDGE], previous[-PAGE_EDGE:], page[: 2 * PAGE_EDGE])
        with suppress(ContextLengthError):
            reply = yield from self._choose(question, ["new", "continuation"])
            if not reply.error:
                return reply.confidence[""] if reply.text == "new" else 1 - reply.confidence[""]
        return 0.5

    def _choose(self, question: str, choices: Sequence[str]) -> Task[Reply]:
        """Ask a multiple-choice question that does not need the document."""
        request = self._settings.with_turns([Turn("user", (question,))])
        return self._answer(replace(request, shape=read_answer_format(choices=choices)), 0)

    def _about_document(self, question: str) -> Request:
        *parts, last = self._parts
        parts += [last + question] if isinstance(last, str) else [last, question]
        request = self._settings.with_turns([*self._settings.turns, Turn("user", tuple(parts))])
        return replace(request, cache_until=self._closed)

    def _answer(self, request: Request, retries: int) -> Task[Reply]:
        reply = yield from answer(self.core, request, retries, untrusted=self.untrusted)
        self._usages.append(reply.usage)
        self.notices += reply.notices
        return reply


def example_turns(parts: Sequence[str | Media], question: str, answer: Any) -> list[Turn]:
    """A worked example, as a user's turn and the assistant's answer."""
    return [Turn("user", (*parts, question)), Turn("assistant", (json.dumps(answer, ensure_ascii=False),))]
