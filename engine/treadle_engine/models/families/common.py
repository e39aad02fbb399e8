"""Changes to a spec that many families make."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.spec import AttentionSpec, DecoderSpec

FULL = ("full_attention", "attention")


def with_mixers(spec: DecoderSpec, where: Sequence[bool] | None = None, **changes: Any) -> DecoderSpec:
    """Replaces `AttentionSpec` fields in every attention layer, or in those for which `where` is true."""
    layers = (
        replace(layer, mixer=replace(layer.mixer, **changes))
        if isinstance(layer.mixer, AttentionSpec) and (where is None or where[i])
        else layer
        for i, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def with_layers(spec: DecoderSpec, where: Sequence[bool] | None = None, **changes: Any) -> DecoderSpec:
    """Replaces `LayerSpec` fields in every layer, or in those for which `where` is true."""
    layers = (replace(layer, **changes) if where is None or where[i] else layer for i, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def layers_of_type(config: Config, by_default: Sequence[bool], *kinds: str) -> list[bool]:
    """For each layer, whether `layer_types` gives it one of `kinds`. `by_default` applies if the key is absent."""
    named = config.per_layer("layer_types", [kinds[0] if is_first_kind else FULL[0] for is_first_kind in by_default])
    if others := [kind for kind in named if kind not in kinds + FULL]:
        raise Unsupported(f"layers of the type {others[0]!r:.40} are not supported in this family")
    return [kind in kinds for kind in named]


def windowed(spec: DecoderSpec, config: Config, window: Any, by_default: Sequence[bool] | None = None) -> DecoderSpec:
    """Gives the sliding-attention layers a window, unless `window` is falsy or covers the whole context."""
    slides = layers_of_type(config, by_default or [True] * len(spec.layers), "sliding_attention")
    if not window:
        return spec
    size = config.size("sliding_window", window, maximum=1 << 30)
    return with_mixers(spec, slides, window=size) if size < spec.max_context else spec
