"""Tells an EAGLE-3 head from a draft model, and reads its config in each of the published layouts."""

from dataclasses import dataclass, replace
from os import fspath

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.dense import llama
from treadle_engine.models.rope import rope_kind
from treadle_engine.models.spec import DecoderSpec
from treadle_engine.options import EngineOptions
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
OTHER_HEADS = ("eagle", "medusa", "speculator", "dflash", "dspark")  # in the names of their architectures
# Switches for variants that are not built, each with the value that is.
FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "is_causal": True,
    "kv_lora_rank": None,
}


@dataclass(frozen=True, slots=True)
class EagleSpec:
    """The architecture of an EAGLE-3 head."""

    decoder: DecoderSpec  # the head's own layers
    depths: tuple[int, ...]  # it reads the model's hidden state after so many layers, in this order
    draft_vocabulary: int  # how many of the model's tokens it can draft
    norm_before_residual: bool  # the first layer's residual starts from the normalized state
    norm_before_fc: bool  # one norm over all of the model's states
    fc_norm: bool  # a norm for each of them
    norm_output: bool  # the next draft token starts from the normalized output


def find_eagle_head(options: EngineOptions) -> Checkpoint | None:
    """The checkpoint of `draft_model`, if it is an EAGLE-3 head. Raises `ModelError` for a head that cannot be used."""
    if options.draft_model is None:
        return None
    checkpoint = Checkpoint.open(fspath(options.draft_model))
    config = Config(checkpoint.config)
    kind = config.get("speculators_model_type", config.get("architectures"))
    if "eagle3" not in str(kind).lower():
        if config.get("speculators_model_type") or any(name in str(kind).lower() for name in OTHER_HEADS):
            raise ModelError(f"draft_model {checkpoint.name} is a head of the kind {kind!r:.60}; only EAGLE-3's run")
        if config.get("draft_vocab_size") is None:  # the authors call theirs a Llama
            return None
    for name in ("tensor_parallel", "pipeline_parallel"):
        if getattr(options, name) > 1:
            raise ModelError(f"{name} cannot be combined with an EAGLE-3 head as draft_model")
    return replace(checkpoint, allows_pickle=True)  # many heads are published in no other form


def eagle_spec(checkpoint: Checkpoint, target: DecoderSpec) -> EagleSpec:
    """Raises `ModelError` if the head does not fit `target`, and never `Unsupported`: a head has no fallback."""
    try:
        return _spec(Config(checkpoint.config), target)
    except ModelError as error:
        raise ModelError(f"the EAGLE-3 head {checkpoint.name} cannot be used: {error}") from error


def _spec(stored: Config, target: DecoderSpec) -> EagleSpec:
    layer, *settings = (stored.section(key) for key in ("transformer_layer_config", "eagle_config", "spec_config"))
    config = Config({key: value for part in (stored, layer, *settings) for key, value in part.values.items()})
    for key, built in FIXED.items():
        if config.get(key, built) != built:
            raise Unsupported(f"{key}={config.get(key)!r:.40} is not supported")
    if rope_kind(config) == "longrope":
        raise Unsupported("longrope is not supported")
    decoder = llama(config)
    if config.get("sliding_window") and (
        config.flag("use_sliding_window", config.get("model_type") == "mistral")
        or "sliding_attention" in str(config.get("layer_types"))
    ):
        decoder = with_mixers(decoder, window=config.size("sliding_window"))
    sizes = {
        "hidden size": (config.size("target_hidden_size", decoder.width), target.width),
        "vocabulary": (decoder.vocabulary, target.vocabulary),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found:
            raise ModelError(f"it was trained for a model whose {name} is {wanted}, and this one's is {found}")
    return EagleSpec(
        decoder,
        _depths(stored, settings, len(target.layers)),
        config.size("draft_vocab_size", target.vocabulary, maximum=target.vocabulary),
        *map(config.flag, ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")),
    )


def _depths(stored: Config, settings: list[Config], layers: int) -> tuple[int, ...]:
    """SpecForge's sections name the layers whose outputs are read, and speculators' own key those whose inputs are."""
    named = [(section, key, 1) for section in settings for key in (LAYER_IDS, "target_layer_ids")]
    listed = (
        [number + shift for number in section.numbers(key)]
        for section, key, shift in [*named, (stored, LAYER_IDS, 0)]
        if section.get(key)
    )
    depths = sorted(next(listed, [2, layers // 2, layers - 3]))
    if len(depths) > max(3, layers + 1) or not all(type(depth) is int and 0 <= depth <= layers for depth in depths):
        raise ModelError(f"it reads the states after {depths!s:.60} layers ({LAYER_IDS}), and the model has {layers}")
    return tuple(depths)
