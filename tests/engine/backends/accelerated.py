"""The Triton backend for tests that are written with CPU tensors: on the GPU if there is one, otherwise interpreted."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map

from treadle_engine.backends.base import Batch
from treadle_engine.backends.select import choose_platform

INDEX_ARGUMENTS = {"embed": 2, "rotary": 1, "encoder_attention": 4}  # these stay on the host, as a Batch does


def triton_backend(dtype="float32", **capabilities):
    pytest.importorskip("triton")
    from treadle_engine.backends.triton.backend import TritonBackend

    backend = TritonBackend(replace(choose_platform("triton"), **capabilities))
    backend.resolve_dtype(dtype, dtype)
    return backend if backend.device.type == "cpu" else CopyingBackend(backend)


class CopyingBackend:
    """Stands in for a backend on the CPU: copies each op's tensors to the device, and back when it is done."""

    device = torch.device("cpu")

    def __init__(self, backend):
        self._backend = backend

    def record(self, step, max_rows):
        return step

    def __getattr__(self, name):
        member = getattr(self._backend, name)
        if not callable(member):
            return member

        def call(*arguments, **keywords):
            storages = {}

            def move(value):
                if not isinstance(value, torch.Tensor) or not value.is_cpu:
                    return value
                whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
                if whole.data_ptr() not in storages:  # views of one tensor stay views of one
                    storages[whole.data_ptr()] = whole, whole.to(self._backend.device, copy=True)
                moved = storages[whole.data_ptr()][1]
                view = moved.new_empty(0, dtype=value.dtype)
                return view.set_(moved.untyped_storage(), value.storage_offset(), value.shape, value.stride())

            def carry(value):
                return tree_map(move, value, is_leaf=lambda part: isinstance(part, Batch))

            moved = [value if at == INDEX_ARGUMENTS.get(name) else carry(value) for at, value in enumerate(arguments)]
            result = member(*moved, **carry(keywords))
            for whole, there in storages.values():
                whole.copy_(there)
            return result.cpu() if isinstance(result, torch.Tensor) else result

        return call
