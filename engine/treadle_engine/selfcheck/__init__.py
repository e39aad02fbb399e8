"""Compares a device's kernels with the reference backend. It runs in a child process of `runtime/device_check.py`."""
