"""A decoder-only language model as a pooling model's trunk."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.head import copy_rows
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_types.errors import RequestError
from treadle_types.load_options import parse_size


class DecoderTrunk:
    """Gives a decoder's final hidden states. There is no prefix cache, so every batch starts at page 0."""

    def __init__(self, model: Model, max_context: int, options: EngineOptions) -> None:
        self.width, self.vocabulary, self.max_context = model.width, model.vocab_size, max_context
        self._model, self._step_tokens = model, options.step_tokens
        pages = max(pages_for(max_context), pages_for(options.step_tokens) + options.max_sequences)
        needed = pages * model.page_bytes
        if options.kv_cache_size != "auto" and parse_size("kv_cache_size", options.kv_cache_size) < needed:
            raise RequestError(f"this model needs a kv_cache_size of {needed:,} bytes; raise it, or lower max_context")
        model.allocate(pages, slots=options.max_sequences)
        self.cache_bytes = 0  # the most that a batch has written

    def states(self, batch: Sequence[PoolingInput]) -> Generator[None, None, Tensor]:
        rows = sum(len(sequence.ids) for sequence in batch)
        states = torch.empty(rows, self.width, dtype=torch.float32, device=self._model.backend.device)
        for start in range(0, len(states), self._step_tokens):  # only a lone input takes several steps
            chunks, page = [], 0
            for slot, (ids, *_) in enumerate(batch):
                pages = list(range(page, page := page + pages_for(len(ids))))
                long = 0 < self._model.short_context < len(ids)
                tokens = ids[start : start + self._step_tokens].tolist()
                chunks.append(Chunk(tokens, start, pages, slot=slot, long=long))
            written = page * self._model.page_bytes + len(batch) * self._model.state_bytes
            self.cache_bytes = max(self.cache_bytes, written)
            self._model.forward(StepPlan(chunks))
            part = states[start : start + self._step_tokens]
            copy_rows(part, self._model.hidden(range(len(part))))
            yield
        return states
