"""A loaded pooling model: a trunk and a head."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from treadle_engine.models.config import Config, checked_context
from treadle_engine.models.encoder_decoder.encoder_only import T5Encoder
from treadle_engine.models.encoder_decoder.families import t5
from treadle_engine.models.families import FAMILIES, decoder_spec
from treadle_engine.models.model import Model, open_backend
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.bert import Bert, BertSpec, bert_spec
from treadle_engine.pooling.decoder import DecoderTrunk
from treadle_engine.pooling.head import PoolingHead
from treadle_engine.pooling.modernbert import ModernBert, modernbert_spec
from treadle_engine.pooling.recipe import ENCODERS, LogitScore, Recipe
from treadle_engine.pooling.trunk import PoolingInput, Rows, Trunk
from treadle_engine.weights.checkpoint import WEIGHTS, Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError


class PoolingModel:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, options: EngineOptions) -> None:
        config = Config(checkpoint.config)
        _check_supported(config, recipe)
        loaders: dict[str, WeightLoader] = {}
        with ExitStack() as bars:

            def loader_of(folder: str) -> WeightLoader:
                if folder not in loaders:
                    part = checkpoint
                    if folder:
                        part = Checkpoint(f"{checkpoint.name}/{folder}", checkpoint.file(f"{folder}/{WEIGHTS}").parent)
                    loaders[folder] = WeightLoader(
                        part, self.backend, options.dtype, options.quantization, keep_float32=True
                    )
                    bars.enter_context(loaders[folder].progress)
                return loaders[folder]

            self.trunk: Trunk
            if config.get("model_type") in (*ENCODERS, "t5"):
                for name in ("kv_cache_size", "kv_dtype"):
                    if getattr(options, name) != "auto":
                        raise ModelError(f"{name} does not apply to {checkpoint.name}, an encoder with no KV cache")
                self.backend = open_backend(options)
                self.trunk = _encoder(config, recipe, options, partial(loader_of, ""))
                trunk_loader = loader_of("")
                self.quantization = trunk_loader.quantization
            else:
                decoder = decoder_spec(config)
                length = _length(decoder.max_context, recipe, options)
                if (decoder.logit_cap or decoder.logit_scale != 1) and LogitScore in map(type, recipe.stages):
                    raise ModelError("LogitScore is not supported on a model that scales or caps its logits")
                model = Model(checkpoint, options, head=False)
                self.backend, self.trunk = model.backend, DecoderTrunk(model, length, options)
                trunk_loader = model.decoder.parts.loader
                self.quantization = model.quantization if checkpoint.gguf else options.quantization
            self.head = PoolingHead(recipe, loader_of, self.trunk.width, options.max_sequences)
        modules = [loader for folder, loader in loaders.items() if folder]  # sentence-transformers' later ones
        self._weight_bytes = sum(loader.loaded_bytes for loader in (trunk_loader, *modules))

    @property
    def memory_bytes(self) -> int:
        """The weights, and as much of a decoder's caches as has been written."""
        return self._weight_bytes + (self.trunk.cache_bytes if isinstance(self.trunk, DecoderTrunk) else 0)

    def run(self, batch: Sequence[PoolingInput]) -> Generator[None, None, tuple[Tensor, list[Rows]]]:
        """Run a batch. Returns the trunk's states, which stay on the device, and each input's rows on the host."""
        states = yield from self.trunk.states(batch)
        return states, self.head(batch, states)


def _encoder(config: Config, recipe: Recipe, options: EngineOptions, loader: Callable[[], WeightLoader]) -> Trunk:
    """`loader` may download the weights, so it is called once the config has been checked."""
    if config.get("model_type") == "t5":
        stacks = t5(config)
        length = _length(stacks.max_context if options.max_context else stacks.context, recipe, options)
        return T5Encoder(loader(), stacks, length, options)
    spec = modernbert_spec(config) if config.get("model_type") == "modernbert" else bert_spec(config)
    length = _length(spec.max_context, recipe, options)
    if isinstance(spec, BertSpec):
        return Bert(loader(), spec, length, options.step_tokens)
    return ModernBert(loader(), spec, length, options)


def _check_supported(config: Config, recipe: Recipe) -> None:
    kind = str(config.get("model_type"))
    if kind == "t5":
        if recipe.token_head or LogitScore in map(type, recipe.stages):
            raise ModelError("T5's encoder can embed, but T5 is not supported for scoring")
        return
    if kind not in ENCODERS and kind not in FAMILIES:
        known = f"{', '.join(ENCODERS)}, t5 and the decoders that generate"
        raise ModelError(f"model type {kind!r:.60} is not supported for embedding or scoring; these are: {known}")
    if kind in ENCODERS and config.section("auto_map").get("AutoModel"):
        raise ModelError("an encoder that brings its own code (auto_map in config.json) is not supported")
    both_ways = config.flag("use_bidirectional_attention") or not config.flag("is_causal", True)
    if kind not in ENCODERS and both_ways:
        raise ModelError(f"a {kind} decoder with bidirectional attention is not supported")


def _length(positions: int, recipe: Recipe, options: EngineOptions) -> int:
    """The length that the checkpoint was tuned for, unless the caller chose one."""
    if options.max_context is None:
        return min(recipe.max_length or positions, positions)
    return checked_context(options.max_context, positions)
