"""The platforms that Treadle knows. A finder takes a torch device name or "auto", and gives None if it is absent."""

import importlib
import os
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch

from treadle_engine.platforms.base import KIB, Platform

CPU = Platform(name="cpu", device="cpu", backend="native")
OLDEST_CAPABILITY = 70  # that has tensor cores
NVIDIA_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163}  # those that are not listed have 99
NVIDIA_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 110), 227)
FP4_CAPABILITIES, LATER_FP4_CAPABILITIES = (100, 103, 120), (110, 121)  # Triton 3.6 fails on the later ones' FP4
LATER_FP4_TRITON = (3, 9)
AMD_FAMILIES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # those with matrix units
_GPU = Platform(name="", device="", backend="triton", bfloat16=True, step_tokens=2048, max_sequences=256)
# The port allows a program 96 KiB for all of its tensors, and not only for those that it loads.
ASCEND = replace(_GPU, name="ascend", processors=20, shared_memory=48 * KIB)
LARGE_CARD_BYTES, LARGE_STEP_TOKENS = 64 << 30, 8192  # such a card has room for the buffers of longer steps


def nvidia(capability: int) -> Platform:
    """The capabilities of an NVIDIA card, by compute capability (90 for sm_90)."""
    shared = NVIDIA_SHARED_KIB.get(capability, 99)
    platform = replace(
        _GPU,
        name="cuda",
        architecture=f"sm_{capability}",
        fp8="e4m3fn" if capability >= 89 else None,
        fp4=capability in FP4_CAPABILITIES or (capability in LATER_FP4_CAPABILITIES and _triton() >= LATER_FP4_TRITON),
        converts_e5m2=True,
        graphs=True,
        shared_memory=shared * KIB,
        stages=4,
        subnormals=True,
        fast_integers=shared == 99,  # the desktop and workstation designs
    )
    if capability < 80:  # Triton no longer uses their tensor cores, and they have no asynchronous loads
        platform = replace(platform, matrix_units=False, converts_e5m2=False, stages=1)
        platform = replace(platform, bfloat16=False, lacks_bfloat16=True)
    return platform if capability >= OLDEST_CAPABILITY else _too_old(platform)


def amd(architecture: str) -> Platform:
    """The capabilities of an AMD card, by architecture (such as "gfx942")."""
    platform = replace(_GPU, name="rocm", architecture=architecture, converts_e5m2=True, graphs=True, subnormals=True)
    if architecture.startswith("gfx94"):
        return replace(platform, fp8="e4m3fnuz")
    if architecture.startswith(("gfx95", "gfx12")):
        return replace(platform, fp8="e4m3fn", shared_memory=(160 if architecture.startswith("gfx95") else 64) * KIB)
    return platform if architecture.startswith(AMD_FAMILIES) else _too_old(platform)


def find_cuda(device: str) -> Platform | None:
    """ROCm's build of torch also calls its devices "cuda"."""
    if (index := _index(device, "cuda")) is None:
        return None
    card = torch.cuda.get_device_properties(index)
    platform = amd(card.gcnArchName.split(":")[0]) if torch.version.hip else nvidia(10 * card.major + card.minor)
    if platform.backend == "triton" and not card.is_integrated and card.total_memory >= LARGE_CARD_BYTES:
        platform = replace(platform, step_tokens=LARGE_STEP_TOKENS)
    return replace(
        _on_device(platform, "cuda", index, card),
        processors=card.multi_processor_count,
        unified_memory=bool(card.is_integrated),
    )


def find_xpu(device: str) -> Platform | None:
    if (index := _index(device, "xpu")) is None:
        return None
    card = torch.xpu.get_device_properties(index)
    return replace(
        _on_device(_GPU, "xpu", index, card),
        name="xpu",
        processors=card.gpu_subslice_count,
        shared_memory=getattr(card, "local_mem_size", 64 * KIB),  # older versions of torch lack these two
        unified_memory=getattr(card, "is_integrated_gpu", False),
    )


def find_ascend(device: str) -> Platform | None:
    if device.partition(":")[0] not in ("auto", "npu") or not find_spec("torch_npu"):
        return None
    importlib.import_module("torch_npu")  # adds `torch.npu`
    if (index := _index(device, "npu")) is None:
        return None
    os.environ.setdefault("TRITON_ALL_BLOCKS_PARALLEL", "1")  # without it a grid has at most 65,535 programs
    card = vars(torch)["npu"].get_device_properties(index)
    cores = getattr(card, "cube_core_num", ASCEND.processors)
    return replace(_on_device(ASCEND, "npu", index, card), processors=cores)


def other(device: str) -> Platform:
    """Any device that torch has, for the reference backend."""
    kind = device.partition(":")[0]
    if kind == "xla":
        importlib.import_module("torch_xla")
    place = torch.zeros(1, device=device).device
    if place.type == "cpu":
        return CPU
    return Platform(name=kind, device=str(place), runtime=getattr(torch, kind, None), unified_memory=kind == "mps")


def _index(device: str, kind: str) -> int | None:
    """Which of this kind's devices is meant, if it is there."""
    named, _, number = device.partition(":")
    runtime = getattr(torch, kind)
    if named not in ("auto", kind) or not runtime.is_available():
        return None
    if not number:
        return int(runtime.current_device())
    return int(number) if number.isdecimal() and int(number) < runtime.device_count() else None


def _on_device(platform: Platform, kind: str, index: int, card: Any) -> Platform:
    platform = replace(platform, device=f"{kind}:{index}", card=card.name, runtime=getattr(torch, kind))
    if platform.backend == "triton" and not find_spec("triton"):
        return replace(platform, backend="reference", obstacle="Triton is not installed")
    return platform


def _triton() -> tuple[int, ...]:
    """Triton's major and minor version, without the time of importing it. Empty if no such package is installed."""
    try:
        return tuple(map(int, metadata.version("triton").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()


def _too_old(platform: Platform) -> Platform:
    obstacle = f"{platform.architecture} is too old for Triton"
    return Platform(name=platform.name, device="", architecture=platform.architecture, obstacle=obstacle)
