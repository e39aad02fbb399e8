"""A loaded model: turns step plans into the contents of fixed buffers, and replays recorded passes over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend
from treadle_engine.backends.select import select_backend
from treadle_engine.models.adapters import AdapterManager
from treadle_engine.models.config import Config, checked_context
from treadle_engine.models.decoder import Decoder, Layer
from treadle_engine.models.draft import DraftHead
from treadle_engine.models.families import decoder_spec
from treadle_engine.models.inputs import InputBuffers
from treadle_engine.models.layers.feed_forward import Moe
from treadle_engine.models.passes import Embeddings, RecordedPasses
from treadle_engine.models.spec import DecoderSpec, StatefulSpec
from treadle_engine.models.towers import Encoding, MediaTensors, load_tower
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.sharding.split import UNSHARDED, ShardSpec
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError, ModelError


def open_backend(options: EngineOptions) -> Backend:
    """Creates the backend that the options ask for."""
    backend = select_backend(options.backend, options.device)
    if not options.deterministic:
        return backend
    if backend.name != "native":
        raise ModelError(f"deterministic=True needs the native backend, not {backend.name!r}")
    from treadle_engine.backends.native import NativeBackend

    return NativeBackend(invariant=True)


class Model:
    """A checkpoint's decoder, media tower and caches on one backend.

    The engine calls `allocate` once. In each step it calls `forward` with a plan, and then `head` for the logits of the
    rows that it will sample from.
    """

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, head: bool = True) -> None:
        config = Config(checkpoint.config)
        spec = decoder_spec(config)
        self._set_limits(spec, options)
        self.backend = open_backend(options)
        loader = WeightLoader(checkpoint, self.backend, options.dtype, options.quantization, keep_float32=not head)
        with loader.progress:
            self._load_decoder(loader, spec, head)
            self._tower = load_tower(loader, config, spec.width)
        loader.check_all_read()
        self.has_encoder = self._tower is not None
        self.embedding_width = spec.width * (1 + (self._tower.added_layers if self._tower else 0))

    def _set_limits(self, spec: DecoderSpec, options: EngineOptions) -> None:
        self.max_context = checked_context(options.max_context or spec.max_context, spec.max_context)
        # A draft model shares the options, and either of the two may have a KV cache.
        has_kv_cache = options.draft_model or not all(isinstance(layer.mixer, StatefulSpec) for layer in spec.layers)
        if options.kv_dtype != "auto" and not has_kv_cache:
            raise ModelError("kv_dtype does not apply to this model, whose layers are all recurrent, with no KV cache")
        self.vocab_size, self.width, self._options = spec.vocabulary, spec.width, options
        self.bidirectional_media = spec.bidirectional_media

    def _load_decoder(self, loader: WeightLoader, spec: DecoderSpec, head: bool, split: ShardSpec = UNSHARDED) -> None:
        self.decoder = decoder = Decoder(loader, spec, head, split)
        self._draft = DraftHead(decoder) if self._options.speculation == "head" and split.last_stage else None
        self._layers = [*decoder.layers, *([self._draft.layer] if self._draft else [])]
        self.weights, self.dtype, self.quantization = decoder.footprint, loader.dtype, loader.quantization
        self.window = max(layer.window for layer in decoder.layers)
        self.short_context = max((rope.short_context for rope in decoder.frequencies), default=0)
        self._adapters = AdapterManager(self.backend, self.dtype, decoder.parts)
        self._passes: RecordedPasses | None = None

        sizes = dict.fromkeys(("full", "window", "state"), 0)
        for layer in self._layers:
            sizes[layer.cache_kind] += sum(cache.nbytes for cache in self.new_cache(layer, 1))
        # With no attention, pages still key the prefix cache, and count as about what an entry there takes.
        self.page_bytes = sizes["full"] + sizes["window"] or 1024
        self.window_page_bytes, self.state_bytes = sizes["window"], sizes["state"]

    def allocate(self, pages: int, window_pages: int | None = None, slots: int = 0) -> None:
        """Allocates the caches and step buffers, replacing any before. By default windowed layers also get `pages`."""
        self._passes = None
        counts = {"full": pages, "window": window_pages or pages, "state": max(slots, 1)}
        try:
            caches = {layer.index: self.new_cache(layer, counts[layer.cache_kind]) for layer in self._layers}
        except (OSError, RuntimeError, OverflowError) as error:
            raise ModelError(
                f"no room for {pages * self.page_bytes >> 20} MiB of cache; lower kv_cache_size"
            ) from error
        options = self._options
        inputs = InputBuffers(
            options.step_tokens,
            options.max_sequences * min(pages, pages_for(self.max_context)),
            axes=max((len(rope.frequencies) for rope in self.decoder.frequencies), default=1),
            windows=self.window > 0 and window_pages is not None,
            spans=self.bidirectional_media,
            slots=self.state_bytes > 0,
            unread=self.backend.name == "native",
        )
        self._passes = RecordedPasses(
            self.decoder, inputs, caches, options.max_sequences, self.embedding_width - self.width, self._draft
        )

    def new_cache(self, layer: Layer, count: int) -> list[Tensor]:
        """A layer's caches, of `count` pages or recurrent states."""
        dtype = self.dtype if self._options.kv_dtype == "auto" else self._options.kv_dtype
        return layer.mixer.new_cache(self.backend, count, dtype)

    def largest_media(self) -> MediaTensors | None:
        """Blank input of the largest default size, for measuring the tower's working memory."""
        return self._tower.largest() if self._tower else None

    def encode(self, tensors: MediaTensors) -> Encoding:
        """Runs the tower on one media item. Yields between slices of work, and returns [tokens, embedding_width]."""
        if self._tower is None:
            raise MediaError("this model reads only text")
        return self._tower(tensors)

    def adapter(self, name: str) -> int:
        """Loads a LoRA adapter from a folder or the hub, and returns its id for chunks. Safe on any thread."""
        return self._adapters.number(name)

    def forward(self, plan: StepPlan, embeddings: Embeddings = ()) -> None:
        """Runs the plan's rows through the layers. `head` and `hidden` then take any row that is not `unread`."""
        passes = self._allocated
        if plan.copies or plan.window_copies or plan.state_copies:
            passes.copy(plan)
        rows = passes.inputs.fill(plan.chunks)
        passes.embed(rows, embeddings)
        stack = None
        if any(chunk.adapter for chunk in plan.chunks):
            stack = self._adapters.stack({chunk.adapter for chunk in plan.chunks} - {0})
            passes.inputs.adapters[:rows] = [stack.places[chunk.adapter] for chunk in plan.chunks for _ in chunk.tokens]
        passes.transform(rows, plan.chunks, stack)

    def head(self, rows: Sequence[int]) -> Tensor:
        """The logits [len(rows), vocabulary] of these rows of the last forward pass, valid until the next call."""
        return self._allocated.logits(rows)

    def hidden(self, rows: Sequence[int]) -> Tensor:
        """The final normalized states [len(rows), width] of these rows, valid until the next call."""
        return self._allocated.hidden(rows)

    def draft(self, following: Sequence[int], rows: Sequence[int]) -> Tensor:
        """Runs the draft head over the last pass, given the token after each of its rows.

        Gives for these rows the logits of the token after that one, in the buffer that `head` uses.
        """
        return self._allocated.draft(following, rows)

    def expert_counts(self) -> Tensor | None:
        """How many tokens each expert has been routed, as [sparse layers, experts]."""
        counts = [moe.counts for _, moe in self._sparse_layers()]
        return torch.stack(counts) if counts else None

    def expert_tokens(self) -> list[tuple[int, int, int, int]]:
        """`expert_counts` as (rank, layer, expert, count) tuples. Safe on any thread."""
        layers = self._sparse_layers()
        return [(0, index, expert, count) for index, moe in layers for expert, count in enumerate(moe.counts.tolist())]

    def _sparse_layers(self) -> list[tuple[int, Moe]]:
        return [
            (layer.index, layer.feed_forward) for layer in self.decoder.layers if isinstance(layer.feed_forward, Moe)
        ]

    @property
    def _allocated(self) -> RecordedPasses:
        assert self._passes, "allocate comes first"
        return self._passes
