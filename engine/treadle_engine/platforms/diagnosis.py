"""Explains why a GPU that the machine has is not used, or will not work."""

import os
import re
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from treadle_engine.platforms.base import Platform

VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x19e5": "Ascend"}
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceFacts:
    """What the machine, its driver and torch report about GPUs."""

    vendors: frozenset[str] = frozenset()  # of the cards on the bus
    driver: str = ""  # NVIDIA's version
    cuda: str = ""  # the version that torch was built for
    rocm: str = ""
    architectures: tuple[str, ...] = ()  # that torch has code for
    hidden_by: str = ""  # a variable that hides every card
    can_compile: bool = True  # see `compiler_problem`


def gather_device_facts(root: Path = Path("/")) -> DeviceFacts:
    """Collects the facts from the system's files under `root`, and from torch."""
    import torch

    cards = [
        card
        for card in root.glob("sys/bus/pci/devices/*")
        if (card / "class").read_text().startswith(("0x03", "0x12"))  # displays and accelerators
    ]
    with warnings.catch_warnings(action="ignore"):  # torch's own words for what is explained below
        architectures = tuple(torch.cuda.get_arch_list())
    return DeviceFacts(
        vendors=frozenset(VENDORS.get((card / "vendor").read_text().strip(), "") for card in cards) - {""},
        driver=_nvidia_driver(root),
        cuda=torch.version.cuda or "",
        rocm=torch.version.hip or "",
        architectures=architectures,
        hidden_by=next((name for name in HIDING if os.environ.get(name) in ("", "-1")), ""),
        can_compile=compiler_problem() is None,
    )


def compiler_problem() -> str | None:
    """Why Triton cannot build its launcher, which is C that includes Python's headers. None if it can."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return "Triton needs a C compiler; install gcc"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    command = [compiler, "-fsyntax-only", "-xc", "-", f"-I{sysconfig.get_path('include', scheme)}"]
    try:
        done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"Triton needs a C compiler, and {compiler} cannot be run: {error}"
    if done.returncode:
        return f"Triton needs Python's headers, and {compiler} cannot compile them; install python3-dev and libc6-dev"
    return None


def driver_version(platform: Platform) -> str:
    """Text that changes when the card's driver does, whether it is a module of its own or part of Linux."""
    if platform.name == "cuda":
        return _nvidia_driver(Path("/"))
    modules = (Path("/sys/module/amdgpu/version"), Path("/usr/local/Ascend/driver/version.info"))
    return " ".join([os.uname().release, *(file.read_text() for file in modules if os.access(file, os.R_OK))])


def device_problems(facts: DeviceFacts, chosen: Platform) -> list[str]:
    """A sentence for each problem found, with its remedy."""
    return list(_unused(facts) if chosen.device == "cpu" else _unfit(facts, chosen))


def _unused(facts: DeviceFacts) -> Iterator[str]:
    if facts.hidden_by and (facts.vendors or facts.driver):
        yield f"{facts.hidden_by} hides every card; unset it to use one."
    elif "NVIDIA" in facts.vendors or facts.driver:
        oldest = OLDEST_DRIVERS.get(int(facts.cuda.partition(".")[0] or 0), 0)
        if not facts.cuda:
            yield "There is an NVIDIA card, but this torch was built without CUDA; install a CUDA build of torch."
        elif not facts.driver:
            yield "There is an NVIDIA card, but no driver is loaded; install one, or give the container the card."
        elif int(facts.driver.partition(".")[0]) < oldest:
            yield (
                f"This torch was built for CUDA {facts.cuda}, which needs driver {oldest} or newer, and the driver is "
                f"{facts.driver}; update the driver, or install a torch built for an older CUDA."
            )
        else:
            yield (
                f"Driver {facts.driver} suits CUDA {facts.cuda}, but torch finds no card; restart if the driver was "
                "just updated, and start a container with --gpus all."
            )
    elif "AMD" in facts.vendors and not facts.rocm:
        yield "There is an AMD card, but this torch was built without ROCm; install a ROCm build of torch to use it."
    elif "AMD" in facts.vendors:
        yield "There is an AMD card, but torch cannot open it; it needs /dev/kfd and /dev/dri, and the render group."
    elif "Ascend" in facts.vendors:
        yield "There is an Ascend card, but torch does not see it; install CANN, torch_npu and triton-ascend."


def _unfit(facts: DeviceFacts, chosen: Platform) -> Iterator[str]:
    if facts.architectures and not any(_runs(code, chosen.architecture) for code in facts.architectures):
        yield (
            f"{chosen.card} is {chosen.architecture}, and this torch has code only for "
            f"{', '.join(facts.architectures)}; install a build of torch that lists {chosen.architecture}."
        )
    if chosen.backend == "reference":
        yield f"{chosen.card or chosen.device} runs the slow reference backend, because {chosen.obstacle}."
    elif not facts.can_compile:
        yield "Triton needs a C compiler and Python's headers; install gcc and python3-dev."


def _runs(code: str, architecture: str) -> bool:
    """NVIDIA's binaries run on later cards of their major version, and its PTX ("compute") on all later cards."""
    built, card = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code), re.fullmatch(r"sm_(\d+)", architecture)
    if not built or not card:
        return code == architecture
    low, capability = int(built[2]), int(card[1])
    if built[3] == "a":
        return low == capability
    return low <= capability and (low // 10 == capability // 10 or (built[1], built[3]) == ("compute", ""))


def _nvidia_driver(root: Path) -> str:
    text = ""
    if (loaded := root / "proc/driver/nvidia/version").exists():
        text = loaded.read_text()
    elif tool := shutil.which("nvidia-smi"):  # under WSL there is no kernel module
        query = [tool, "--query-gpu=driver_version", "--format=csv,noheader"]
        text = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return found[0] if (found := re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)) else ""
