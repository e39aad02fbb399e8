"""How many pages the KV cache gets."""

import os
from collections.abc import Iterator
from pathlib import Path

from treadle_engine.options import EngineOptions, parse_size
from treadle_engine.pages import pages_for
from treadle_engine.plan import PAGE_TOKENS
from treadle_types.errors import ModelError, RequestError

AUTO_SHARE = 0.5  # of the memory that is available once the weights are loaded
IDLE_BYTES = 512 << 20
IDLE_TOKENS = 8192


def plan_pages(options: EngineOptions, page_bytes: int, max_context: int, device: str) -> tuple[int, int]:
    """The pages to allocate, and how many may lie idle in the prefix cache before fresh memory stops being touched."""
    if options.kv_cache_size != "auto":
        pages = parse_size("kv_cache_size", options.kv_cache_size) // page_bytes
        if pages < 1:
            raise RequestError(f"kv_cache_size={options.kv_cache_size!r} is less than one page of {page_bytes:,} bytes")
        return pages, pages
    idle_limit = max(IDLE_BYTES // page_bytes, IDLE_TOKENS // PAGE_TOKENS)
    usable = options.max_sequences * pages_for(max_context) + idle_limit
    pages = min(int(_available_on(device) * AUTO_SHARE) // page_bytes, usable)
    if pages < 1:
        raise ModelError("no memory is left for the KV cache; try quantization='int8', or set kv_cache_size")
    return pages, idle_limit


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: the least that the machine and its control groups leave."""
    machine = _figures(root / "proc/meminfo")
    if "MemAvailable:" not in machine:  # macOS, which keeps little memory free and gives much back on demand
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([machine["MemAvailable:"] * 1024, *_cgroup_headrooms(root)]))


def _available_on(device: str) -> int:
    if device == "cpu":
        return available_memory()
    import torch

    return torch.accelerator.get_memory_info(device)[0]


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
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):  # in a container only the top level is visible
            folder = root / "sys/fs/cgroup" / mount / level
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                yield int(limit) - int(usage) + _figures(folder / "memory.stat").get(cache, 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
