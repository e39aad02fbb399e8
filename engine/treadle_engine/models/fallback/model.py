"""Runs a transformers module behind the interface of `Model`, one sequence in each step."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.backends.select import select_backend
from treadle_engine.models.config import checked_context
from treadle_engine.models.fallback.loading import FallbackSource
from treadle_engine.models.fallback.session import FallbackSequence, ModuleState
from treadle_engine.models.footprint import Footprint
from treadle_engine.options import EngineOptions
from treadle_engine.quantization.formats import FLOAT_TYPES
from treadle_engine.scheduling.pages import PagePool, pages_for
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.torch_threads import share_cpus
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import MediaError, ModelError

log = logging.getLogger("treadle")

CHOICES = {
    "quantization": (None,),
    "backend": ("auto", "reference"),
    "dtype": ("auto", *FLOAT_TYPES),
    "kv_dtype": ("auto",),
}
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
UNSTATED_CONTEXT = 8192  # for models with no positions to run out of
MAX_SEQUENCES = 8  # that take turns; together they hold at most one context of tokens


class SamplingBackend:
    """All that the engine asks of a backend, once transformers computes the logits."""

    name, overlaps = "transformers", False

    def __init__(self, options: EngineOptions) -> None:
        self.device = select_backend(options.backend, options.device).device
        self._host = select_backend(options.backend, "cpu")

    def sample(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        return self._host.sample(logits, draws)


class FallbackModel:
    """A model for architectures that have no family. A sequence's first chunk must hold its whole prompt."""

    fallback, quantization, bidirectional_media = True, None, False
    page_bytes = 1024  # pages only count tokens here: the cache is transformers' own
    window = window_page_bytes = state_bytes = short_context = width = embedding_width = 0

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, reason: str, busy_threads: Callable[[], int]
    ) -> None:
        """`busy_threads` counts the threads that need a CPU beside the model's."""
        source = FallbackSource(checkpoint, options, reason)
        for name, choices in CHOICES.items():
            if (value := getattr(options, name)) not in choices:
                raise ModelError(
                    f"{name}={value!r} does not apply to {checkpoint.name}, which runs through transformers: {reason}"
                )
        self.max_context = _context_length(source.config.get_text_config(decoder=True), options.max_context)
        self.backend = SamplingBackend(options)
        self._module = source.module(options.dtype, self.backend.device)
        share_cpus(self._module, busy_threads)
        self.dtype = str(self._module.dtype).removeprefix("torch.")
        self.has_encoder, self.pictures = source.has_vision, None
        if source.has_vision:
            from treadle_engine.models.fallback.pictures import PictureProcessor

            self.pictures = PictureProcessor(source)
        self._unused_state = ModuleState(self._module)
        self.vocab_size = FallbackSequence(self._module, [0], {}).logits.shape[-1]  # configs and heads often disagree
        self.pool = PagePool(pages_for(self.max_context))
        self._sequence: FallbackSequence | None = None  # of the last step
        self._first_page = -1  # of that sequence
        self._others: dict[int, tuple[FallbackSequence, ModuleState]] = {}  # by their first page
        self._prompt: tuple[Sequence[int], dict[str, Any]] = ((), {})
        self._rows = 0
        log.warning("%s runs through transformers, with no batching and more slowly: %s", checkpoint.name, reason)

    @property
    def weights(self) -> Footprint:
        parameters = list(self._module.parameters())
        count, size = sum(weight.numel() for weight in parameters), sum(weight.nbytes for weight in parameters)
        return Footprint(count, size, count, count, size, Counter())

    def allocate(self, pages: int, window_pages: int | None = None, slots: int = 0) -> None:
        pass

    def encode(self, tensors: Mapping[str, NDArray[Any]]) -> Generator[None, None, Tensor]:
        if self.pictures is None or "bytes" not in tensors:
            raise MediaError("a model that runs through transformers takes no media but pictures, as `bytes`")
        yield from ()
        return torch.from_numpy(tensors["bytes"])

    def forward(self, plan: StepPlan, embeddings: Sequence[tuple[Sequence[int], Tensor]] = ()) -> None:
        (chunk,) = plan.chunks
        self._rows = len(chunk.tokens)
        self._switch_to(chunk)
        if chunk.start:
            assert self._sequence is not None and self._sequence.length == chunk.start
            self._prompt = ((), {})
            self._sequence.extend(chunk.tokens)
            return
        inputs = {}
        if embeddings and self.pictures:
            for name, value in self.pictures.inputs(chunk.tokens, embeddings).items():
                inputs[name] = self._to_device(value) if isinstance(value, Tensor) else value
        self._prompt = chunk.tokens, inputs
        self._sequence = FallbackSequence(self._module, *self._prompt)

    def head(self, rows: Sequence[int]) -> Tensor:
        assert self._sequence is not None
        if min(rows) < self._rows - len(self._sequence.logits):  # seldom wanted, and large, so made only now
            self._sequence = FallbackSequence(self._module, *self._prompt, every_row=True)
        return self._sequence.logits[[row - self._rows for row in rows]].to("cpu", torch.float32)

    def _switch_to(self, chunk: Chunk) -> None:
        """Set aside the last step's sequence, take up this chunk's, and drop those that have ended."""
        if self._sequence and chunk.pages[0] != self._first_page:
            self._others[self._first_page] = self._sequence, ModuleState(self._module)
        if not chunk.start:
            self._sequence = None
            self._unused_state.restore()
        elif chunk.pages[0] != self._first_page:
            self._sequence, state = self._others[chunk.pages[0]]
            state.restore()
        self._first_page = chunk.pages[0]
        self._others = {
            page: other for page, other in self._others.items() if self.pool.holders(page) and page not in chunk.pages
        }

    def _to_device(self, value: Tensor) -> Tensor:
        return value.to(self.backend.device, self._module.dtype if value.is_floating_point() else value.dtype)


def _context_length(config: Any, wanted: int | None) -> int:
    stated = (getattr(config, key, None) for key in CONTEXT_KEYS)
    stated_limit = next((size for size in stated if type(size) is int and size > 1), None)
    return checked_context(wanted or stated_limit or UNSTATED_CONTEXT, stated_limit or 1 << 30)
