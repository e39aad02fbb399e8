"""Detection, capabilities, memory and the doctor's findings, with stand-ins for the devices."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from treadle.cli.commands import doctor
from treadle_engine import platforms
from treadle_engine.backends import reference
from treadle_engine.backends.select import choose_platform, describe_platform, select_backend
from treadle_engine.platforms import builtin, diagnosis
from treadle_engine.platforms.diagnosis import DeviceFacts
from treadle_engine.runtime import memory
from treadle_types.errors import MediaError, ModelError, ServerError


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A machine with no accelerator, to which `machine(kind, **properties)` adds two of a kind."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(builtin, "find_spec", lambda name: name == "triton" or name in sys.modules)
    for kind in ("cuda", "xpu"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda: False)

    def add(kind, **properties):
        runtime = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 2,
            current_device=lambda: 0,
            get_device_properties=lambda index: SimpleNamespace(name=f"card {index}", **properties),
            mem_get_info=lambda device: (1 << 20, 1 << 30),
            get_arch_list=lambda: ["sm_80", "sm_90"],
        )
        monkeypatch.setattr(torch, kind, runtime, raising=False)

    return add


def cuda(major, minor, integrated=False, architecture="", gib=24):
    return {"major": major, "minor": minor, "gcnArchName": architecture} | {
        "multi_processor_count": 100,
        "is_integrated": int(integrated),
        "total_memory": gib << 30,
    }


@pytest.mark.parametrize(("gib", "integrated", "tokens"), [(24, False, 2048), (79, False, 8192), (119, True, 2048)])
def test_a_large_card_takes_longer_steps(machine, gib, integrated, tokens):
    machine("cuda", **cuda(9, 0, integrated, gib=gib))
    assert choose_platform().step_tokens == tokens


def test_with_no_accelerator_the_cpu_runs_its_own_kernels():
    assert (describe_platform()["device"], describe_platform()["backend"]) == ("cpu", "native")
    with pytest.raises(ModelError, match="TRITON_INTERPRET=1"):
        choose_platform("triton", "cpu")
    with pytest.raises(ModelError, match="needs a GPU"):
        choose_platform("triton")


@pytest.mark.parametrize(
    ("capability", "fp8", "kib"),
    [((8, 0), None, 163), ((8, 9), "e4m3fn", 99), ((9, 0), "e4m3fn", 227), ((13, 0), "e4m3fn", 99)],
)
def test_nvidia(machine, capability, fp8, kib):
    machine("cuda", **cuda(*capability))
    found = choose_platform()
    assert (found.name, found.device, found.backend, found.graphs) == ("cuda", "cuda:0", "triton", True)
    assert (found.fp8, found.shared_memory, found.processors) == (fp8, kib * 1024, 100)
    assert choose_platform(device="cuda:1").card == "card 1"
    assert choose_platform("native").device == choose_platform(device="cpu").device == "cpu"


@pytest.mark.parametrize(
    ("architecture", "backend", "fp8"),
    [("gfx942:sramecc+:xnack-", "triton", "e4m3fnuz"), ("gfx950", "triton", "e4m3fn"), ("gfx906", "reference", None)],
)
def test_amd(machine, monkeypatch, architecture, backend, fp8):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    machine("cuda", **cuda(9, 4, architecture=architecture))
    assert (choose_platform().name, choose_platform().backend, choose_platform().fp8) == ("rocm", backend, fp8)


def test_intel(machine):
    machine("xpu", gpu_subslice_count=20, local_mem_size=128 << 10, is_integrated_gpu=True)
    found = choose_platform()
    assert (found.name, found.device, found.backend, found.graphs, found.fp8) == ("xpu", "xpu:0", "triton", False, None)
    assert (found.shared_memory, found.processors, found.unified_memory) == (128 << 10, 20, True)


def test_ascend(machine, monkeypatch):
    machine("npu", cube_core_num=24)
    assert choose_platform().device == "cpu"
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__spec__=ModuleSpec("torch_npu", None)))
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
    found = choose_platform()
    assert (found.name, found.device, found.backend, found.graphs, found.fp8) == (
        "ascend",
        "npu:0",
        "triton",
        False,
        None,
    )
    assert (found.processors, choose_platform(device="npu:1").device) == (24, "npu:1")


@pytest.mark.parametrize(("capability", "kib"), [((7, 0), 96), ((7, 5), 64)])
def test_volta_and_turing_run_the_kernels_in_float16(machine, capability, kib):
    machine("cuda", **cuda(*capability))
    found = choose_platform()
    assert (found.backend, found.graphs, found.shared_memory) == ("triton", True, kib * 1024)
    assert not any((found.matrix_units, found.bfloat16, found.fp8, found.converts_e5m2, found.fp4, found.fast_integers))


@pytest.mark.parametrize(("triton", "expected"), [("3.6.0", [100, 103, 120]), ("3.10.1", [100, 103, 110, 120, 121])])
def test_fp4_is_used_where_triton_compiles_it(monkeypatch, triton, expected):
    monkeypatch.setattr(builtin.metadata, "version", lambda name: triton)
    assert [capability for capability in range(70, 140) if builtin.nvidia(capability).fp4] == expected


def test_an_old_card_runs_the_reference_backend_with_a_notice(machine, monkeypatch, caplog):
    machine("cuda", **cuda(6, 1))
    monkeypatch.setattr(reference, "ReferenceBackend", lambda device: f"reference on {device}")
    assert select_backend() == "reference on cuda:0"
    assert "sm_61 is too old for Triton" in caplog.text
    with pytest.raises(ModelError, match="sm_61 is too old"):
        choose_platform("triton")
    with pytest.raises(ModelError, match="'native' runs on the CPU"):
        choose_platform("native", "cuda")


def test_a_card_with_no_triton(machine, monkeypatch):
    machine("cuda", **cuda(9, 0))
    monkeypatch.setattr(builtin, "find_spec", lambda name: None)
    assert (choose_platform().backend, choose_platform().obstacle) == ("reference", "Triton is not installed")


def test_any_other_torch_device_runs_the_reference_backend_with_a_notice(caplog):
    backend = select_backend(device="meta")
    assert (backend.name, backend.device.type) == ("reference", "meta")
    assert "slow reference backend" in caplog.text


@pytest.mark.parametrize("device", ["cuda:7", "npu", "xla", "gpu", ""])
def test_an_absent_device_is_one_line(device):
    with pytest.raises(ModelError, match=f"^device {device!r} cannot be used: [^\n]+$"):
        choose_platform(device=device)


def test_an_entry_point_adds_a_platform(tmp_path, monkeypatch, caplog):
    (tmp_path / "abacus.py").write_text(
        "from treadle_engine.platforms import Platform\n"
        "def find(device):\n"
        "    if device in ('auto', 'abacus'):\n"
        "        return Platform(name='abacus', device='meta', backend='triton')\n"
    )
    (folder := tmp_path / "abacus-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[treadle.platforms]\nbroken = absent:find\nabacus = abacus:find\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(platforms, "_entries", platforms._entries.__wrapped__)
    assert choose_platform().name == choose_platform(device="abacus").name == "abacus"
    assert choose_platform(device="cpu").backend == "native"
    assert "'broken' could not be loaded" in caplog.text


def test_unified_memory_counts_what_the_system_can_reclaim(machine, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 50 << 30)
    machine("cuda", **cuda(12, 1, integrated=True))
    assert memory.free_memory(platforms.find()) == 50 << 30
    machine("cuda", **cuda(12, 0))
    assert memory.free_memory(platforms.find()) == 1 << 20


def test_running_out_of_memory_names_the_setting():
    full = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nMore advice")
    with pytest.raises(ModelError, match="quantization"), memory.explain_memory_errors("loading"):
        raise full
    for stage, kind in (("step", ServerError), ("media", MediaError)):
        explained = memory.explain(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), stage)
        assert isinstance(explained, kind)
        assert "kv_cache_size" in str(explained)
    assert memory.explain(other := RuntimeError("shapes differ"), "step") is other


NVIDIA = DeviceFacts(vendors=frozenset({"NVIDIA"}), driver="580.65.06", cuda="13.0")
BLACKWELL = replace(builtin.nvidia(120), device="cuda:0", card="RTX")


@pytest.mark.parametrize(
    ("facts", "chosen", "words"),
    [
        (DeviceFacts(cuda="13.0"), builtin.CPU, None),
        (replace(NVIDIA, cuda=""), builtin.CPU, "built without CUDA"),
        (replace(NVIDIA, driver=""), builtin.CPU, "no driver"),
        (replace(NVIDIA, driver="550.54"), builtin.CPU, "needs driver 580 or newer, and the driver is 550.54"),
        (replace(NVIDIA, hidden_by="CUDA_VISIBLE_DEVICES"), builtin.CPU, "CUDA_VISIBLE_DEVICES hides"),
        (NVIDIA, builtin.CPU, "--gpus all"),
        (DeviceFacts(vendors=frozenset({"AMD"}), cuda="13.0"), builtin.CPU, "ROCm build"),
        (replace(NVIDIA, architectures=("sm_80", "sm_90", "sm_100")), BLACKWELL, "RTX is sm_120"),
        (replace(NVIDIA, architectures=("sm_90", "compute_90")), BLACKWELL, None),
        (replace(NVIDIA, architectures=("sm_120",)), replace(BLACKWELL, architecture="sm_121"), None),
        (replace(NVIDIA, can_compile=False), BLACKWELL, "C compiler"),
        (DeviceFacts(rocm="7.0", architectures=("gfx942",)), builtin.amd("gfx1100"), "lists gfx1100"),
    ],
)
def test_a_mismatch_is_explained(facts, chosen, words):
    found = diagnosis.device_problems(facts, chosen)
    assert len(found) == (words is not None)
    assert all(words in problem for problem in found)


def test_facts_are_read_from_the_system(tmp_path):
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 2023",
        "sys/bus/pci/devices/a/class": "0x030200\n",
        "sys/bus/pci/devices/a/vendor": "0x10de\n",
        "sys/bus/pci/devices/b/class": "0x040300\n",
        "sys/bus/pci/devices/b/vendor": "0x1002\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    facts = diagnosis.gather_device_facts(tmp_path)
    assert (facts.vendors, facts.driver) == ({"NVIDIA"}, "535.104.05")


def test_the_doctor_shows_the_card_and_its_problem(machine, capsys):
    machine("cuda", **cuda(12, 0))
    assert doctor.run(Namespace(json=True, check=False, model=None)) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["device"], found["backend"], found["architecture"]) == ("cuda:0", "triton", "sm_120")
    assert "has code only for sm_80, sm_90" in found["problems"][0]
