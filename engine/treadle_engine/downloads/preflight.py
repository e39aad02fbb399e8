"""Refuses a hub model before its weights are downloaded, if its config and list of files show that it cannot load.

Needs are underestimated and room is overestimated, so that a model that would load is never refused.
"""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle_engine.downloads.estimates import converted_bytes, engine_options
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.recipe import is_pooling
from treadle_engine.progress import format_size
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.gguf.remote import LoadPlan
from treadle_engine.weights.safetensors.methods import described_method
from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine.models.spec import DecoderSpec

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def open_checked(name: str, keywords: Mapping[str, Any], on_this_machine: bool = True) -> Checkpoint:
    """`Checkpoint.open` for a model that is to be loaded with these keywords of `LLM`."""

    def plan() -> LoadPlan:
        options = engine_options(keywords)
        return LoadPlan(options, device_memory(options) if on_this_machine else None)

    checkpoint = Checkpoint.open(name, keywords.get("revision"), planner=plan)
    is_decoder = checkpoint.config.get("model_type") != "whisper" and not is_pooling(checkpoint)
    if is_decoder and (stored := sum(file.size for file in checkpoint.pending_weights())):
        _check_decoder(checkpoint, stored, plan())
    return checkpoint


def device_memory(options: EngineOptions) -> int | None:
    """None if it cannot be told, as for a model that is split between devices or machines."""
    from treadle_engine.backends.select import choose_platform

    if options.tensor_parallel * options.pipeline_parallel > 1:
        return None
    platform = choose_platform(options.backend, options.device)
    if platform.device == "cpu":
        return host_memory()
    if not platform.unified_memory and hasattr(platform.runtime, "mem_get_info"):
        with suppress(RuntimeError):  # the load says what is wrong with the device
            return int(platform.runtime.mem_get_info(platform.device)[1])
    return None


def host_memory() -> int | None:
    """All memory and swap that this process may use, whether or not it is free. None on macOS, whose swap grows."""
    try:
        swap = re.search(r"SwapTotal:\s*(\d+)", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    total, allowed = min(sizes) + (int(swap[1]) * 1024 if swap else 0), resource.getrlimit(resource.RLIMIT_AS)[0]
    return total if allowed == resource.RLIM_INFINITY else min(total, allowed)


def _check_decoder(checkpoint: Checkpoint, stored: int, plan: LoadPlan) -> None:
    """`stored` is the size of the weights' files."""
    from treadle_engine.models.config import Config
    from treadle_engine.models.encoder_decoder.families import encoder_decoder_spec

    if encoder_decoder_spec(Config(checkpoint.config)):  # the files may be in float32, with copies of tied tables
        plan.check_memory(checkpoint.name, stored // (16 if plan.options.quantization else 4), "")
        return
    spec, method = _supported_spec(checkpoint, options := plan.options)
    if spec is None:  # transformers keeps the stored type, or may halve it; and some weights may go unused
        plan.check_memory(checkpoint.name, stored // (2 if options.dtype == "auto" else 4), "")
        return
    count = _weight_count(spec)
    has_codes = stored < 2 * count  # for certain, whereas a description can be left over from other weights
    if method and has_codes and options.quantization:
        raise ModelError(f"{checkpoint.name} is already quantized ({method}); leave quantization unset")
    if method or has_codes:
        bits = 8 if method == "fp8" and stored >= count and not options.quantization else 4
        plan.check_memory(checkpoint.name, count * bits // 8, "")
        return
    plan.check_memory(checkpoint.name, count * plan.float_bits // 8, _quantization_that_fits(checkpoint, stored, plan))


def _quantization_that_fits(checkpoint: Checkpoint, stored: int, plan: LoadPlan) -> str:
    """The option to suggest for a checkpoint of floats, or ""."""
    weights = stored // (4 if "float32" in map(checkpoint.config.get, ("dtype", "torch_dtype")) else 2)
    for name in ("int8", "int4"):
        if plan.fits_well(size := converted_bytes(checkpoint, weights, name, plan.options)):
            return f"quantization={name!r} (about {format_size(size)})"
    return ""


def _supported_spec(checkpoint: Checkpoint, options: EngineOptions) -> tuple[DecoderSpec | None, str | None]:
    """The decoder and its quantization method, or neither if transformers runs it. Raises if nothing can."""
    from treadle_engine.models.config import Config, Unsupported
    from treadle_engine.models.families import decoder_spec

    reason = "fallback=True was given"
    if not options.fallback:
        try:
            spec = decoder_spec(Config(checkpoint.config))
            with _suggesting("Use the checkpoint that it was quantized from, with quantization='int4' or 'int8'"):
                return spec, described_method(checkpoint)
        except Unsupported as error:
            reason = str(error)
    from treadle_engine.models.fallback.loading import FallbackSource

    with _suggesting("Llama, Qwen3, Gemma 3 and Granite are among the families that load; docs/models.md lists all"):
        FallbackSource(checkpoint, options, reason)
    return None, None


@contextmanager
def _suggesting(choice: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{error}. {choice}") from error


def _weight_count(spec: DecoderSpec) -> int:
    """The weights of the head, the MLPs and plain attention, which every load keeps in memory."""
    from treadle_engine.models.spec import AttentionSpec

    rows = spec.vocabulary
    for layer in spec.layers:
        rows += layer.feed_forward_rows
        if isinstance(layer.mixer, AttentionSpec):
            rows += 2 * layer.mixer.heads.queries * layer.mixer.heads.size
    return rows * spec.width
