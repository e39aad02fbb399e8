"""One ONNX network on the CPU."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.document.ppocr.onnx.weights import without_negligible_weights
from treadle_multimodal.document.ppocr.settings import NETWORK_FILE
from treadle_types.errors import ModelError

MAX_THREADS = 16  # the networks are too small to gain from more


def thread_count() -> int:
    """TREADLE_THREADS, or one for each CPU that this process may use."""
    if chosen := os.environ.get("TREADLE_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ModelError(f"TREADLE_THREADS must be a number from 1 to 1024, not {chosen!r}")
        return min(int(chosen), MAX_THREADS)
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS)


class OnnxNetwork:
    """A network with one input and one output. It may be run from several threads at once."""

    def __init__(self, folder: Path, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when first imported
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the engine needs the same cores
        options.enable_mem_pattern = False  # it keeps memory for each shape, and nearly every input has its own
        # A run reuses its buffers, which spares page faults, and then gives them back.
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._run_options.log_severity_level = 4
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        self.path = folder / NETWORK_FILE
        try:
            weights = without_negligible_weights(self.path.read_bytes())
            self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
            self._input = self._session.get_inputs()[0].name
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise ModelError(f"cannot load {self.path}: {' '.join(str(error).split())[:200]}") from error

    def __call__(self, tensor: NDArray[np.float32]) -> NDArray[np.float32]:
        try:
            output: NDArray[np.float32] = self._session.run(None, {self._input: tensor}, self._run_options)[0]
        except Exception as error:
            raise ModelError(f"cannot run {self.path}: {' '.join(str(error).split())[:200]}") from error
        return output
