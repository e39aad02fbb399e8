"""Pictures through transformers' processor.

A processor pads and stacks all of a prompt's pictures together, so it can run only once the prompt is whole. Until
then a picture's bytes stand in for its embedding: its width and height as two int32, then RGB, then padding.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor

from treadle_engine.models.fallback.loading import FallbackSource, one_line
from treadle_types.errors import MediaError, ModelError

FILLER = " and "  # stands for the text around pictures


class PictureProcessor:
    """Wraps a model's processor. Safe on any thread. If it cannot be loaded, the model still reads text."""

    def __init__(self, source: FallbackSource) -> None:
        self._lock = threading.Lock()
        self.placeholder, self._refusal = "", "transformers' processor for this model has no token for pictures"
        self.expansion = lru_cache(1024)(self._expansion)
        try:
            self._processor = source.load(transformers.AutoProcessor)
        except ModelError as error:
            self._refusal = str(error)
        else:
            if hasattr(self._processor, "tokenizer"):  # without its files, only a tokenizer or an image processor loads
                added = self._processor.tokenizer.added_tokens_decoder
                self._added: dict[int, str] = {number: token.content for number, token in added.items()}
                self.placeholder = str(getattr(self._processor, "image_token", None) or "")

    def _expansion(self, width: int, height: int) -> tuple[str, str]:
        """The text that takes the placeholder's place for a picture of this size, and the token that fills it."""
        if not self.placeholder:
            raise MediaError(self._refusal)
        found = self._process([PIL.Image.new("RGB", (width, height))], FILLER + self.placeholder + FILLER)
        ids = found["input_ids"][0].tolist()
        if (offsets := found.get("text_replacement_offsets")) and offsets[0]:
            text = offsets[0][0]["replacement"]
        else:  # an older processor, which does not say what it wrote
            with self._lock:
                text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            text = text.partition(FILLER.strip())[2].rpartition(FILLER.strip())[0].strip(" ")
        counts = Counter(self._added[token] for token in ids if token in self._added and self._added[token] in text)
        if not counts:
            raise MediaError("transformers' processor for this model writes no tokens for a picture")
        return text, counts.most_common(1)[0][0]

    def inputs(self, prompt: Sequence[int], pictures: Sequence[tuple[Sequence[int], Tensor]]) -> dict[str, Any]:
        """The module's arguments for a prompt, given where each picture's rows are and its bytes."""
        pictures = sorted(pictures, key=lambda picture: picture[0][0])
        text = FILLER + (self.placeholder + FILLER) * len(pictures)
        found = self._process([_to_image(rows) for _, rows in pictures], text)
        for unwanted in ("text_replacement_offsets", "labels"):
            found.pop(unwanted, None)
        probe = found.pop("input_ids")
        counterparts = self._probe_indices(prompt, probe[0].tolist(), {prompt[rows_at[0]] for rows_at, _ in pictures})
        for name, value in found.items():
            if isinstance(value, Tensor) and value.shape[:2] == probe.shape and ("mask" in name or "type" in name):
                found[name] = value[:, counterparts]
        return found

    def _probe_indices(self, prompt: Sequence[int], probe: Sequence[int], filling: set[int]) -> list[int]:
        """For each token of the prompt, one in the probe that is of its kind and follows as many pictures' rows."""

        def kinds(tokens: Sequence[int]) -> list[tuple[int, int]]:
            rows = np.cumsum([token in filling for token in tokens]).tolist()
            return [(row, token if token in self._added else -1) for row, token in zip(rows, tokens, strict=True)]

        index_of = {kind: index for index, kind in enumerate(kinds(probe))}
        return [index_of.get(kind, index_of.get((kind[0], -1), 0)) for kind in kinds(prompt)]

    def _process(self, images: list[PIL.Image.Image], text: str) -> dict[str, Any]:
        options = {"add_special_tokens": False, "return_tensors": "pt", "return_text_replacement_offsets": True}
        try:
            with self._lock:  # a call changes the settings of the processor's tokenizer
                return dict(self._processor(images=[images], text=[text], **options))
        except Exception as error:
            raise MediaError(f"transformers' processor refused a picture: {one_line(error)}") from error


def _to_image(rows: Tensor) -> PIL.Image.Image:
    if rows.dtype != torch.uint8:
        raise MediaError("a model that runs through transformers takes pictures, and not their embeddings")
    data = rows.cpu().numpy().ravel()
    width, height = data[:8].view(np.int32).tolist()
    return PIL.Image.fromarray(data[8 : 8 + 3 * width * height].reshape(height, width, 3))
