"""From a request's inputs to the tokens that a model reads: between its special tokens, or in its chat template."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, cast

import numpy as np

from treadle.cores.pooling.texts import CUT_MARGIN, EncodedText, TextEncoder
from treadle.render.templates.discovery import find_templates
from treadle.types.options import Text
from treadle_engine import Checkpoint, PoolingInput, Recipe, Tokenizer
from treadle_types.errors import ContextLengthError, ModelError, RequestError

ROLES = {1: ("user",), 2: ("query", "document")}


class SpecialTokens(NamedTuple):
    """The tokens before, between and after an input's texts."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    typed: bool = False  # whether the second text has a token type of its own


class InputTokenizer:
    """Tokenizes texts and pairs for `embed`, `rerank` and `classify`, as the checkpoint's recipe says."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, recipe: Recipe, max_context: int, vocabulary: int
    ) -> None:
        self._recipe, self._max_context, self._vocabulary = recipe, max_context, vocabulary
        self._texts = TextEncoder(tokenizer, max_context, recipe.lowercase, recipe.keep_end)
        self._special_tokens = {count: special_tokens_around(tokenizer, count) for count in ROLES}
        self._template = None if recipe.template is None else find_templates(checkpoint, tokenizer, None)[0]

    def read(
        self, inputs: Sequence[Text], prompt: str, truncate: bool | int, subject: str, query: str | None = None
    ) -> Iterator[PoolingInput]:
        """Tokenize the inputs, each paired with `query` if there is one. `subject` names an input in errors."""
        limit = self._max_context if isinstance(truncate, bool) else min(truncate, self._max_context)
        (lead,) = self._texts.encode([("", prompt)]) if prompt else [EncodedText("", [])]
        if not lead.whole:
            raise ContextLengthError(f"the prompt alone has more tokens than the model's context of {limit}")
        prefix = "" if self._template else prompt
        unpooled = (
            len(self._special_tokens[1].before) + len(lead.ids) if prefix and not self._recipe.include_prompt else 0
        )
        shared = [] if query is None else list(self._texts.encode([(prefix, query)]))
        encoded = self._texts.encode([part for item in inputs for part in _texts(item, "" if shared else prefix)])
        for index, item in enumerate(inputs):
            name = f"{subject} {index}{' with the query' if shared else ''}" if subject else "the query"
            parts = [*shared, *(next(encoded) for _ in _texts(item, ""))]
            if not parts and prompt not in ("", self._recipe.default_prompt):
                raise RequestError(f"{name} is token ids, which are read as they are and take no prompt")
            if not parts:
                parts, around = [EncodedText("", list(cast(Sequence[int], item)))], SpecialTokens()
            elif self._template:
                parts, around = self._templated(parts, prompt)
            else:
                around = self._special_tokens[len(parts)]
            tokens = self._fit(parts, around, limit, bool(truncate), name)
            yield tokens._replace(prompt=unpooled) if isinstance(item, str) else tokens

    def _templated(self, parts: list[EncodedText], prompt: str) -> tuple[list[EncodedText], SpecialTokens]:
        """Render the chat template. Its ending is returned separately, because truncation must keep it."""
        ids = self._render([part.text for part in parts], prompt)
        probes = [self._render([word] * len(parts), prompt)[::-1] for word in ("one", "2")]
        if probes[0] == probes[1]:
            raise RequestError(f"the model's chat template leaves out the roles {' and '.join(ROLES[len(parts)])}")
        ending = takewhile(lambda tokens: len(set(tokens)) == 1, zip(reversed(ids), *probes, strict=False))
        end = len(ids) - len(list(ending))
        return [EncodedText("", ids[:end], all(part.whole for part in parts))], SpecialTokens(after=ids[end:])

    def _render(self, texts: list[str], prompt: str) -> list[int]:
        assert self._template and self._recipe.template is not None
        escaper, structured = self._texts.escaper, self._recipe.structured_messages
        turns = [
            *([("system", prompt)] if prompt else []),
            *zip(ROLES[len(texts)], map(escaper.text, texts), strict=True),
        ]
        messages = [{"role": r, "content": [{"type": "text", "text": t}] if structured else t} for r, t in turns]
        context = {"add_generation_prompt": False, **self._recipe.template, "messages": messages}
        return escaper.encode(self._template.render(context))

    def _fit(
        self, parts: list[EncodedText], around: SpecialTokens, limit: int, truncate: bool, name: str
    ) -> PoolingInput:
        """Join the parts and their special tokens, within `limit` tokens."""
        first, second = parts[0].ids, parts[1].ids if parts[1:] else []
        special = len(around.before) + len(around.between) + len(around.after)
        if (count := special + len(first) + len(second)) > limit:
            if not truncate:
                found = count if all(part.whole for part in parts) else f"over {count - CUT_MARGIN}"
                raise ContextLengthError(
                    f"{name} has {found} tokens, and the model's context holds {limit}; split it, or ask for "
                    "truncation (truncate=True, or truncate_prompt_tokens over HTTP)"
                )
            if (available := limit - special) < len(parts):
                raise RequestError(f"truncating to {limit} tokens leaves no room beside {special} special ones")
            # Truncate the longer text first.
            shorter = min(len(first), len(second), available // 2)
            kept = shorter if len(first) <= len(second) else available - shorter
            first, second = self._texts.cut(first, kept), self._texts.cut(second, available - kept)
        ids = [*around.before, *first, *around.between, *second, *around.after]
        if not ids:
            raise RequestError(f"{name} is empty")
        check_token_range(ids, self._vocabulary, name)
        second_start = len(ids) - len(second) - len(around.after)
        return PoolingInput(np.array(ids, np.int32), second_start if around.typed else None)


def check_token_range(ids: Sequence[int], vocabulary: int, name: str) -> None:
    """Raises `RequestError` if the input called `name` has a token id that the model lacks."""
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise RequestError(f"{name} has a token id outside the model's range of 0 to {vocabulary - 1}")


def _texts(item: Text, prompt: str) -> list[tuple[str, str]]:
    texts = [item] if isinstance(item, str) else [text for text in item[:2] if isinstance(text, str)]
    return list(zip((prompt, ""), texts, strict=False))


def special_tokens_around(tokenizer: Tokenizer, texts: int) -> SpecialTokens:
    """The special tokens that the tokenizer puts around one text or a pair."""
    encoding = tokenizer.raw.encode("a", pair="a" if texts == 2 else None)
    places = [place for place, special in enumerate(encoding.special_tokens_mask) if not special]
    if len(places) < texts:
        raise ModelError("the tokenizer gives no tokens for plain text")
    ids = encoding.ids
    between = [ids[place] for place in range(places[0], places[-1]) if place not in places]
    return SpecialTokens(ids[: places[0]], between, ids[places[-1] + 1 :], typed=encoding.type_ids[places[-1]] > 0)
