"""Compares a device's kernels with the reference backend, in a child process of `runtime/device_check.py`.

The ranks of a split model run `collectives.py` themselves.
"""
