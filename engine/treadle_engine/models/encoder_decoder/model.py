"""A loaded encoder-decoder, which the generation engine steps as it does a decoder.

A sequence is its prompt, padded to whole pages, and then the decoder's tokens. The prompt is one bidirectional span, so
it comes in one chunk. Its pages hold the cross-attention keys and values, and the later ones the decoder's own. The
scheduler therefore batches, caches and preempts such a sequence like any other.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from treadle_engine.models.config import Config, checked_context
from treadle_engine.models.encoder_decoder.families import EncoderDecoderSpec
from treadle_engine.models.encoder_decoder.passes import DecoderPass, EncoderPass
from treadle_engine.models.encoder_decoder.stack import Stack
from treadle_engine.models.footprint import footprint
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.model import open_backend
from treadle_engine.models.passes import Embeddings
from treadle_engine.options import DefaultCount, EngineOptions
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError, RequestError

UNSUPPORTED_OPTIONS = {"tensor_parallel": 1, "pipeline_parallel": 1, "draft_model": None, "fallback": False}


class EncoderDecoderModel:
    """It has the methods of `Model` that a text model needs. The id `vocab_size` pads a prompt, at its start."""

    has_encoder = bidirectional_media = False  # these two are about media
    window = window_page_bytes = state_bytes = short_context = 0

    def __init__(self, checkpoint: Checkpoint, spec: EncoderDecoderSpec, options: EngineOptions) -> None:
        refused = [name for name, unset in UNSUPPORTED_OPTIONS.items() if getattr(options, name) != unset]
        for name in refused + ["speculation='head'"] * (options.speculation == "head"):
            raise ModelError(f"{name} does not apply to {checkpoint.name}, an encoder-decoder")
        self.start_tokens = _start_tokens(checkpoint, spec.vocabulary)
        shortest = len(self.start_tokens) + 1
        self.context = checked_context(options.max_context or spec.context, spec.max_context, shortest)
        self.longest_prompt = pages_for(self.context) * PAGE_TOKENS  # with its padding
        self.max_context = self.longest_prompt + self.context  # of a whole sequence
        self.step_tokens = options.step_tokens
        if isinstance(options.step_tokens, DefaultCount):
            self.step_tokens = max(options.step_tokens, self.longest_prompt + options.max_sequences)
        elif options.step_tokens < self.longest_prompt:
            raise ModelError(
                f"step_tokens must be at least {self.longest_prompt} for {checkpoint.name}, whose encoder reads a "
                "prompt in one step; raise it, or lower max_context"
            )
        self.vocab_size, self.width = spec.vocabulary, spec.decoder.layer.width
        self._name, self._options, self._logit_scale = checkpoint.name, options, spec.logit_scale
        self.backend = open_backend(options)
        loader = WeightLoader(checkpoint, self.backend, options.dtype, options.quantization)
        with loader.progress:
            self._load(loader, spec)
        loader.check_all_read()
        self.dtype, self.quantization = loader.dtype, loader.quantization
        self.page_bytes = sum(layer_cache.nbytes for layer_cache in self._new_caches(1))

    def _load(self, loader: WeightLoader, spec: EncoderDecoderSpec) -> None:
        root = "" if f"decoder.{spec.decoder.embedding_norm or spec.decoder.final_norm}.weight" in loader else "model."
        # Tied tables may be stored under any of their names, or under several.
        tables = [f"{root}{name}.weight" for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")]
        loader.skip(*tables, "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.")

        @cache
        def table(name: str) -> Tensor:
            return loader.table(name, self.vocab_size, self.width).to(self.backend.device)

        self._encoder = Stack(loader, f"{root}encoder", spec, spec.encoder, table(loader.first_of(tables[1], *tables)))
        in_encoder = len(loader.forms)
        self._decoder = Stack(loader, f"{root}decoder", spec, spec.decoder, table(loader.first_of(tables[2], *tables)))
        head, shape = loader.first_of("lm_head.weight", *tables), (self.vocab_size, self.width)
        if loader.number == "int8":  # rounding T5's head changes more answers than rounding all of its layers
            self._output = [(slice(0, shape[0]), loader.float_linear(head, shape))]
        else:
            self._output = loader.head(head, *shape)
        bias = loader.vector("final_logits_bias", 1, self.vocab_size) if "final_logits_bias" in loader else None
        self._logit_bias = bias if bias is not None and bias.any() else None
        encoding, decoding = (
            footprint(forms, (), 1) for forms in (loader.forms[:in_encoder], loader.forms[in_encoder:])
        )
        # `total` counts only the decoder, or the speculator would take the encoder for idle experts.
        self.weights = decoding._replace(
            stored_bytes=encoding.stored_bytes + decoding.stored_bytes, count_per_prompt_token=encoding.total
        )

    def allocate(self, pages: int, window_pages: int | None = None, slots: int = 0) -> None:
        """Allocates the caches and step buffers, replacing any before."""
        ops, sequences = self.backend, self._options.max_sequences
        try:
            self._caches = caches = self._new_caches(pages)
        except (OSError, RuntimeError, OverflowError) as error:
            size = pages * self.page_bytes >> 20
            raise ModelError(f"no room for {size} MiB of cache; lower kv_cache_size") from error
        self._prompt_lengths: dict[int, int] = {}  # by each prompt's first page, which only its copies share
        space = Workspace(ops, self.step_tokens)
        stream = space.get("stream", self.step_tokens, self.width)
        cross = list(zip(self._decoder.layers, caches, strict=True))
        self._encode = EncoderPass(space, stream, self._encoder, pages_for(self.step_tokens), self.dtype, cross)
        self._decode = DecoderPass(space, stream, self._decoder, caches, sequences * pages_for(self.context))
        self._stream_rows = np.zeros(self.step_tokens, np.int32)  # of each of the step's rows that the decoder had
        self._output_rows, self._logits = np.zeros(sequences, np.int32), ops.buffer(sequences, self.vocab_size, True)
        output_rows, zeros = torch.from_numpy(self._output_rows), torch.zeros(sequences, dtype=torch.int32)

        def head(rows: int) -> None:
            ops.embed(x := space.get("normalized", rows, self.width), stream, output_rows[:rows])
            for ids, matrix in self._output:
                ops.linear(self._logits[:rows, ids], x, matrix, scale=self._logit_scale)
            if self._logit_bias is not None:
                ops.embed(self._logits[:rows], self._logit_bias, zeros[:rows], accumulate=True)

        self._head = ops.record(head, sequences)

    def forward(self, plan: StepPlan, embeddings: Embeddings = ()) -> None:
        """Encodes the plan's new prompts together, and then runs its other rows through the decoder."""
        for source, target in plan.copies:
            for layer_cache in self._caches:
                layer_cache[target] = layer_cache[source]
        new_prompts, chunks, prompts, end = [], [], [], 0
        rows: list[int] = []
        for chunk in plan.chunks:
            if chunk.start == 0:
                ids = [token for token in chunk.tokens[: chunk.spans[0][1]] if token != self.vocab_size]
                new_prompts.append(Chunk(ids, 0, chunk.pages, spans=[(0, len(ids))]))
                self._prompt_lengths[chunk.pages[0]] = len(ids)
            length = self._prompt_lengths[chunk.pages[0]]
            pages, end = pages_for(length), end + len(chunk.tokens)
            start = chunk.start - pages * PAGE_TOKENS
            if tokens := chunk.tokens[max(0, -start) :]:
                chunks.append(Chunk(tokens, max(0, start), chunk.pages[pages:]))
                prompts.append((length, chunk.pages[:pages]))
                rows += range(end - len(tokens), end)
        if new_prompts:
            self._encode(new_prompts)
        if chunks:
            self._stream_rows[rows] = range(len(rows))
            self._decode(chunks, prompts)

    def head(self, rows: Sequence[int]) -> Tensor:
        """The logits [len(rows), vocabulary] of these rows of the last forward pass, valid until the next call."""
        self._output_rows[: len(rows)] = self._stream_rows[list(rows)]
        self._head(len(rows))
        return self._logits[: len(rows)]

    def adapter(self, name: str) -> int:
        raise RequestError(f"adapter does not apply to {self._name}, an encoder-decoder")

    def largest_media(self) -> None:
        return None

    def expert_tokens(self) -> list[tuple[int, int, int, int]]:
        return []

    def _new_caches(self, pages: int) -> list[Tensor]:
        dtype = self.dtype if self._options.kv_dtype == "auto" else self._options.kv_dtype
        return [self.backend.kv_cache(pages, self._decoder.heads, dtype) for _ in self._decoder.layers]


def _start_tokens(checkpoint: Checkpoint, vocabulary: int) -> tuple[int, ...]:
    """The tokens that the decoder reads before it writes: the start token, and any that must follow it."""
    config, generation = checkpoint.config, checkpoint.json("generation_config.json")
    default = config.get("pad_token_id", 0) if config.get("model_type") == "t5" else 2
    start = Config(generation).get("decoder_start_token_id", Config(config).get("decoder_start_token_id", default))
    forced = (generation or config).get("forced_bos_token_id")
    tokens = (start,) if forced is None else (start, forced)
    if not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        raise ModelError(f"decoder_start_token_id and forced_bos_token_id of {checkpoint.name} must be token ids")
    return tokens
