"""Finds and loads transformers' module for a checkpoint. Only safetensors are read, and remote code only on request."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from treadle_engine.models.config import Config
from treadle_engine.models.families.alibi import refuse_mpt_variants
from treadle_engine.options import EngineOptions
from treadle_engine.progress import ProgressBar
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.dtypes import overflows_float16, refuse_float16
from treadle_engine.weights.safetensors.published import IGNORED_SUFFIXES
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_engine.weights.source import FLOATS
from treadle_types.errors import ModelError, TreadleError

log = logging.getLogger("treadle")

VISION_LANGUAGE, CAUSAL_LM = "AutoModelForImageTextToText", "AutoModelForCausalLM"
# Without these, a weight's codes would be taken for its values.
_QUANTIZATION_PART = re.compile(
    r"((weight|proj)_(global_)?scale(s|_inv|_2)?|weight_zero_point|\.(scales|qzeros|SCB|absmax))$"
)


class FallbackSource:
    """Loads a checkpoint's config, module and processor through transformers."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, reason: str) -> None:
        """Refuses what transformers cannot run either, before any weight is downloaded."""
        if checkpoint.gguf:
            raise ModelError(f"{reason}, and a GGUF file cannot run through transformers")
        self._checkpoint, self._trusted = checkpoint, options.trust_remote_code is True
        remote = checkpoint.config.get("auto_map")
        remote = remote if isinstance(remote, dict) else {}
        runs_own_code = remote and self._trusted
        if not runs_own_code and str(checkpoint.config.get("model_type")) not in transformers.CONFIG_MAPPING:
            if remote:
                raise ModelError(
                    f"{reason}, so {checkpoint.name} runs only by its own code; allow that with trust_remote_code=True"
                )
            raise ModelError(f"{reason}, and transformers {transformers.__version__} does not know it either")
        if checkpoint.config.get("model_type") == "mpt" and not runs_own_code:
            refuse_mpt_variants(config := Config(checkpoint.config))
            if config.section("attn_config").number("alibi_bias_max", 8) != 8:
                raise ModelError(f"{reason}, and transformers ignores its alibi_bias_max; pass trust_remote_code=True")
        self.config = self.load(transformers.AutoConfig)
        known = {
            VISION_LANGUAGE: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            CAUSAL_LM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        }
        kinds = [kind for kind in known if type(self.config) in known[kind] or (self._trusted and kind in remote)]
        if not kinds or self.config.is_encoder_decoder:
            raise ModelError(f"{reason}, and it is neither a causal nor a vision-language model of transformers")
        self._kind, self.has_vision = kinds[0], kinds[0] == VISION_LANGUAGE
        self._fp8_block = self._dequantize_fp8()

    def _dequantize_fp8(self) -> Sequence[int]:
        """Has FP8 weights loaded as floats, since transformers' FP8 kernels are code that it fetches from the hub.

        Returns the rows and columns that share a scale, if the weights are in such blocks.
        """
        for config in (self.config, self.config.get_text_config(decoder=True)):
            described = getattr(config, "quantization_config", None)
            if isinstance(described, dict) and described.get("quant_method") == "fp8":
                if not transformers.utils.is_accelerate_available():
                    raise ModelError(
                        f"transformers needs accelerate to load the FP8 weights of {self._checkpoint.name}: "
                        "pip install 'treadle[fallback]'"
                    )
                config.quantization_config = described | {"dequantize": True}
                return described.get("weight_block_size") or ()
        return ()

    def load(self, loader: Any, **options: Any) -> Any:
        """Calls `loader.from_pretrained`, and turns its errors into `ModelError`."""
        checkpoint = self._checkpoint
        # By name, transformers fetches a hub model's code too. Its folder is named after the commit.
        where = str(checkpoint.folder)
        if checkpoint.on_hub and self._trusted:
            where, options["revision"] = checkpoint.name, checkpoint.folder.name
        try:
            with _quiet():
                return loader.from_pretrained(where, trust_remote_code=self._trusted, **options)
        except TreadleError:
            raise
        except Exception as error:  # transformers raises errors of every type
            cause = one_line(error)
            if "torchvision" in str(error).lower():
                cause = "torchvision is needed: pip install 'treadle[fallback]'"
            raise ModelError(f"transformers cannot load {checkpoint.name}: {cause}") from error

    def module(self, dtype: str, device: torch.device) -> Any:
        """Loads the weights, and refuses any that transformers would invent or misread."""
        overflows = overflows_float16(self._checkpoint)
        if overflows and dtype == "float16":
            raise refuse_float16(self._checkpoint)
        self._checkpoint.weight_files()
        options = {"config": self.config, "dtype": dtype, "use_safetensors": True, "output_loading_info": True}
        module, report = self.load(getattr(transformers, self._kind), ignore_mismatched_sizes=True, **options)
        if overflows and module.dtype == torch.float16:  # as stored
            del module
            return self.module("bfloat16", device)
        # transformers would fill these with random numbers.
        for name in sorted(report["missing_keys"]):
            raise ModelError(f"{self._checkpoint.name} lacks the weight {name}")
        for name, stored, wanted in sorted(report["mismatched_keys"]):
            raise ModelError(
                f"{name} of {self._checkpoint.name} has shape {list(stored)}, but its config says {list(wanted)}"
            )
        unused = sorted(report["unexpected_keys"])
        self._check_quantized_weights(module, set(unused))
        if unused:
            log.warning(
                "transformers leaves %d weights of %s unused, such as %s", len(unused), self._checkpoint.name, unused[0]
            )
        if not module.can_generate():
            raise ModelError(f"{type(module).__name__}, the module of {self._checkpoint.name}, cannot generate text")
        module.generation_config = transformers.GenerationConfig()  # the engine does the sampling
        module = module.to(device).eval()
        for tensor in chain(module.parameters(), module.buffers()):
            if tensor.is_cpu:  # transformers leaves it mapped, so it would change when its file is overwritten
                tensor.data = tensor.data.clone()
        return module

    def _check_quantized_weights(self, module: Any, unused: set[str]) -> None:
        """Refuses FP8 or integer weights that transformers has cast to floats without their scales."""
        name = self._checkpoint.name
        refusal = f"{name} is quantized in a way that transformers does not apply"
        stored = SafetensorsReader(name, self._checkpoint.weight_files()).stored
        # transformers renames tensors as it loads them, but keeps the last part. The rank tells a bias from a mask.
        floats = {(_leaf(key), value.ndim) for key, value in module.named_parameters() if value.is_floating_point()}
        coded = [
            key
            for key, (dtype, shape) in stored.items()
            if dtype not in (*FLOATS, "F64")
            and key not in unused
            and (dtype.startswith("F") or _leaf(key) == "weight" or (_leaf(key), len(shape)) in floats)
        ]
        if coded and not self._has_quantizer:
            raise ModelError(
                f"{refusal}: {coded[0]} is stored as {stored[coded[0]][0]}, "
                "and config.json has no quantization_config that it knows"
            )
        # transformers divides a matrix evenly among its scales, whatever the config says.
        for key in coded:
            sizes = zip(stored[key][1][-2:], self._fp8_block, strict=False)
            if any(size > block > 0 and size % block for size, block in sizes):
                raise ModelError(f"{refusal}: {key} ends in part of a block")
        layers = {key.rpartition(".")[0] for key in coded}
        for key in sorted(unused):
            if _QUANTIZATION_PART.search(key) or (
                key.rpartition(".")[0] in layers and not key.endswith(IGNORED_SUFFIXES)
            ):
                raise ModelError(f"{refusal}: it ignores {key}")

    @property
    def _has_quantizer(self) -> bool:
        """Asks the config, since a module that was dequantized on load keeps no sign of its quantizer."""
        configs = Config(self._checkpoint.config), Config(self._checkpoint.config).section("text_config")
        described = next(filter(None, (config.get("quantization_config") for config in configs)), None)
        with _quiet():
            return bool(described and AutoHfQuantizer.supports_quant_method(described))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' reports and swaps its progress bars for ours, so that nothing hides a one-line error."""
    their_logging: Any = transformers.utils.logging
    level = their_logging.get_verbosity()
    their_logging.set_verbosity_error()
    hook = their_logging.set_tqdm_hook(lambda _, arguments, options: ProgressBar(*arguments, **options))
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        their_logging.set_tqdm_hook(hook)
