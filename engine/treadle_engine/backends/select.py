"""Chooses the backend for a device."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine.backends.base import Backend

log = logging.getLogger("treadle")


def select_backend(name: str = "auto", device: str = "auto") -> Backend:
    """`device="auto"` is the CPU, the only device that has kernels of its own."""
    import torch

    if name == "triton":
        raise ModelError("backend 'triton' is not part of this release; use 'native' or 'reference'")
    if name not in ("auto", "native", "reference"):
        raise ModelError(f"backend must be 'auto', 'native' or 'reference', not {name!r}")
    try:
        place = torch.zeros(1, device="cpu" if device == "auto" else device).device
    except Exception as error:  # torch raises a different type for each kind of device
        raise ModelError(f"device {device!r} cannot be used: {str(error).splitlines()[0][:200]}") from error
    if place.type == "cpu" and name != "reference":
        from treadle_engine.backends.native import NativeBackend

        return NativeBackend()
    if name == "native":
        raise ModelError(f"backend 'native' runs on the CPU, not on {device!r}")
    if name == "auto":
        log.warning("%s has no kernels of its own, so it runs the slow reference backend", place)
    from treadle_engine.backends.reference import ReferenceBackend

    return ReferenceBackend(place)


def describe() -> dict[str, Any]:
    """What a model loaded with default options runs on."""
    from treadle_engine.backends import cpu

    return {
        "device": "cpu",
        "backend": "native",
        "isa": cpu.choose_isa(),
        "isas": cpu.runnable_isas(),
        "threads": cpu.thread_count(),
    }
