"""Gives freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed unless it is asked. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
