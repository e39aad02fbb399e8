"""After a device error that the process cannot recover from, requests fail clearly and /health says so."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.sdk.server.serving import serving
from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle_engine.backends.triton.device import Device
from treadle_engine.platforms import builtin
from treadle_engine.runtime import faults, memory
from treadle_types.errors import ServerError

ILLEGAL = RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE_CUDA_DSA")
RESTART = "cannot be used until this process is restarted: CUDA error: an illegal memory access"


@pytest.fixture(autouse=True)
def no_earlier_fault(monkeypatch):
    monkeypatch.setattr(faults, "_faults", [])
    monkeypatch.setattr(faults, "_watched", {})


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_a_fault_fails_this_request_and_later_ones_and_running_out_of_memory_does_not(
    tmp_path, interpreter, monkeypatch
):
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    with LLM(tmp_path, backend="triton", device="cpu", kv_cache_size="1MiB") as llm, serving([]) as server:
        with monkeypatch.context() as patch, pytest.raises(ServerError, match="ran out of memory"):
            patch.setattr(Device, "launch", raising(torch.OutOfMemoryError("CUDA out of memory.")))
            llm.generate([5, 6], max_tokens=1)
        assert len(llm.generate([5, 6], max_tokens=1, ignore_eos=True).token_ids) == 1
        assert server.http.get("/health").status_code == 200

        with monkeypatch.context() as patch, pytest.raises(ServerError, match=RESTART):
            patch.setattr(Device, "launch", raising(ILLEGAL))
            llm.generate([5, 6], max_tokens=1)
        with pytest.raises(ServerError, match=RESTART):
            llm.generate([5, 6], max_tokens=1)
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "device_failed"})
    with pytest.raises(ServerError, match=RESTART):
        LLM(tmp_path, backend="triton", device="cpu")
    with LLM(tmp_path, device="cpu") as llm:
        assert len(llm.generate([5, 6], max_tokens=1, ignore_eos=True).token_ids) == 1


def test_after_an_unknown_error_the_device_is_asked():
    runtime, error = SimpleNamespace(synchronize=lambda device: None), RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    faults.watch(replace(builtin.nvidia(90), device="cuda:0", runtime=runtime))
    assert memory.explain(error, "step") is error
    runtime.synchronize = raising(RuntimeError("CUDA error: out of memory"))
    assert memory.explain(error, "step") is error
    assert faults.device_fault() is None
    runtime.synchronize = raising(ILLEGAL)
    assert isinstance(memory.explain(error, "media"), ServerError)
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in faults.device_fault()
