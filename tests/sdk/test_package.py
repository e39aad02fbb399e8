import inspect
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
import treadle_engine
from docs import make_reference

ROOT = Path(__file__).parents[2]


def test_every_exported_name_exists():
    assert all(getattr(treadle, name) for name in treadle.__all__)
    assert set(treadle.__all__) <= set(dir(treadle)) and not hasattr(treadle, "Missing")


def test_nothing_heavy_is_imported_until_a_model_loads():
    program = """
import sys, treadle
assert not {"asyncio", "pydantic", "numpy"} & set(sys.modules)
assert treadle.LLM(treadle.testing.Scripted(["hi"])).chat("x").text == "hi"
assert not {"torch", "transformers", "xgrammar", "numpy", "PIL", "mcp", "fastapi"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_users_program_passes_mypy_strict(tmp_path):
    pytest.importorskip("mypy")
    # Only the SDK's own signatures are under test, and reading these would take most of a minute.
    skipped = ["treadle_engine", "treadle_multimodal", "treadle.render", "treadle.structured.grammar", "mcp", "tqdm"]
    modules = ",".join(f"{name},{name}.*" for name in skipped)
    settings = f"[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-{modules}]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(settings)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--config-file", "mypy.ini", Path(__file__).with_name("typed_program.py")],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "sdk")},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_public_calls_document_each_argument():
    from treadle.testing import Scripted

    classes = [treadle.LLM, treadle.MCP, treadle.ToolCall, Scripted, treadle.Media, treadle.Embedding]
    classes += [treadle.Image, treadle.Document, treadle.Audio, treadle.Video]
    methods = [method for name, method in vars(treadle.LLM).items() if name[0] != "_" and callable(method)]
    for call in [*classes, *methods, treadle.extract, treadle.read]:
        for name in inspect.signature(call).parameters.keys() - {"self"}:
            assert re.search(rf"^ +\**{name}: ", call.__doc__, re.MULTILINE), (call, name)


def test_the_engines_exports_are_those_that_type_checkers_see():
    declared = re.findall(r"from (\S+) import (\w+) as", Path(treadle_engine.__file__).read_text())
    assert {name for _, name in declared} == set(treadle_engine._MODULES)
    for module, name in declared:
        assert getattr(treadle_engine, name) is pkgutil.resolve_name(f"{module}:{name}")


def test_the_reference_is_what_the_code_gives():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "run python docs/make_reference.py"
