"""Sizes the KV cache, and turns out-of-memory failures into errors that name a remedy."""

from __future__ import annotations

import errno
import os
import resource
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from treadle_engine import platforms
from treadle_engine.options import EngineOptions
from treadle_engine.runtime import faults
from treadle_engine.runtime.cache_layout import CacheLayout, lay_out
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_types.errors import MediaError, ModelError, RequestError, ServerError
from treadle_types.load_options import parse_size

if TYPE_CHECKING:
    from treadle_engine.backends.base import Backend
    from treadle_engine.models.model import Model

AUTO_SHARE = 0.5  # of the memory that is available once the weights are loaded
DEVICE_SHARE = 0.85  # the same for an accelerator's memory, after a trial step has taken its workspace
IDLE_BYTES = 512 << 20
IDLE_TOKENS = 8192

# The shell's flag, the limit that it sets, and the figure in /proc/self/status that counts against it.
ULIMITS = (("-v", resource.RLIMIT_AS, "VmSize:"), ("-d", resource.RLIMIT_DATA, "VmData:"))
OOM_MESSAGES = ("out of memory", "_ALLOC_FAILED", "can't allocate memory", "OUT_OF_DEVICE_MEMORY", "bad_alloc")
ULIMIT_MESSAGES = (
    "can't start new thread",
    "failed to map",
    "cannot map",
    "Cannot allocate",
    "temporarily unavailable",
)

Stage = Literal["loading", "step", "media"]
REMEDIES = {
    "loading": (
        ModelError,
        "loading the model; set quantization to 'int8' or 'int4', or lower kv_cache_size or step_tokens",
    ),
    "step": (ServerError, "in a step; lower kv_cache_size, step_tokens or max_sequences"),
    "media": (MediaError, "encoding a media item; lower its detail, or lower kv_cache_size"),
}


def fit(model: Model, options: EngineOptions) -> CacheLayout:
    """Size and allocate the model's caches. On an accelerator, also compile and capture its steps."""
    platform = platforms.find(str(model.backend.device))
    free = getattr(model, "free_memory", partial(free_memory, platform))  # a split model asks its ranks
    budget = 0
    if options.kv_cache_size == "auto" and platform.runtime and hasattr(model.backend, "warm_up"):
        platform.release_memory()
        model.allocate(1, 1 if model.window else None, 1)
        model.backend.warm_up(model.vocab_size)  # every graph, since each takes memory of the driver's
        if largest := model.largest_media():
            deque(model.encode(largest), maxlen=0)
        # torch's allocator still holds the trial's peak, so that is not counted as free.
        embeddings = parse_size("encoder_cache_size", options.encoder_cache_size) if largest else 0
        budget = int(free() * (AUTO_SHARE if platform.unified_memory else DEVICE_SHARE)) - embeddings
        platform.release_memory()
    elif options.kv_cache_size == "auto":
        budget = int(free() * AUTO_SHARE)
    pages, idle_limit = plan_pages(options, model.page_bytes, model.max_context, platform.device, budget)
    layout = lay_out(model, options, pages, idle_limit)
    model.allocate(layout.pages, layout.window_pages, layout.slots)
    warm_up(model.backend, model.vocab_size)
    return layout


def warm_up(backend: Backend, vocabulary: int = 0) -> None:
    """On an accelerator, compiles and captures the recorded steps, and sampling if there is a vocabulary."""
    if hasattr(backend, "warm_up") and platforms.find(str(backend.device)).runtime:
        backend.warm_up(vocabulary)


def plan_pages(
    options: EngineOptions, page_bytes: int, max_context: int, device: str, budget: int = 0
) -> tuple[int, int]:
    """Return the number of pages to allocate, and the pool's `idle_limit`. `budget` is in bytes."""
    if options.kv_cache_size != "auto":
        pages = parse_size("kv_cache_size", options.kv_cache_size) // page_bytes
        if pages < 1:
            raise RequestError(f"kv_cache_size={options.kv_cache_size!r} is less than one page of {page_bytes:,} bytes")
        return pages, pages
    idle_limit = max(IDLE_BYTES // page_bytes, IDLE_TOKENS // PAGE_TOKENS)
    max_pages = options.max_sequences * pages_for(max_context) + idle_limit
    pages = min(budget // page_bytes, max_pages)
    if pages < 1:
        raise ModelError("no memory is left for the KV cache; try quantization='int8', or set kv_cache_size")
    return pages, idle_limit if device == "cpu" else pages  # device memory is committed even if untouched


def free_memory(platform: platforms.Platform) -> int:
    """Return the device's free bytes. With unified memory ask the system: the driver counts page cache as used."""
    if platform.unified_memory or not hasattr(platform.runtime, "mem_get_info"):
        return available_memory()
    return int(platform.runtime.mem_get_info(platform.device)[0])


def is_out_of_memory(error: BaseException) -> bool:
    phrases = OOM_MESSAGES + (ULIMIT_MESSAGES if _ulimits() else ())
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError | ImportError | OSError) and any(phrase in str(error) for phrase in phrases))
    )


def _ulimits() -> list[str]:
    return [f"`ulimit {flag}`" for flag, limit, _ in ULIMITS if resource.getrlimit(limit)[0] != resource.RLIM_INFINITY]


def explain(error: BaseException, stage: Stage) -> BaseException:
    """Return an error that names a remedy if memory ran out or the device has failed, and otherwise `error` itself."""
    if is_out_of_memory(error):
        (kind, remedy), limits = REMEDIES[stage], _ulimits()
        return kind(f"the device ran out of memory {remedy}" + (f"; or raise {' and '.join(limits)}" if limits else ""))
    return ServerError(fault) if (fault := faults.detect(error)) else error


@contextmanager
def explain_memory_errors(stage: Stage) -> Iterator[None]:
    """Apply `explain` to whatever the block raises."""
    try:
        yield
    except (MemoryError, RuntimeError, ImportError, OSError) as error:
        if (better := explain(error, stage)) is error:
            raise
        raise better from error


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: the least that the machine, its control groups and `ulimit` leave."""
    machine = _read_fields(root / "proc/meminfo")
    if "MemAvailable:" not in machine:  # macOS, which keeps little memory free and gives much back on demand
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([machine["MemAvailable:"] * 1024, *_cgroup_headrooms(root), *_ulimit_headrooms(root)]))


def _ulimit_headrooms(root: Path) -> Iterator[int]:
    """Yield the bytes left under each `ulimit`. They count reserved memory too, such as the KV cache and stacks."""
    used = _read_fields(root / "proc/self/status")
    for _, limit, field in ULIMITS:
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            yield allowed - used.get(field, 0) * 1024


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit_file, usage_file, cache = "", "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            mount, limit_file, usage_file = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        cgroup = Path(group.lstrip("/"))
        for level in (cgroup, *cgroup.parents):  # in a container only the top level is visible
            folder = root / "sys/fs/cgroup" / mount / level
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                yield int(limit) - int(usage) + _read_fields(folder / "memory.stat").get(cache, 0)


def _read_fields(path: Path) -> dict[str, int]:
    lines = map(str.split, _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
