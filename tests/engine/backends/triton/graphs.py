"""A stand-in for `torch.cuda` with the rules of the real one, over the CPU and Triton's interpreter.

While a graph is captured nothing runs: launches and torch ops are noted with their arguments as they are at that
moment, and a replay repeats exactly those. Copying from the host or reading a result during a capture is an error.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from treadle_engine.backends.select import choose_platform
from treadle_engine.backends.triton.device import Device

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime, self.work = runtime, []

    def capture_begin(self, pool, capture_error_mode):
        self.runtime.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.runtime.capturing = None
        self.runtime.captures += 1

    def pool(self):
        return self

    def replay(self):
        self.runtime.replays += 1
        for work in self.work:
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        run = partial(op, *args, **kwargs or {})
        assert op is not aten._local_scalar_dense.default, "a capture waited for the device"
        if op.is_view or op.overloadpacket in (aten.empty, aten.lift_fresh, aten._unsafe_view):
            return run()
        if op._schema.is_mutable:
            self.work.append(run)
            return (kwargs or {}).get("out", args[0])
        shape = op(*(a.to("meta") if isinstance(a, torch.Tensor) else a for a in args), **kwargs or {})
        result = torch.empty_like(shape, device="cpu")
        self.work.append(lambda: result.copy_(run()))
        return result


class Runtime:
    def __init__(self):
        self.capturing = None
        self.captures = self.replays = self.waits = 0

    def CUDAGraph(self):
        return Graph(self)

    def Event(self):
        return self

    def Stream(self):
        return object()

    def stream(self, stream):
        return nullcontext()

    def synchronize(self, device=None):
        self.waits += 1

    def record(self):
        pass

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass


def with_graphs(monkeypatch):
    """The interpreter's platform, with graphs."""
    runtime, launch, upload = Runtime(), Device.launch, Device.upload

    def noted_launch(*arguments, **constants):
        if runtime.capturing is None:
            launch(*arguments, **constants)
        else:
            runtime.capturing.work.append(partial(launch, *arguments, **constants))

    def checked_upload(*arguments):
        assert runtime.capturing is None, "a capture froze data of the host's"
        return upload(*arguments)

    monkeypatch.setattr(Device, "launch", noted_launch)
    monkeypatch.setattr(Device, "upload", checked_upload)
    return replace(choose_platform("triton", "cpu"), graphs=True, runtime=runtime)
