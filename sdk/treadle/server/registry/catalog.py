"""Finds the models that the operator named, without loading them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from treadle.cores.loading import check_options, kind_of, open_core
from treadle.server.settings import ServerSettings
from treadle.types.job import Core, ModelKind
from treadle_engine import estimate_weight_bytes, open_checked
from treadle_types.errors import ModelError
from treadle_types.load_options import LOAD_OPTIONS

# When a chat model is served, speech and pooling models get only these options.
SHARED_OPTIONS = {name for name, option in LOAD_OPTIONS.items() if option.scope == "all"}
CACHE_SHARE = 0.5  # the KV cache's limit, as a share of the budget that the weights leave


@dataclass(frozen=True, slots=True)
class ModelListing:
    """A model that can be loaded on demand."""

    kind: ModelKind
    load: Callable[[], Core]
    size: int = 0  # bytes of weights, estimated before any load
    options: Mapping[str, Any] = field(default_factory=dict)


def catalog(names: Iterable[str], options: Mapping[str, Any], settings: ServerSettings) -> dict[str, ModelListing]:
    """Find each model's checkpoint. Raises `ModelError` for a wrong name, or a model over the memory budget."""
    check_options(options)
    checkpoints = {name: open_checked(name, options) for name in names}
    kinds = {name: kind_of(checkpoint) for name, checkpoint in checkpoints.items()}
    # Cores are given bytes, and decode them where that can be killed.
    policy = replace(settings.media, files=False, private_hosts=frozenset(), isolated=True)
    listings = {}
    for name, checkpoint in checkpoints.items():
        is_secondary = kinds[name] != "chat" and "chat" in kinds.values()
        model_options = {key: value for key, value in options.items() if key in SHARED_OPTIONS or not is_secondary}
        size = 0
        if (budget := settings.memory_budget) is not None:
            if (size := estimate_weight_bytes(checkpoint, model_options)) >= budget:
                raise ModelError(f"{name} needs about {size >> 20:,} MiB, over --memory-budget ({budget >> 20:,} MiB)")
            if kinds[name] == "chat" and model_options.get("kv_cache_size", "auto") == "auto":
                model_options["kv_cache_size"] = int((budget - size) * CACHE_SHARE)
        listings[name] = ModelListing(
            kinds[name], partial(open_core, name, media_policy=policy, **model_options), size, model_options
        )
    return listings
