"""With no GPU: every kernel compiles for each target, at its real tile sizes, and fits that target's shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton

from tests.engine.backends.triton.ahead import platform_for
from tests.engine.backends.triton.test_ports import kernel_functions
from treadle_engine.backends.triton.assembler import avoid_wgmma_race
from treadle_engine.platforms import builtin

# Bytes that one program may have, from NVIDIA's programming guide and AMD's instruction set manuals.
LIMITS = {"sm_70": 98_304, "sm_75": 65_536}
LIMITS |= {"sm_80": 166_912, "sm_86": 101_376, "sm_87": 166_912, "sm_89": 101_376, "sm_90": 232_448}
LIMITS |= {"sm_100": 232_448, "sm_103": 232_448, "sm_110": 232_448, "sm_120": 101_376, "sm_121": 101_376}
LIMITS |= {"gfx90a": 65_536, "gfx942": 65_536, "gfx950": 163_840, "gfx1100": 65_536}
TENSOR_MEMORY_COLUMNS = 512
ASCEND = os.environ.get("TREADLE_TEST_ASCEND")  # a folder from `pip install --target`, as its package is `triton` too


def compile_ahead(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", "tests.engine.backends.triton.ahead", *arguments]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines() if not line.startswith("[WARNING]")]
    assert not [one for one in compiled if one["target"] != "ascend" and one["shared"] > LIMITS[one["target"]]]
    assert not [one for one in compiled if one["tensor_memory"] > TENSOR_MEMORY_COLUMNS]
    return compiled


def check(target, *arguments, **variables):
    """The target compiles every kernel that its capabilities choose, and no other."""
    compiled, platform = compile_ahead(target, *arguments, **variables), platform_for(target)
    functions = kernel_functions("**/*.py" if platform.fp4 else "*.py")
    unused = {node.id for function in functions for node in function.called}
    unused |= {"dequantize"} if platform.matrix_units else set()
    unused |= set() if platform.subnormals else {"gemv"}
    assert {one["kernel"] for one in compiled} == {function.name for function in functions} - unused
    if target.startswith("sm_"):
        assert any(one["matrix_instructions"] for one in compiled) == platform.matrix_units


def test_every_kernel_compiles_and_fits():
    check("sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("target", sorted(LIMITS.keys() - {"sm_90"}))
def test_on_more_targets(target):
    check(target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "gfx942"])
def test_with_every_tile_and_format(target):
    check(target, "--all")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_89", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("part", ["attention", "products"])
def test_with_the_shapes_of_real_models(target, part):
    assert compile_ahead(target, "--real", part)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [100, 103, 110, 120, 121])
def test_fp4_gets_the_block_scaled_instruction(capability):
    if not builtin.nvidia(capability).fp4:
        pytest.skip("this Triton cannot compile FP4 products for that card")
    compiled = compile_ahead(f"sm_{capability}", "--real", "fp4")
    products = [one for one in compiled if one["kernel"] == "multiply_scaled"]
    tiles = {(one["constants"]["GROUP"], one["constants"]["ROWS"]) for one in products}
    assert tiles == {(group, rows) for group in (16, 32) for rows in (16, 32, 64, 128)}
    for one in products:
        assert one["matrix_instructions"]
        assert all("kind::mxf4" in name and ".block_scale" in name for name in one["matrix_instructions"])


@pytest.mark.slow
@pytest.mark.skipif(not ASCEND, reason="set TREADLE_TEST_ASCEND to a folder that holds triton-ascend and pybind11")
def test_ascends_port_lowers_every_kernel():
    path = os.pathsep.join(filter(None, (ASCEND, os.environ.get("PYTHONPATH"))))
    check("ascend", "--all", PYTHONPATH=path)
    assert compile_ahead("ascend", "--real", "attention", "products", PYTHONPATH=path)


@pytest.mark.parametrize(
    ("capability", "version", "avoided"),
    [(90, "12.9", True), (90, "13.1", True), (90, "13.3", False), (89, "12.9", False)],
)
def test_wgmma_is_avoided_only_where_ptxas_has_the_race(capability, version, avoided, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda _: SimpleNamespace(version=version))
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    avoid_wgmma_race(builtin.nvidia(capability))
    assert (os.environ["DISABLE_MMA_V3"] == "1") == avoided


@pytest.mark.slow
def test_an_old_ptxas_is_given_no_wgmma_that_reads_registers():
    old = triton.knobs.nvidia.ptxas  # what Triton uses for older cards, and before 3.9 for Hopper too
    if not old.version.startswith("12."):
        pytest.skip("this Triton has no ptxas with the race")
    compiled = compile_ahead("sm_90", "--all", TRITON_PTXAS_BLACKWELL_PATH=old.path)
    assert not [one for one in compiled if one["register_wgmmas"]]
