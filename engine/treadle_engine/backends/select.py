"""Chooses the device and its backend."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from treadle_engine import platforms
from treadle_engine.platforms import Platform
from treadle_types.errors import ModelError
from treadle_types.load_options import LOAD_OPTIONS

if TYPE_CHECKING:
    from treadle_engine.backends.base import Backend

log = logging.getLogger("treadle")
_substitute: ContextVar[Backend | None] = ContextVar("substitute", default=None)


def choose_platform(name: str = "auto", device: str = "auto") -> Platform:
    """Resolves the `backend` and `device` options to a platform, or raises `ModelError`."""
    LOAD_OPTIONS["backend"].check(name)
    platform = platforms.find("cpu" if (name, device) == ("native", "auto") else str(device))
    if name == "reference":
        return replace(platform, backend="reference")
    wanted = platform.backend if name == "auto" else name
    if wanted == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        if not find_spec("triton"):
            raise ModelError("backend 'triton' cannot run: Triton is not installed")
        platform = replace(platform, fp8="e4m3fn", converts_e5m2=True, bfloat16=False, fp4=False)
        return replace(platform, backend="triton", interpreted=True, graphs=False, processors=1)
    if wanted == platform.backend:
        return platform
    if wanted == "native":
        raise ModelError(f"backend 'native' runs on the CPU, not on {device!r}")
    if platform.device == "cpu":
        raise ModelError(
            "backend 'triton' needs a GPU (`treadle doctor` shows what was found); on the CPU it runs only for "
            "testing, under TRITON_INTERPRET=1"
        )
    raise ModelError(f"backend 'triton' cannot run on {platform.device}: {platform.obstacle}")


@contextmanager
def substitute_backend(backend: Backend) -> Iterator[None]:
    """Gives this backend to the models that the block loads, whatever their options."""
    token = _substitute.set(backend)
    try:
        yield
    finally:
        _substitute.reset(token)


def select_backend(name: str = "auto", device: str = "auto") -> Backend:
    """Creates the backend for the `backend` and `device` options, or raises `ModelError`."""
    if (substitute := _substitute.get()) is not None:
        return substitute
    platform = choose_platform(name, device)
    if platform.backend == "native":
        from treadle_engine.backends.native import NativeBackend

        return NativeBackend()
    if platform.backend == "triton":
        from treadle_engine.backends.triton.backend import TritonBackend

        return TritonBackend(platform)
    if name == "auto":
        log.warning("%s runs the slow reference backend, because %s", platform.device, platform.obstacle)
    from treadle_engine.backends.reference import ReferenceBackend

    return ReferenceBackend(platform.device)


def describe_platform(platform: Platform | None = None) -> dict[str, Any]:
    """What a model loaded with default options runs on."""
    from treadle_engine.backends import cpu

    platform = platform or choose_platform()
    found: dict[str, Any] = {"device": platform.device, "backend": platform.backend}
    if platform.device != "cpu":
        shown = ("card", "architecture", "fp8", "graphs", "shared_memory", "unified_memory")
        found |= {name: getattr(platform, name) for name in shown}
    return found | {"isa": cpu.choose_isa(), "isas": cpu.runnable_isas(), "threads": cpu.thread_count()}
