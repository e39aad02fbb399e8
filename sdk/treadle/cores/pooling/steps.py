"""Step pooling: an answer's tokens, and the positions of the markers at which a reward model scores its steps."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import cast

import numpy as np

from treadle.cores.pooling.inputs import check_token_range, special_tokens_around
from treadle.render.escaping import ControlTokenEscaper, random_word
from treadle.render.length import check_length_early
from treadle.render.templates.discovery import find_templates
from treadle.render.templates.jinja import Template
from treadle.types.options import Text
from treadle_engine import Checkpoint, PoolingInput, Tokenizer
from treadle_types.errors import ContextLengthError, ModelError, RequestError

PLACEHOLDER = random_word()  # stands for the marker while a template, which may trim it, writes the answer


class StepTokenizer:
    """Tokenizes an answer for a reward model that scores each of its steps."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, max_context: int, vocabulary: int) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._max_context, self._vocabulary = max_context, vocabulary

    def read(self, item: Text, marker: str, name: str) -> PoolingInput:
        """Tokenize an answer, a question with its answer, or token ids. `name` is the input's, for errors."""
        if not (marker_ids := self._tokenizer.encode(marker)):
            raise RequestError(f"step_marker {marker!r:.60} has no tokens in this model")
        if isinstance(item, str) or isinstance(item[0], str):
            texts = [item] if isinstance(item, str) else cast(Sequence[str], item)
            self._check_length(texts[-1].count(marker), name, "at least ")
            check_length_early(texts, self._max_context, self._escaper.encode)
            ids, scored = self._from_text(texts, marker, marker_ids)
        else:
            ids, size = list(cast(Sequence[int], item)), len(marker_ids)
            self._check_length(len(ids), name)
            scored = [end - 1 for end in range(size, len(ids) + 1) if ids[end - size : end] == marker_ids]
        self._check_length(len(ids), name)
        if not scored:
            raise RequestError(f"{name} has no step_marker {marker!r:.60}; put one after each step")
        check_token_range(ids, self._vocabulary, name)
        return PoolingInput(np.array(ids, np.int32), scored=np.array(scored, np.int32))

    def _check_length(self, tokens: int, name: str, qualifier: str = "") -> None:
        if tokens > self._max_context:
            raise ContextLengthError(
                f"{name} has {qualifier}{tokens} tokens, and the model's context holds {self._max_context}"
            )

    def _from_text(self, texts: Sequence[str], marker: str, marker_ids: list[int]) -> tuple[list[int], list[int]]:
        escaper, (before, _, after, _) = self._escaper, special_tokens_around(self._tokenizer, 1)
        *question, answer = texts
        text = PLACEHOLDER.join(map(escaper.text, answer.split(marker)))
        if question and self._template:
            turns = [{"role": "user", "content": escaper.text(question[0])}, {"role": "assistant", "content": text}]
            text, before, after = self._template.render({"messages": turns, "add_generation_prompt": False}), (), ()
        elif question:
            before = [*before, *escaper.encode(escaper.text(question[0]))]
        *steps, rest = text.split(PLACEHOLDER)
        if len(steps) != answer.count(marker):
            raise RequestError("the model's chat template does not write the answer's steps as they are")
        if steps and marker in self._tokenizer.added:
            ids = escaper.encode(marker.join([*steps, rest]))
            places = [len(before) + place for place, token in enumerate(ids) if token == marker_ids[-1]]
            earlier = escaper.encode(steps[0]).count(marker_ids[-1])  # in the question or the template
            return [*before, *ids, *after], places[earlier : earlier + len(steps)]
        # Ordinary text is tokenized apart, as in training, or it could merge with a step's last token.
        ids, scored = list(before), []
        for step in steps:
            ids += [*escaper.encode(step), *marker_ids]
            scored.append(len(ids) - 1)
        return [*ids, *escaper.encode(rest), *after], scored

    @cached_property
    def _escaper(self) -> ControlTokenEscaper:
        return ControlTokenEscaper(self._tokenizer)

    @cached_property
    def _template(self) -> Template | None:
        with suppress(ModelError):  # it has none
            return find_templates(self._checkpoint, self._tokenizer, None)[0]
        return None
