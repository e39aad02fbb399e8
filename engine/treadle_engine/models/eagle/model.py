"""A model with an EAGLE-3 head, and the head's recorded passes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle_engine.backends.base import Backend
from treadle_engine.models.config import Config
from treadle_engine.models.eagle.head import EagleHead
from treadle_engine.models.eagle.spec import eagle_spec
from treadle_engine.models.families import decoder_spec
from treadle_engine.models.footprint import footprint
from treadle_engine.models.inputs import InputBuffers
from treadle_engine.models.layers.base import ForwardContext, Workspace
from treadle_engine.models.model import Model
from treadle_engine.models.passes import record_embed
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader

Caches = Mapping[int, Sequence[Tensor]]


class ModelWithEagle(Model):
    """The head's KV cache is indexed by the model's own pages, so it is shared, evicted and resumed with them."""

    head_passes: "EaglePasses"
    spare_pages: range  # in the head's cache alone: one for each sequence, for draft tokens past its last page

    def __init__(self, checkpoint: Checkpoint, head: Checkpoint, options: EngineOptions) -> None:
        spec = eagle_spec(head, decoder_spec(Config(checkpoint.config)))
        head.weight_files()  # so that a head with no weights is refused before the model is loaded
        super().__init__(checkpoint, options)
        loader = WeightLoader(head, self.backend, self.dtype, options.quantization)
        with loader.progress:
            self.eagle = EagleHead(head, loader, spec, self.decoder)
        loader.check_all_read()
        self._states = self.backend.buffer(options.step_tokens, len(spec.depths) * self.width)
        self.decoder.kept_states = list(zip(spec.depths, self._states.split(self.width, 1), strict=True))
        self.page_bytes += sum(cache.nbytes for caches in self._head_caches(1).values() for cache in caches)

        stored_bytes = footprint(loader.forms, [], 1).stored_bytes
        self.head_bytes = stored_bytes  # that are read for each draft token
        if self.eagle.output is self.decoder.output:
            self.head_bytes += self.vocab_size * self.width * self.weights.stored_bytes // self.weights.total
        self.weights = self.weights._replace(stored_bytes=self.weights.stored_bytes + stored_bytes)

    def allocate(self, pages: int, window_pages: int | None = None, slots: int = 0) -> None:
        super().allocate(pages, window_pages, slots)
        sequences = min(self._options.max_sequences, len(self._states))
        self.spare_pages = range(pages, pages + sequences)
        entries = sequences * (min(pages, pages_for(self.max_context)) + 1)
        inputs = InputBuffers(len(self._states), entries, axes=1, windows=False, spans=False, slots=False)
        caches = self._head_caches(self.spare_pages.stop)
        self.head_passes = EaglePasses(self.eagle, self.backend, inputs, caches, self._states, sequences)

    def _head_caches(self, pages: int) -> Caches:
        dtype = self.dtype if self._options.kv_dtype == "auto" else self._options.kv_dtype
        return {layer.index: layer.mixer.new_cache(self.backend, pages, dtype) for layer in self.eagle.layers}


class EaglePasses:
    """After each forward pass comes `read`. Then `start` picks rows to draft from, and `draft` runs for each token."""

    def __init__(
        self, head: EagleHead, ops: Backend, inputs: InputBuffers, caches: Caches, states: Tensor, sequences: int
    ) -> None:
        self._inputs, self._caches = inputs, caches
        max_rows, width = len(states), head.spec.decoder.width
        workspace, fused = Workspace(ops, max_rows), ops.buffer(max_rows, width)
        self._logits = logits = ops.buffer(sequences, head.spec.draft_vocabulary, precise=True)
        self._start_rows = np.zeros(sequences, np.int32)
        start_rows, residual = torch.from_numpy(self._start_rows), workspace.get("stream", max_rows, width)

        def context(rows: int) -> ForwardContext:
            return ForwardContext(workspace, inputs.batch(rows), inputs.batch(rows), caches)

        # A family's scale for its embeddings is left out, as a norm follows.
        self._embed = record_embed(ops, workspace.get("embedding", max_rows, width), head.embeddings, inputs.tokens)
        self._read = ops.record(lambda n: head.read(context(n), fused[:n], states[:n]), max_rows)
        self._start = ops.record(lambda n: ops.embed(residual[:n], fused, start_rows[:n]), sequences)
        self._draft = ops.record(lambda n: head.draft(context(n), logits[:n]), sequences)

    def read(self, plan: StepPlan, following: Sequence[int]) -> None:
        """Caches the rows of the model's last pass, given the token after each."""
        for source, target in plan.copies:
            for (cache,) in self._caches.values():
                cache[target] = cache[source]
        rows = self._inputs.fill(plan.chunks)
        self._inputs.tokens[:rows] = following
        self._embed(rows)
        self._read(rows)

    def start(self, rows: Sequence[int]) -> None:
        self._start_rows[: len(rows)] = rows
        self._start(len(rows))

    def draft(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits [len(chunks), draft vocabulary] after one more token for each of the first rows of `start`.

        A chunk starts at the position before its token's.
        """
        rows = self._inputs.fill(chunks)
        self._embed(rows)
        self._draft(rows)
        return self._logits[:rows]
