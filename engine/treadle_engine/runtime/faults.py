"""Remembers a device error after which this process can no longer use its accelerators.

After an illegal access or a failed launch, CUDA and HIP fail every later call until the process is restarted.
"""

import logging
import threading

from treadle_engine.platforms.base import CAPTURING, Platform
from treadle_types.errors import ServerError

# The drivers' words for those errors. Any other is found by asking the device again.
FATAL_MESSAGES = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "unspecified launch failure",
    "uncorrectable ECC error",
    "launch timed out",
    "DEVICE_LOST",
)

_log = logging.getLogger("treadle.engine")
_lock = threading.Lock()
_watched: dict[str, Platform] = {}
_faults: list[str] = []


def watch(platform: Platform) -> None:
    """Has `detect` ask this device whether it still works."""
    if hasattr(platform.runtime, "synchronize"):
        _watched[platform.device] = platform


def device_fault() -> str | None:
    """Why this process can no longer use its accelerators, or None if it can. Safe on any thread."""
    return _faults[0] if _faults else None


def check_usable() -> None:
    """Raises `ServerError` after a fault."""
    if fault := device_fault():
        raise ServerError(fault)


def detect(error: BaseException) -> str | None:
    """The fault, if `error` shows one or follows from one."""
    if not isinstance(error, RuntimeError):  # which torch and Triton raise for all of a driver's errors
        return None
    if not _faults and (any(words in str(error) for words in FATAL_MESSAGES) or not _devices_answer()):
        with _lock:
            if not _faults:
                cause = str(error).strip().partition("\n")[0]
                _faults.append(f"the device failed, and cannot be used until this process is restarted: {cause:.120}")
                _log.error("%s", _faults[0], exc_info=error)
    return device_fault()


def _devices_answer() -> bool:
    for platform in list(_watched.values()):
        try:
            with CAPTURING:  # waiting for a device would spoil another thread's capture
                platform.runtime.synchronize(platform.device)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                return False
    return True
