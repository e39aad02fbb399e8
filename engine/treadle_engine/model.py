"""A loaded model: turns step plans into the contents of fixed buffers, and replays recorded passes over them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Batch
from treadle_engine.backends.select import select_backend
from treadle_engine.models.config import Config
from treadle_engine.models.decoder import Decoder
from treadle_engine.models.families import decoder_spec
from treadle_engine.models.layers import Workspace
from treadle_engine.models.smolvlm import SmolVlmTower
from treadle_engine.options import EngineOptions
from treadle_engine.pages import pages_for
from treadle_engine.plan import StepPlan
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.formats import FLOAT_TYPES, ZERO_POINTS
from treadle_engine.weights.loader import Loader
from treadle_types.errors import MediaError, ModelError

TOWERS = {"idefics3": SmolVlmTower, "smolvlm": SmolVlmTower}
CHOICES = {"quantization": (None, *ZERO_POINTS), "dtype": ("auto", *FLOAT_TYPES), "kv_dtype": ("auto",)}


class Model:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(options, name)) not in choices:
                raise ModelError(f"{name}={value!r} is not supported; use {' or '.join(map(repr, choices))}")
        config = Config(checkpoint.config)
        spec = decoder_spec(config)
        self.max_context = spec.max_context if options.max_context is None else options.max_context
        if type(self.max_context) is not int or not 2 <= self.max_context <= spec.max_context:
            raise ModelError(f"max_context must be from 2 to this model's {spec.max_context}, not {self.max_context!r}")
        self.vocab_size, self.quantization, self._options = spec.vocabulary, options.quantization, options
        self.backend = select_backend(options.backend, options.device)

        loader = Loader(checkpoint, self.backend, options.dtype, options.quantization)
        with loader.progress:
            self._decoder = Decoder(loader, spec)
            tower = TOWERS.get(config.get("model_type"))
            self._tower = tower(loader, config, spec.width) if tower else None
        loader.check_all_read()
        self.weights = self._decoder.footprint
        self.has_encoder, self.dtype = tower is not None, loader.dtype
        self.page_bytes = sum(cache.nbytes for cache in self._new_caches(1))

    def allocate(self, pages: int) -> None:
        """Makes the KV cache and the step's buffers, and records the passes over them."""
        decoder, ops = self._decoder, self.backend
        most_rows, most_sequences = self._options.step_tokens, self._options.max_sequences
        table_entries = most_sequences * min(pages, pages_for(self.max_context))
        self._tokens, self._positions, self._tables, self._pages, self._picked = host = [
            np.zeros(size, np.int32) for size in (most_rows, most_rows, most_rows, table_entries, most_sequences)
        ]
        tokens, positions, tables, page_ids, picked = map(torch.from_numpy, host)
        batch = Batch(positions, tables, page_ids)
        space = Workspace(ops, max(most_rows, most_sequences))
        try:
            self._caches = caches = self._new_caches(pages)
        except (OSError, RuntimeError, OverflowError) as error:
            raise ModelError(
                f"no room for {pages * self.page_bytes >> 20} MiB of cache; lower kv_cache_size"
            ) from error
        self._stream = stream = ops.buffer(most_rows, decoder.spec.width)
        self._logits = logits = ops.buffer(most_sequences, self.vocab_size)

        self._embed = ops.record(lambda n: decoder.embed(stream[:n], tokens[:n]), most_rows)
        self._transform = ops.record(lambda n: decoder.transform(space, stream[:n], caches, batch.first(n)), most_rows)
        self._head = ops.record(lambda n: decoder.head(space, logits[:n], stream, picked[:n]), most_sequences)

    def encode(self, tensors: Mapping[str, NDArray[Any]]) -> Tensor:
        """One media item's embedding rows."""
        if self._tower is None:
            raise MediaError("this model reads only text")
        return self._tower(tensors)

    def forward(self, plan: StepPlan, embeddings: Sequence[tuple[Sequence[int], Tensor]] = ()) -> None:
        """Runs the plan's rows through every layer. `embeddings` pairs rows with what replaces their tokens'."""
        for source, target in plan.copies:
            for cache in self._caches:
                cache[target] = cache[source]
        row = entry = 0
        for chunk in plan.chunks:
            end, used = row + len(chunk.tokens), pages_for(chunk.start + len(chunk.tokens))
            self._tokens[row:end] = chunk.tokens
            self._positions[row:end] = range(chunk.start, chunk.start + end - row)
            self._tables[row:end] = entry
            self._pages[entry : entry + used] = chunk.pages[:used]
            row, entry = end, entry + used
        self._embed(row)
        for rows, values in embeddings:
            self._stream[list(rows)] = values * self._decoder.spec.embedding_scale
        self._transform(row)

    def head(self, rows: Sequence[int]) -> Tensor:
        """The logits of these rows of the last forward pass, valid until the next call."""
        self._picked[: len(rows)] = rows
        self._head(len(rows))
        return self._logits[: len(rows)]

    def _new_caches(self, pages: int) -> list[Tensor]:
        return [self.backend.kv_cache(pages, layer.mixer.heads, self.dtype) for layer in self._decoder.spec.layers]
