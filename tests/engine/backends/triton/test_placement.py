"""On the CPU a tensor left on the host goes unnoticed. Here the device is torch's "meta", so it does not."""

from dataclasses import replace

import pytest
import torch

from tests.engine.models.test_families import CASES, TOKENS, load
from tests.engine.models.test_towers import KINDS, encoded
from tests.tiny import tiny_checkpoint
from tests.tiny_media import built
from treadle_engine.backends import select
from treadle_engine.backends.triton.device import Device
from treadle_engine.platforms import builtin
from treadle_engine.scheduling.plan import Chunk, StepPlan

FAMILIES = ["gemma4-small", "gemma4-moe", "gpt_oss", "deepseek_v3", "qwen3_next", "granite4", "phi4-long"]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    names = []

    def launch(self, kernel, grid, *arguments, **constants):
        names.append(kernel.fn.__name__)
        for name, value in [*zip(kernel.arg_names, arguments, strict=False), *constants.items()]:
            if isinstance(value, torch.Tensor):
                assert value.is_meta, f"{name} of {names[-1]} is on the host"
                assert value.ndim != 1 or value.is_contiguous(), f"{name} of {names[-1]} is strided"

    monkeypatch.setattr(
        select, "choose_platform", lambda *options: replace(builtin.nvidia(90), device="meta", graphs=False)
    )
    monkeypatch.setattr(Device, "launch", launch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(torch.Tensor, "__float__", lambda self: 0.5)  # Gemma 4 reads a scalar while it loads
    return names


@pytest.mark.parametrize("case", FAMILIES)
def test_a_decoder_hands_kernels_only_device_tensors(tmp_path, case, launches):
    family, config = CASES[case]
    tiny_checkpoint(tmp_path, family, **config)
    model = load(tmp_path, dtype="bfloat16", kv_dtype="fp8")
    model.forward(StepPlan([Chunk(TOKENS[:20], 0, [1, 0])], [(0, 1)]))
    assert (model.head([19]).dtype, model.hidden([19]).dtype) == (torch.float32, torch.bfloat16)
    assert "attend" in launches


@pytest.mark.parametrize("name", KINDS)
def test_so_does_a_tower_on_its_largest_item(name, tmp_path_factory, launches):
    model = load(built(name, tmp_path_factory.getbasetemp())[0], dtype="bfloat16")
    rows = encoded(model.encode, model.largest_media())[0]
    assert "attend" in launches
    model.forward(StepPlan([Chunk(TOKENS[:2], 0, [0])]), [([1], rows[:1])])
