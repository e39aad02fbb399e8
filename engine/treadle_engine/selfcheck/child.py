"""The self-check's process. It reads a `CheckJob`, and writes one JSON list a line:

["begin", case]                  what runs next, so that a crash or a hang can be named
["torch works"]
["error", case, error]           the error of what began last, as a share of its tolerance
["failed", outcome, cause]       the last message; so are the next two
["refused", error class, text]
["done"]
"""

import json
import pickle
import resource
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from treadle_engine.backends.select import choose_platform, select_backend
from treadle_engine.models.config import Unsupported
from treadle_engine.platforms import Platform
from treadle_engine.platforms.diagnosis import compiler_problem
from treadle_engine.runtime.memory import is_out_of_memory
from treadle_engine.runtime.verdicts import CheckJob
from treadle_engine.selfcheck.comparing import ComparingBackend
from treadle_engine.selfcheck.models import run_model
from treadle_engine.selfcheck.standard import run_standard_cases
from treadle_engine.selfcheck.tolerances import PRODUCTS, relative_error
from treadle_types.errors import TreadleError
from treadle_types.system.children import take_stdout


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an expected result
    out = take_stdout()

    def send(*message: object) -> None:
        out.write(json.dumps(message).encode() + b"\n")
        out.flush()

    try:
        _run(pickle.load(sys.stdin.buffer), send)
    except Unsupported:  # transformers' own module will run the model
        send("done")
    except Exception as error:
        if is_out_of_memory(error.__cause__ or error):
            send("failed", "out of memory", "too little free memory")
        elif isinstance(error, TreadleError):
            send("refused", type(error).__name__, str(error))
        else:
            send("failed", "crashed", f"{type(error).__name__}: {' '.join(str(error).split()):.400}")


def _run(job: CheckJob, send: Callable[..., None]) -> None:
    options = job.options
    platform = choose_platform(options.backend, options.device)
    compiles = job.kernels and platform.backend == "triton" and not platform.interpreted
    problem = compiler_problem() if compiles else None
    torch.manual_seed(0)
    send("begin", case := "torch's own product")
    send("error", case, error := _torch_error(platform))
    if error <= 1:  # even with no compiler, this decides between the reference backend and the CPU
        send("torch works")
    if problem:
        send("failed", "no compiler", problem)
        return
    if job.kernels and error <= 1:
        ops = ComparingBackend(select_backend(options.backend, options.device), platform, send)
        if job.checkpoint:
            run_model(ops, job.checkpoint, replace(options, deterministic=False))
        else:
            run_standard_cases(ops, options)
    send("done")


def _torch_error(platform: Platform) -> float:
    """The reference backend runs on the device too, so torch's ops there are first held to the CPU's."""
    x, weight = torch.randn(64, 256), torch.randn(256, 128) / 16
    actual = (x.to(platform.device) @ weight.to(platform.device)).softmax(-1).cpu()
    return relative_error(actual, (x @ weight).softmax(-1), PRODUCTS[torch.bfloat16])
