"""Loads a model with its KV cache and its proposer for speculative decoding, and frees them."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace
from os import fspath
from typing import TYPE_CHECKING, cast

from treadle_engine import platforms
from treadle_engine.backends.select import choose_platform
from treadle_engine.generation.encoder_decoder.json_tokens import spell_missing_characters
from treadle_engine.generation.speculation.draft_head import HeadProposer
from treadle_engine.generation.speculation.draft_model import DraftModelProposer
from treadle_engine.generation.speculation.eagle import EagleProposer
from treadle_engine.generation.speculation.lookup import NgramProposer
from treadle_engine.generation.speculation.speculator import Proposer, Speculator
from treadle_engine.generation.tokens.grammar_threads import busy_threads
from treadle_engine.generation.validation import RequestLimits
from treadle_engine.options import DefaultCount, EngineOptions
from treadle_engine.runtime import memory
from treadle_engine.runtime.cache_layout import IDLE_SLOTS, CacheLayout
from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.pages import PagePool, SlotPool
from treadle_engine.scheduling.recurrent_state import RecurrentStateCache
from treadle_engine.scheduling.scheduler import Scheduler
from treadle_engine.scheduling.sliding_window import SlidingWindowCache
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from torch import device

    from treadle_engine.models.encoder_decoder.model import EncoderDecoderModel
    from treadle_engine.models.model import Model
    from treadle_engine.parallel.ranks import RankClient

DRAFT_CACHE_BYTES = 512 << 20


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model that is ready to run, with its cache and the limits that its memory sets."""

    model: Model
    cache: CacheManager
    limits: RequestLimits
    step_tokens: int
    max_sequences: int
    speculator: Speculator | None = None
    fallback: bool = False  # transformers' own module runs the model
    ranks: RankClient | None = None  # the processes of a split model


def with_platform_defaults(options: EngineOptions) -> EngineOptions:
    platform = choose_platform(options.backend, options.device)
    step_tokens, max_sequences = options.step_tokens, options.max_sequences
    return replace(
        options,
        step_tokens=DefaultCount(platform.step_tokens) if isinstance(step_tokens, DefaultCount) else step_tokens,
        max_sequences=DefaultCount(platform.max_sequences)
        if isinstance(max_sequences, DefaultCount)
        else max_sequences,
    )


def load(checkpoint: Checkpoint, tokenizer: Tokenizer | None, options: EngineOptions) -> LoadedModel:
    """Load a model natively, split across processes, or through transformers if its family is unsupported."""
    from treadle_engine.models.config import Config, Unsupported
    from treadle_engine.models.eagle.model import ModelWithEagle
    from treadle_engine.models.eagle.spec import find_eagle_head
    from treadle_engine.models.encoder_decoder.families import encoder_decoder_spec
    from treadle_engine.models.encoder_decoder.model import EncoderDecoderModel
    from treadle_engine.models.model import Model

    if spec := encoder_decoder_spec(Config(checkpoint.config)):
        return _allocate_encoder_decoder(EncoderDecoderModel(checkpoint, spec, options), tokenizer, options)
    if options.fallback:
        return _load_fallback(checkpoint, tokenizer, options, "fallback=True was given")
    head = find_eagle_head(options)
    if options.tensor_parallel * options.pipeline_parallel > 1:
        return _load_split(checkpoint, tokenizer, options)
    try:
        model = ModelWithEagle(checkpoint, head, options) if head else Model(checkpoint, options)
    except Unsupported as reason:
        return _load_fallback(checkpoint, tokenizer, options, str(reason))
    return _allocate(model, checkpoint, tokenizer, options)


def _load_split(checkpoint: Checkpoint, tokenizer: Tokenizer | None, options: EngineOptions) -> LoadedModel:
    from treadle_engine.parallel.model import ShardedModel

    model = ShardedModel(checkpoint, options)
    try:
        return replace(_allocate(cast("Model", model), checkpoint, tokenizer, options), ranks=model.ranks)
    except BaseException:
        model.ranks.close()
        raise


def _allocate(model: Model, checkpoint: Checkpoint, tokenizer: Tokenizer | None, options: EngineOptions) -> LoadedModel:
    from treadle_engine.models.config import Config
    from treadle_engine.models.families import decoder_spec

    proposer = _proposer(model, tokenizer, options)  # first, since the model's cache may take what memory is left
    layout = memory.fit(model, options)
    limits = RequestLimits(
        model.vocab_size,
        model.max_context,
        layout.longest,
        tokenizer is not None,
        model.has_encoder,
        model.width,
        model.embedding_width,
        model.bidirectional_media,
        options.step_tokens,
        model.short_context,
        decoder_spec(Config(checkpoint.config)).layer_inputs is not None,
    )
    speculator = Speculator(proposer, model, min(options.max_sequences, options.step_tokens)) if proposer else None
    return LoadedModel(
        model, _cache(model, layout, options), limits, options.step_tokens, options.max_sequences, speculator
    )


def _allocate_encoder_decoder(
    encoder_decoder: EncoderDecoderModel, tokenizer: Tokenizer | None, options: EngineOptions
) -> LoadedModel:
    model, options = cast("Model", encoder_decoder), replace(options, step_tokens=encoder_decoder.step_tokens)
    layout, proposer = memory.fit(model, options), _proposer(model, tokenizer, options)
    limits = RequestLimits(
        encoder_decoder.vocab_size,
        encoder_decoder.context,
        layout.longest,
        tokenizer is not None,
        has_encoder=False,
        decoder_start=encoder_decoder.start_tokens,
        byte_tokens=spell_missing_characters(tokenizer, encoder_decoder.vocab_size) if tokenizer else None,
    )
    speculator = (
        Speculator(proposer, model, min(options.max_sequences, encoder_decoder.step_tokens)) if proposer else None
    )
    return LoadedModel(
        model, _cache(model, layout, options), limits, encoder_decoder.step_tokens, options.max_sequences, speculator
    )


def unload(torch_device: device) -> None:
    gc.collect()  # so that a reference cycle does not keep gigabytes for later
    platforms.find(str(torch_device)).release_memory()


def _load_fallback(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, options: EngineOptions, reason: str
) -> LoadedModel:
    """Load through transformers, whose caches hold one sequence each and can be neither shared nor rolled back."""
    from treadle_engine.models.fallback.model import MAX_SEQUENCES, FallbackModel

    if options.draft_model is not None or options.speculation not in ("auto", "off"):
        name = "speculation" if options.draft_model is None else "draft_model"
        raise ModelError(f"{name} does not apply to {checkpoint.name}, which runs through transformers: {reason}")
    model = FallbackModel(checkpoint, options, reason, busy_threads)
    context = model.max_context
    limits = RequestLimits(model.vocab_size, context, context, tokenizer is not None, model.has_encoder)
    cache = CacheManager(model.pool, reuses=False)
    return LoadedModel(
        cast("Model", model), cache, limits, context, min(options.max_sequences, MAX_SEQUENCES), None, True
    )


def _cache(model: Model, layout: CacheLayout, options: EngineOptions) -> CacheManager:
    windows = states = None
    if layout.window_pages is not None:
        windows = SlidingWindowCache(
            PagePool(layout.window_pages, layout.idle_limit), model.window, options.step_tokens
        )
    if layout.slots:
        idle_slots = layout.idle_limit and max(IDLE_SLOTS, layout.idle_limit * model.page_bytes // model.state_bytes)
        states = RecurrentStateCache(SlotPool(layout.slots, idle_slots))
    return CacheManager(PagePool(layout.pages, layout.idle_limit), windows, states, model.short_context)


def _proposer(target: Model, tokenizer: Tokenizer | None, options: EngineOptions) -> Proposer | None:
    """Choose the proposer. "auto" uses n-grams, unless that would disable overlap or need state snapshots."""
    from treadle_engine.models.eagle.model import ModelWithEagle

    if isinstance(target, ModelWithEagle):
        return EagleProposer(target)
    if options.draft_model is not None:
        return _draft_model(fspath(options.draft_model), target, tokenizer, options)
    if options.speculation == "head":
        return HeadProposer(target)
    is_free = not (target.backend.overlaps or target.state_bytes)
    return NgramProposer() if options.speculation == "lookup" or (options.speculation == "auto" and is_free) else None


def _draft_model(name: str, target: Model, tokenizer: Tokenizer | None, options: EngineOptions) -> DraftModelProposer:
    from treadle_engine.models.model import Model

    checkpoint = Checkpoint.open(name)
    if tokenizer and (draft_tokenizer := Tokenizer.load(checkpoint, options.trust_remote_code)):
        words, own_words = (source.raw.get_vocab(with_added_tokens=False) for source in (tokenizer, draft_tokenizer))
        if any(own_words.get(word) != token for word, token in words.items() if word not in tokenizer.added):
            raise ModelError(f"the draft model {name} has another tokenizer than the model")
    options = replace(options, max_context=None, kv_cache_size=DRAFT_CACHE_BYTES)
    model = Model(checkpoint, options)
    layout = memory.fit(model, options)
    longest = min(layout.longest, model.max_context)
    cache = _cache(model, layout, options)
    return DraftModelProposer(model, Scheduler(cache, options.step_tokens, options.max_sequences), longest, target)
